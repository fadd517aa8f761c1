"""Several tasks on loopback, under real launchers and under the operators' own variables."""

import json
import os
import re
import shutil
import signal
import socket
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from bench.runner import free_port
from harness import CORES, Abreast, Run, assert_all_close, assert_close, random
from jobs import BASE, FIRST, MODEL, SECOND, X, Y, kinds

ENDLESS = {"epochs": 10**8}

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return Abreast(tmp_path_factory.mktemp("alone"), "cpu").train(MODEL, X, Y, **BASE)


def assert_shared(out, alone, devices):
    run = Run(out, "", "")
    assert_all_close(run.weights, alone.weights)
    assert sorted(d["name"] for d in run.report["devices"] if d["samples"] > 0) == sorted(devices)


def under_launcher(abreast, launcher):
    options = BASE | {"x": X, "y": Y, "out": abreast.path(), "workers": None, "shares": "even"}
    command = abreast.command("train", MODEL, **options)
    cores = f"{CORES[0]},{CORES[1]}"
    job = abreast.spawn(["taskset", "-c", cores, *launcher, *command], {"CUDA_VISIBLE_DEVICES": ""})
    assert job.finish().count("samples a second") == 1, "only the chief has a result"
    return options["out"]


@pytest.mark.parametrize("shares_store", [True, False])
def test_under_torchrun(abreast, alone, shares_store):
    abreast.variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "0" if shares_store else "1"
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    assert_shared(under_launcher(abreast, torchrun + meeting), alone, [FIRST, SECOND])


@pytest.mark.skipif(not shutil.which("mpirun") and not os.environ.get("CI"), reason="no mpirun")
def test_under_mpirun(abreast, alone):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", "--bind-to", "none"]
    loopback = ["--mca", "oob_tcp_if_include", "lo"]
    assert_shared(under_launcher(abreast, mpirun + loopback), alone, [FIRST, SECOND])


@pytest.mark.skipif(not shutil.which("mpirun") and not os.environ.get("CI"), reason="no mpirun")
@pytest.mark.parametrize(("binding", "cores"), [([], 2), (["--bind-to", "core"], 1)])
def test_only_a_binding_that_was_asked_for_confines_a_task(abreast, binding, cores):
    mpirun = ["mpirun", "--allow-run-as-root", "-n", "1", "--mca", "oob_tcp_if_include", "lo"]
    run = Run(under_launcher(abreast, mpirun + binding), "", "")
    assert min(len(run.report["devices"]), 2) == cores


@pytest.mark.skipif(
    not shutil.which("mpiexec.hydra") and not os.environ.get("CI"), reason="no MPICH"
)
def test_under_mpich(abreast, alone):
    mpiexec = ["mpiexec.hydra", "-iface", "lo", "-n", "2"]
    assert_shared(under_launcher(abreast, mpiexec), alone, [FIRST, SECOND])


def tf_job(port):
    tasks = [("chief", 0), ("worker", 0), ("ps", 0), ("evaluator", 0)]
    cluster = {"chief": [f"localhost:{port}"], "ps": ["localhost:1"], "worker": ["localhost:2"]}
    configs = [
        {"cluster": cluster, "task": {"type": kind, "index": index}, "environment": "cloud"}
        for kind, index in tasks
    ]
    return [{"TF_CONFIG": json.dumps(config, separators=(",", ":"))} for config in configs]


def train_job(port):
    common = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "auto", "PET_MASTER_ADDR": "localhost"}
    return [common | {"PET_MASTER_PORT": str(port), "PET_NODE_RANK": str(i)} for i in range(2)]


def pytorch_job(port):
    older = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(port), "WORLD_SIZE": "4"}
    pods = enumerate(train_job(port))
    return [pod | older | {"RANK": str(i), "PET_NPROC_PER_NODE": "2"} for i, pod in pods]


@pytest.mark.parametrize("operator", [tf_job, pytorch_job, train_job])
def test_under_kubeflow_two_tasks_never_take_the_same_device(abreast, alone, operator):
    options = BASE | {"out": abreast.path(), "workers": None, "shares": "even"}
    command = ["taskset", "-c", f"{CORES[0]},{CORES[1]}"]
    command += abreast.command("train", MODEL, x=X, y=Y, **options)
    pods = [abreast.spawn(command, v | {"CUDA_VISIBLE_DEVICES": ""}) for v in operator(free_port())]
    outputs = [pod.finish() for pod in pods]
    assert [bool(output) for output in outputs] == [True] + [False] * (len(pods) - 1)
    assert all("has no work, and ends now" in pod.stderr for pod in pods[2:])
    assert_shared(options["out"], alone, [FIRST, SECOND])


class Pair:
    """Hosts as far as the options go."""

    def __init__(self, abreast, address="127.0.0.1", **options):
        self.abreast = abreast
        self.port = free_port()
        place = {"coordinator": f"{address}:{self.port}", "hosts": 2, "out": abreast.path()}
        self.options = BASE | place | {"shares": "even"} | options
        self.out = self.options["out"]

    def start(self, rank, model=MODEL, x=X, variables=None, **options):
        own = {"host_rank": rank, "devices": [FIRST, SECOND][rank % 2]}
        command = self.abreast.command("train", model, x=x, y=Y, **(self.options | own | options))
        return self.abreast.spawn(command, variables)


