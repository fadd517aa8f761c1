"""Real processes and real signals."""

import json
import os
import pty
import re
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from bench.background import is_alive, is_worker, wait_for
from bench.processes import Job
from harness import CORES, Run, architecture, assert_all_close, random

MODEL = architecture(
    (4, 3), ("GRU", {"units": 8}), ("BatchNormalization", {}), ("Dense", {"units": 1})
)
X, Y = random(400, 4, 3), random(400)


class Training:
    def __init__(self, process, out):
        self.process = process
        self.out = out
        assert any(line.startswith("epoch") for line in process.stderr)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
        self.workers = sorted(filter(is_worker, map(int, children.split())))

    def finish(self, status):
        stdout, stderr = self.process.communicate(timeout=60)
        assert self.process.returncode == status, stderr
        return Run(self.out, stdout, stderr)


@contextmanager
def training(abreast, **options):
    """A job that has finished an epoch, and would go on for ever. It must leave nothing behind."""
    options = {"x": X, "y": Y, "out": abreast.path(), "epochs": 10**9, "workers": 2} | options
    shared_files = set(Path("/dev/shm").iterdir())
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = abreast.command("train", MODEL, **options)
    with Job(command, **pipes) as process:
        job = Training(process, options["out"])
        yield job
        process.kill()
        wait_for(lambda: not any(map(is_alive, job.workers)))
    assert set(Path("/dev/shm").iterdir()) <= shared_files
    assert not list(options["out"].glob(".*"))


def test_each_worker_is_pinned_and_maps_the_one_copy_of_the_data(abreast):
    x = abreast.as_argument(X)
    with training(abreast, x=x) as job:
        pinned = sorted(tuple(os.sched_getaffinity(pid)) for pid in job.workers)
        assert pinned == [(CORES[0],), (CORES[1 % len(CORES)],)]
        for pid in job.workers:
            assert re.search(rf" r--s .*{x}$", Path(f"/proc/{pid}/maps").read_text(), re.M)
        assert "libtorch" not in Path(f"/proc/{job.process.pid}/maps").read_text()


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_workers_death_ends_the_job_with_one_message(abreast, transport):
    with training(abreast, transport=transport, workers=3, max_restarts=0) as job:
        job.process.signal_member(job.workers[1], signal.SIGKILL)
        run = job.finish(4)
        assert not any(map(is_alive, job.workers))
    (error,) = re.findall("^error: .*", run.stderr, re.M)
    assert re.search(rf"cpu:\d+ on .*process {job.workers[1]}\), in step \d+: .*SIGKILL", error)
    assert run.report["status"] == "failed"
    assert run.report["events"][-1]["device"].startswith("cpu:")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_nothing_behind(abreast, number):
    with training(abreast) as job:
        job.process.signal_all(number)  # as a terminal sends it
        run = job.finish(128 + number)
        assert not any(map(is_alive, job.workers))
    assert "error" not in run.stderr
    assert run.report["status"] == "interrupted"
    assert run.report["history"]


def test_workers_die_with_their_supervisor(abreast):
    with training(abreast) as job:
        job.process.signal_member(
            job.workers[0], signal.SIGSTOP
        )  # so that the other is left waiting
        job.process.kill()
        wait_for(lambda: not any(map(is_alive, job.workers)))


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_two_jobs_do_not_collide(abreast, transport):
    alone = abreast.train(MODEL, X, Y, seed=1)
    with training(abreast, transport=transport) as job:
        beside = abreast.train(MODEL, X, Y, seed=1, workers=2, transport=transport)
        assert "another job is running" in abreast.refusal(MODEL, X, Y, out=job.out)
        assert job.process.poll() is None
    assert_all_close(beside.weights, alone.weights)


def test_a_job_listens_on_no_public_address(abreast):
    with training(abreast, transport="gloo") as job:
        processes = [job.process.pid, *job.workers]
        files = {str(fd.readlink()) for p in processes for fd in Path(f"/proc/{p}/fd").iterdir()}
        tables = Path("/proc/net").glob("tcp*")
        rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
        addresses = {row[1].split(":")[0] for row in rows if f"socket:[{row[9]}]" in files}
    assert addresses == {"0100007F"}


def test_chooses_its_devices_with_no_other_flag_and_says_what_each_did(abreast, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = abreast.train(MODEL, X, Y, workers=None, steps=30, validation_split=0.2)
    files = {"model.keras", "report.json", "report.html", "history.csv", "plan.json"}
    files |= {"checkpoints", "tensorboard"} | ({"profile.json"} if len(CORES) > 1 else set())
    assert {file.name for file in run.out.iterdir()} == files
    report = run.report
    assert (report["format"], report["status"], report["steps"]) == (1, "finished", 30)
    assert report["samples_per_second"] > 0
    stages = json.loads((run.out / "plan.json").read_text())["stages"]
    assert sum(device["samples"] for device in report["devices"]) == 30 * 32 * len(stages)
    held = {layer for device in report["devices"] for layer in device["layers"]}
    assert held == {"layer_1", "layer_2", "layer_3"}

    header, *rows, _ = run.stdout.partition("verdict: ")[0].splitlines()
    assert header.split() == "device samples compute waiting input peak memory".split()
    for row, device in zip(rows, report["devices"], strict=True):
        assert row.split()[:2] == [device["name"], str(device["samples"])]
        if device["samples"] == 0:
            assert f"{device['name']}: it is idle" in run.stderr
            continue
        assert min(device["compute_seconds"], device["peak_memory_bytes"]) > 0
    assert "batch 32 = " in run.stderr
    assert "\r" not in run.stderr

    names, *lines = (run.out / "history.csv").read_text().splitlines()
    table = [dict(zip(names.split(","), map(float, s.split(",")), strict=True)) for s in lines]
    assert table == report["history"]
    assert [row["epoch"] for row in table] == [1, 2, 3]


def test_a_device_that_waits_shows_it(anywhere):
    report = anywhere.train(MODEL, X, Y, workers=2, shares="1,0", epochs=3).report
    busy, idle = report["devices"]
    assert idle["wait_seconds"] > 0
    assert 0 < idle["peak_memory_bytes"] < busy["peak_memory_bytes"]


def test_draws_a_bar_on_a_terminal(abreast):
    ours, theirs = pty.openpty()
    command = abreast.command("train", MODEL, x=X, y=Y, out=abreast.path())
    screen = b""
    with Job(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        with suppress(OSError):  # how a terminal says that its other end has closed
            while True:
                screen += os.read(ours, 4096)
        assert process.wait(60) == 0
    os.close(ours)
    assert re.search(rb"epoch 1/1 \[={20}\] 13/13 [^\n]*\r\x1b\[K", screen)
