"""`abreast run` stands in for torchrun, for scripts that call init_process_group themselves."""

import json
import re
import sys
import textwrap

import pytest

from bench.runner import free_port
from emulator import LinkFault
from harness import BUILD

SCRIPT = textwrap.dedent("""
    import json, os, signal, sys, time, torch
    import torch.distributed as dist
    fault = sys.argv[1]
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else "cpu"
    if has_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpu else "gloo")
    rank, attempt = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(8):
        now = fault if (step, rank, attempt) == (4, 1, "0") else ""
        if now == "raises":
            raise ValueError("bad row")  # raises
        if now in ("SIGKILL", "SIGSTOP"):
            os.kill(os.getpid(), getattr(signal, now))
        if fault == "slow" and rank == 1:
            time.sleep(0.1)
        loss = model(torch.randn(3, 4).to(device)).square().mean()
        loss.backward()  # backward
        optimizer.step()
        if now != "skips":
            dist.all_reduce(loss.detach())  # logs
    if (fault, rank) != ("leaves", 1):
        dist.barrier()  # ends
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "ROLE_RANK")
    told = {name: os.environ[name] for name in names}
    os.write(1, f"result {json.dumps([told, model.module.bias.tolist()])}\\n".encode())
    dist.destroy_process_group()
""")
ACCELERATE = textwrap.dedent("""
    import accelerate, torch
    accelerator = accelerate.Accelerator(cpu=True)
    rows = accelerator.prepare(torch.utils.data.DataLoader(range(7), 2))
    seen = [accelerator.gather_for_metrics(batch).tolist() for batch in rows]
    accelerator.print("result", [accelerator.num_processes, seen])
""")


def line(comment):
    (number,) = (i for i, text in enumerate(SCRIPT.split("\n"), 1) if text.endswith(f"# {comment}"))
    return f"train.py:{number}"


def start(runner, fault, *flags, script=SCRIPT):
    (path := runner.folder / "train.py").write_text(script)
    flags = flags or ("--devices", runner.devices(2)["devices"])
    return runner.spawn([BUILD / "bin/abreast", "run", *flags, "--", sys.executable, path, fault])


def failure(runner, fault):
    job = start(runner, fault)
    job.finish(status=6)
    return job.stderr


def results(printed):
    return [json.loads(text) for text in sorted(re.findall(r"^result (.*)", printed, re.MULTILINE))]


def test_the_variables_and_the_result_are_those_of_torchrun(anywhere):
    ours = results(start(anywhere, "none").finish())
    flags = ["--standalone", "--nproc_per_node", "2"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *flags]
    # Under torchrun, a thread of Gloo's now and then aborts a rank as its Python shuts down.
    (peer := anywhere.folder / "peer.py").write_text(SCRIPT + "os._exit(0)")
    theirs = results(anywhere.spawn([*torchrun, peer, "none"]).finish())
    assert len(theirs) == 2
    assert ours == theirs
    assert results(start(anywhere, "none", *flags).finish()) == theirs


def test_the_job_gets_a_route_that_passes_the_link_test(emulated):
    machine = emulated.emulate(2, link_faults=[LinkFault("pcie", "corrupt")])
    first, second = results(start(emulated, "none").finish())
    assert first[1] == second[1]
    assert machine.connections()[-1].route == "shm"


def test_two_launchers_make_one_job(abreast):
    flags = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1"]
    flags += [f"--master-port={free_port()}"]
    jobs = [start(abreast, "none", *flags, f"--node-rank={node}") for node in range(2)]
    (first,), (second,) = (results(job.finish()) for job in jobs)
    assert (first[0]["RANK"], second[0]["RANK"], second[0]["LOCAL_RANK"]) == ("0", "1", "0")
    assert first[1] == second[1]


def test_a_script_that_uses_accelerate(abreast):
    pytest.importorskip("accelerate")
    printed = start(abreast, "none", script=ACCELERATE).finish()
    assert results(printed) == [[2, [[0, 1, 2, 3], [4, 5, 6]]]]


def test_a_rank_that_skips_a_collective_is_named_with_the_line(anywhere):
    errors = failure(anywhere, "skips")
    assert f"rank 1 skipped the all_reduce of 1 float32 at {line('logs')}" in errors
    assert re.search(r"\n  rank 0 .*\n  rank 1 ", errors, re.DOTALL)
    for machine in anywhere.emulators[:]:  # It has seen the script's mistake too.
        assert "different orders" in machine.violations()[0]
        anywhere.emulators.remove(machine)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("leaves", f"rank 1 ended without the barrier at {line('ends')}"),
        ("raises", rf"rank 1 \(process \d+\) raised an exception at {line('raises')}"),
        ("SIGKILL", r"rank 1 \(process \d+\) was killed"),
        ("SIGSTOP", r"rank 1 \(process \d+\) is frozen"),
    ],
)
def test_the_rank_that_failed_first_is_named(abreast, fault, message):
    assert re.search(message, failure(abreast, fault))


def test_a_job_is_restarted_if_it_asks_for_that(abreast):
    printed = start(abreast, "SIGKILL", "--nproc-per-node=2", "--max-restarts=1").finish()
    assert len(results(printed)) == 2


def test_the_report_names_the_rank_that_the_others_wait_for(abreast):
    job = start(abreast, "slow")
    job.finish()
    assert re.search(
        rf"waited for rank 1 for \d+% .* the backward pass at {line('backward')}", job.stderr
    )