def test_strangers_neither_join_nor_crash_the_job(abreast, alone):
    abreast.variables["ABREAST_TOKEN"] = "right"
    pair = Pair(abreast)
    chief = pair.start(0)
    chief.await_line("^waiting up to .* for host 1")
    with ExitStack() as stack:
        noise = np.random.default_rng(0).bytes(100_000)
        for payload in [
            b"",
            b"GET / HTTP/1.1\r\n\r\n",
            noise,
            (7).to_bytes(8, "little") + b"{not it",
        ]:
            stack.enter_context(socket.create_connection(("127.0.0.1", pair.port))).send(payload)
        wrong_token = pair.start(1, variables={"ABREAST_TOKEN": "wrong"})
        wrong_token.finish(2)
        assert "its secret is not the chief's" in wrong_token.stderr
        another_job = pair.start(1, model=MODEL | {"build_config": {}}, x=X + 1)
        another_job.finish(2)
        pair.start(1).finish()
        chief.finish()
    assert chief.stderr.count("was turned away") == 2
    assert_shared(pair.out, alone, [FIRST, SECOND])


def test_a_difference_in_options_is_named_on_both_hosts(abreast):
    pair = Pair(abreast)
    for task in [pair.start(0, seed=1), pair.start(1, learning_rate=0.5)]:
        task.finish(2)
        assert "--seed is 0 on host 1, and 1 on the chief" in task.stderr
        assert "--learning-rate is 0.5 on host 1, and not given on the chief" in task.stderr


def test_a_port_in_use_is_named_on_both_hosts(abreast):
    pair = Pair(abreast, wait_for_hosts=5)
    with socket.create_server(("127.0.0.1", pair.port)):
        chief, other = pair.start(0), pair.start(1)
        chief.finish(2)
        other.finish(4)
    assert f"cannot listen on port {pair.port}: Address already in use" in chief.stderr
    assert "does not answer as a chief" in other.stderr


def test_a_second_process_does_not_take_a_rank(abreast):
    pair = Pair(abreast, **ENDLESS)
    chief, first = pair.start(0), pair.start(1)
    chief.await_line("^epoch")
    second = pair.start(1, wait_for_hosts=1)
    second.finish(4)
    assert "another process has that rank" in second.stderr
    chief.process.send_signal(signal.SIGINT)
    for task in (chief, first):
        task.finish(130)
    assert not kinds(Run(pair.out, "", ""), "restarted")


def test_an_error_on_the_chief_reaches_every_host(abreast):
    pair = Pair(abreast, loss="hinge_of_nothing")
    for task in [pair.start(1), pair.start(0)]:
        task.finish(2)
        assert re.search("^error: .*hinge_of_nothing", task.stderr, re.M)


def test_a_host_that_is_told_to_stop_loses_no_step_and_may_come_back(abreast):
    pair = Pair(abreast, wait_for_hosts=2, **ENDLESS)
    other = pair.start(1, wait_for_hosts=60)
    chief = pair.start(0)
    chief.await_line("^epoch")
    other.process.send_signal(signal.SIGTERM)
    other.finish(143)
    chief.await_line(f"^batch 32 = 32 on {FIRST}")
    other = pair.start(1, wait_for_hosts=60)
    chief.await_line("^batch 32 = 16 on")
    chief.await_line("^epoch")
    for task in (chief, other):
        task.process.terminate()
    for task in (chief, other):
        task.finish(143)
    epochs = re.findall(r"^epoch (\d+)/\d+  \S+ s  loss", chief.stderr, re.M)
    assert list(map(int, epochs)) == list(range(1, len(epochs) + 1)), "none was done twice"


def test_evaluate_predict_and_plan_span_hosts(abreast, alone):
    x = random(1000, 4, 3)
    out = abreast.path(".npy")
    outputs = {}
    for name, options in {
        "evaluate": {"x": X, "y": Y, "json": True},
        "predict": {"x": x, "out": out},
        "plan": {"json": True},
    }.items():
        # The chief has no part in the plan, so the results must come to it.
        place = {"coordinator": f"127.0.0.1:{free_port()}", "hosts": 3, "shares": "0,1,2"}
        commands = [
            abreast.command(name, alone.model, host_rank=i, **place, **options) for i in range(3)
        ]
        outputs[name], *_ = [task.finish() for task in list(map(abreast.spawn, commands))]
    assert json.loads(outputs["evaluate"]) == pytest.approx(
        abreast.evaluate(alone.model, X, Y), rel=1e-4
    )
    assert_close(np.load(out), abreast.predict(alone.model, x))
    assert len(json.loads(outputs["plan"])["devices"]) == 3


def test_gpus_are_divided_and_the_rest_reported(emulated, alone):
    pair = Pair(emulated, devices="gpu:0,gpu:2")
    tasks = [pair.start(rank, devices="gpu:0,gpu:2") for rank in range(2)]
    for task in tasks:
        task.finish()
    assert_shared(pair.out, alone, ["gpu:0", "gpu:2"])
    idle = [event["device"] for event in kinds(Run(pair.out, "", ""), "idle")]
    assert [name.partition("/")[2] for name in idle] == ["gpu:1", "gpu:3"]
