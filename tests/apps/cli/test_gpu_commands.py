"""The command line and the C++ library on GPUs, against the same on the CPU."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from emulator import CARDS
from harness import BUILD, DATA, ROOT, Run, assert_all_close, needs_data
from jobs import BASE, MODEL, X, Y, kinds


def reference(name, run):
    """The CPU's history. `make gpu-kit` keeps it, from a build that has passed all other tests."""
    if (folder := os.environ.get("ABREAST_REFERENCES")) is None:
        return run().report["history"]
    if not (file := Path(folder) / f"{name}.json").exists():
        file.write_text(json.dumps(run().report["history"]))
    return json.loads(file.read_text())


def assert_same_losses(run, history, gpus):
    for ours, theirs in zip(run.report["history"], history, strict=True):
        for name in ("loss", "val_loss"):
            assert ours[name] == pytest.approx(theirs[name], abs=1e-4)
    assert run.report["transport"] == ("nccl" if gpus.cards > 1 else "gloo")
    assert all(device["samples"] > 0 for device in run.report["devices"])


@needs_data
@pytest.mark.reference
def test_the_crop_data(gpus, on_cpu):
    x, y, val_x, val_y = (DATA / "crop" / f"{s}-{a}.npy" for s in ("train", "val") for a in "xy")
    job = DATA / "crop" / "crop-gru.keras", x, y
    options = {"val_x": val_x, "val_y": val_y, "batch_size": 256, "workers": 2}
    history = reference("crop", lambda: on_cpu.train(*job, **options))
    assert_same_losses(gpus.train(*job, **options), history, gpus)


@pytest.mark.reference
def test_the_start_of_the_demo(gpus, on_cpu):
    """`make demo`'s own command, for 30 steps on the smaller of its two sets of pictures."""
    places = [f"FASHION={os.environ['ABREAST_FASHION']}"] if "ABREAST_FASHION" in os.environ else []
    recipe = subprocess.check_output(["make", "-snC", ROOT, "demo", *places], text=True)
    words = shlex.split(recipe[recipe.index(" train ") :].replace("\\\n", " "))
    words = [word.replace("/train-", "/t10k-") for word in words]

    def run(abreast):
        words[words.index("--out") + 1] = out = abreast.path()
        more = ["--steps", 30, "--shares", "even", "--devices", abreast.devices(2)["devices"]]
        abreast.spawn(["env", "-C", ROOT, abreast.program, *words, *more]).finish()
        return Run(out, "", "")

    assert_same_losses(run(gpus), reference("demo", lambda: run(on_cpu)), gpus)


def test_every_visible_card_is_used_by_default(emulated, on_cpu):
    machine = emulated.emulate(4)
    emulated.variables["CUDA_VISIBLE_DEVICES"] = "3,GPU-02"
    run = emulated.train(MODEL, X, Y, workers=None, shares="even")
    assert [device["name"] for device in run.report["devices"]] == ["gpu:0", "gpu:1"]
    assert [connection.cards for connection in machine.connections()] == [(1, 3)]
    assert_all_close(run.weights, on_cpu.train(MODEL, X, Y).weights)


def test_a_card_that_pytorch_has_no_code_for_is_an_error(emulated):
    emulated.emulate([CARDS["T4"], CARDS["GTX1060"]])
    errors = emulated.train(MODEL, X, Y, workers=None, status=2).stderr
    assert "gpu:1 (Emulated GeForce GTX 1060, compute capability 6.1) cannot be used" in errors


def test_bfloat16_needs_a_card_that_has_it(emulated):
    emulated.emulate([CARDS["A100"], CARDS["T4"]])
    errors = emulated.refusal(MODEL, X, Y, precision="bf16")
    assert "gpu:1 (Emulated Tesla T4, compute capability 7.5) cannot compute in bfloat16" in errors
    assert "in fp16" in emulated.train(MODEL, X, Y, workers=2, precision="fp16").stderr


def test_a_worker_that_is_killed_costs_a_restart(gpus, on_cpu):
    options = BASE | {"epochs": 12, "checkpoint_every": "5steps"}
    job = gpus.start(MODEL, X, Y, workers=2, **options)
    job.await_line("epoch 2/")
    job.signal_worker(job.workers()[1], signal.SIGKILL)
    job.finish()
    run = Run(job.out, "", "")
    assert kinds(run, "restarted")[0]["step"] > 0
    assert_all_close(run.weights, on_cpu.train(MODEL, X, Y, **options).weights)


@pytest.mark.parametrize("way", ["fit", "loop"])
def test_a_cpp_program_matches_plain_libtorch(gpus, way):
    devices = gpus.devices(2)["devices"]
    options = {
        "fit": ["any", "--shares", "even", "--batch-size", 8, "--no-shuffle"],
        "loop": [devices.split(",")[1], "--micro-batches", 1],
    }
    job = gpus.spawn([BUILD / "tests" / "own-program", way, *options[way], "--devices", devices])
    assert job.finish().count("the same") == 1
