"""A one-node Slurm in a network namespace. `make test-slurm` installs what it needs."""

import os
import shlex
import shutil
import subprocess

import pytest

from bench.background import wait_for
from bench.network import Network, can_make_hosts
from harness import CORES, ROOT, Run, assert_all_close
from jobs import BASE, FIRST, MODEL, SECOND, X, Y

pytestmark = pytest.mark.skipif(
    len(CORES) < 2 or not shutil.which("slurmctld") or not can_make_hosts(),
    reason="needs two cores, Slurm, and the right to make namespaces",
)


@pytest.fixture
def node(abreast, tmp_path):
    """The start of a command that runs there."""
    (tmp_path / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost=alpha(127.0.0.1)
        SlurmUser=root
        AuthType=auth/none
        CredType=cred/none
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        StateSaveLocation={tmp_path}
        SlurmdSpoolDir={tmp_path}
        SlurmctldPidFile={tmp_path}/controller.pid
        SlurmdPidFile={tmp_path}/node.pid
        SlurmdParameters=config_overrides
        GresTypes=gpu
        NodeName=alpha NodeAddr=127.0.0.1 CPUs=4 RealMemory=20000 Gres=gpu:2
        PartitionName=all Nodes=alpha Default=YES
    """)
    (tmp_path / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    abreast.variables["SLURM_CONF"] = str(tmp_path / "slurm.conf")
    with Network(tmp_path, ["alpha"]) as network:
        prefix = [*network.hosts[0].prefix, "taskset", "-c", f"{CORES[0]},{CORES[1]}"]
        for daemon in ("slurmctld", "slurmd"):
            abreast.spawn([*prefix, daemon, "-D"])
        ask = {"args": [*prefix, "sinfo", "-ho", "%T"], "env": os.environ | abreast.variables}
        wait_for(lambda: subprocess.check_output(**ask) == b"idle\n", pause=0.2)
        yield prefix


def assert_trains(abreast, make_command):
    options = BASE | {"x": X, "y": Y, "out": abreast.path(), "shares": "even"}
    abreast.spawn(make_command(options)).finish()
    run = Run(options["out"], "", "")
    assert_all_close(run.weights, abreast.train(MODEL, X, Y, **BASE).weights)
    assert sorted(d["name"] for d in run.report["devices"] if d["samples"]) == [FIRST, SECOND]


@pytest.mark.parametrize("tasks", [1, 2])
def test_one_task_a_host_or_one_a_device(abreast, node, tasks):
    srun = [*node, "srun", "--ntasks", tasks]
    assert_trains(abreast, lambda given: srun + abreast.command("train", MODEL, None, **given))


@pytest.mark.parametrize("shell", [["bash", "--norc", "-ic"], ["bash", "-c"]], ids=["typed", "run"])
def test_at_a_terminal(abreast, node, shell):
    """Only the first task's shell has a terminal to read commands from."""

    def command(given):
        words = shlex.join(abreast.command("train", MODEL, None, **given))
        line = f"[ -t 0 ] && {words}; true" if "-ic" in shell else f"{words}; true"
        srun = shlex.join([*map(str, node), "srun", "--ntasks", "2", "--pty", *shell, line])
        return ["script", "-qec", srun, "/dev/null"]

    assert_trains(abreast, command)


def test_the_batch_script(abreast, node):
    """The node's GPUs exist only in Slurm's books, so the job names cores."""
    abreast.variables["PATH"] = f"{abreast.program.parent}:{os.environ['PATH']}"
    sbatch = [*node, "sbatch", "--wait", "--nodes=1", f"--output={abreast.path()}"]
    sbatch.append(ROOT / "deploy" / "train.sbatch")
    assert_trains(abreast, lambda given: sbatch + abreast.command("train", MODEL, 2, **given)[2:])
