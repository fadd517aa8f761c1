"""What is in --out, and what the next command makes of it."""

import json
import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from bench import processes
from harness import CORES, ROOT, Abreast, Run, architecture, assert_all_close, random
from jobs import BASE, MODEL, PIPELINE, REPLICAS, X, Y, assert_identical, kinds


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    abreast = Abreast(tmp_path_factory.mktemp("finished"), "cpu")
    return abreast.train(MODEL, X, Y, checkpoint_every="13steps", **REPLICAS)


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished.out, tmp_path / "copy")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_the_last_few_are_kept_and_open_in_safetensors(finished):
    folders = sorted((finished.out / "checkpoints").iterdir())
    assert [folder.name for folder in folders] == [f"step-{n:09}" for n in (39, 52, 60)]
    tensors = load_file(folders[-1] / "state.safetensors")
    assert np.array_equal(tensors["model/head/kernel"], finished.weights["dense/vars/0"])
    moving_variance = finished.weights["batch_normalization/vars/3"]
    assert np.array_equal(tensors["model/norm/moving_variance"], moving_variance)
    assert np.array_equal(tensors["optimizer/0/gru/kernel"], finished.optimizer_state["vars/2"])
    manifest = json.loads((folders[-1] / "manifest.json").read_text())
    assert (manifest["format"], manifest["steps"], len(manifest["history"])) == (1, 60, 5)


def test_more_steps_or_epochs_continue_a_finished_run(abreast, finished):
    out = abreast.path()
    for more in [{"steps": 14}, {"epochs": 3}, {}]:
        run = abreast.train(MODEL, X, Y, out=out, **(REPLICAS | more))
    assert kinds(run, "resumed")[0]["step"] == 30
    assert_identical(run, finished)


def test_a_finished_run_is_left_alone_or_completed(abreast, finished, out):
    before = contents(out)
    assert "has finished its 60 steps" in abreast.train(MODEL, X, Y, out=out, **REPLICAS).stderr
    assert "asks for 20" in abreast.refusal(MODEL, X, Y, out=out, **(REPLICAS | {"epochs": 2}))
    assert contents(out) == before
    (out / "model.keras").unlink()
    assert_identical(abreast.train(MODEL, X, Y, out=out, **REPLICAS), finished)


def test_another_run_is_refused_without_overwrite(abreast, out):
    before = contents(out)
    other_y = Y.copy()
    other_y[-1] += 1
    other_model = architecture((4, 3), ("GRU", {"units": 1}))
    for model, y, options, words in [
        (other_model, Y, {}, "the model is one with fingerprint"),
        (MODEL, other_y, {}, "--y is float32 (400,) with fingerprint"),
        (MODEL, Y, {"batch_size": 16}, "--batch-size is 32 there, and 16 now"),
        (MODEL, Y, {"learning_rate": 0.5}, "0.5 now"),
    ]:
        error = abreast.refusal(model, X, y, out=out, **(REPLICAS | options))
        assert words in error
        assert "--overwrite" in error
    assert contents(out) == before
    abreast.train(other_model, X, Y, out=out, overwrite=True)
    assert [folder.name for folder in (out / "checkpoints").iterdir()] == ["step-000000013"]


def test_a_damaged_checkpoint_falls_back_to_the_one_before(abreast, finished, out):
    state = out / "checkpoints" / "step-000000060" / "state.safetensors"
    state.write_bytes(state.read_bytes()[:-1] + b"\x55")
    manifest = out / "checkpoints" / "step-000000052" / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"steps": 52', '"steps": 51'))
    run = abreast.train(MODEL, X, Y, out=out, **REPLICAS)
    assert run.stderr.count("warning: a damaged checkpoint is passed over") == 2
    assert kinds(run, "resumed")[0]["step"] == 39
    assert_identical(run, finished)

    for manifest in out.glob("checkpoints/*/manifest.json"):
        manifest.write_text("")
    assert "can be read" in abreast.refusal(MODEL, X, Y, out=out, **REPLICAS)


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_saved_on_a_pipeline_it_resumes_on_any_devices(anywhere, tmp_path):
    cpu = Abreast(tmp_path / "cpu", "cpu")
    cpu.folder.mkdir()
    expected = cpu.train(MODEL, X, Y, **BASE)
    out = cpu.train(MODEL, X, Y, steps=14, **PIPELINE).out
    anywhere.train(MODEL, X, Y, out=out, workers=3, steps=37, **BASE)
    run = anywhere.train(MODEL, X, Y, out=out, **BASE)
    assert_all_close(run.weights, expected.weights)
    assert_all_close(run.optimizer_state, expected.optimizer_state)
    for ours, theirs in zip(run.report["history"], expected.report["history"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_split_layers_and_sharded_state_are_stored_whole(abreast):
    momentum = {"class_name": "SGD", "config": {"momentum": 0.9}}
    model = architecture((6,), ("Dense", {"units": 7, "name": "d"}), optimizer=momentum)
    x, y = random(96, 6), random(96, 7, seed=1)
    expected = abreast.train(model, x, y, epochs=4)
    plan = json.loads((expected.out / "plan.json").read_text())
    replicas = [{"device": 0, "share": 20}, {"device": 1, "share": 12}]
    stage = {"nodes": ["d[0]", "d[1]", "d[all]"], "recompute": False, "replicas": replicas}
    plan |= {"devices": plan["devices"] * 2, "shard_optimizer": True, "stages": [stage]}
    plan["rewrites"]["splits"] = {"d": 2}
    out = abreast.path()
    for epochs, options in enumerate([{}, {"plan": plan, "workers": None}] * 2, 1):
        run = abreast.train(model, x, y, epochs=epochs, out=out, **options)
    last = "checkpoints/step-000000012/state.safetensors"
    assert_all_close(load_file(run.out / last), load_file(expected.out / last))


def test_they_are_taken_by_the_clock(abreast):
    job = abreast.start(MODEL, X, Y, checkpoint_every="0.2s", workers=2, epochs=10**8)
    seen = set()
    while len(seen) < 4:
        job.await_line("^epoch")
        seen |= set(job.out.glob("checkpoints/step-*"))
    assert Run(job.out, "", "").report["status"] == "interrupted", "should it be the last word"
    job.signal_all(signal.SIGTERM)
    job.finish(143)


def test_a_full_disk_is_reported_and_harms_no_checkpoint(abreast, finished, own_mounts):
    first = abreast.train(MODEL, X, Y, steps=14, **REPLICAS)
    (disk := abreast.path()).mkdir()
    options = REPLICAS | {"out": disk / "run", "checkpoint_every": "20steps"}
    command = abreast.command("train", MODEL, x=X, y=Y, **options)
    script = f"""
        mount -t tmpfs -o size=1m none {disk} && cp -r {first.out} {disk}/run || exit 99
        head -c 2M /dev/zero > {disk}/filler 2> /dev/null
        "$@"; status=$?
        cp -r {disk}/run {first.out}-after && exit $status"""
    full = processes.run(
        [*own_mounts, "sh", "-c", script, "sh", *command],
        text=True,
    )
    assert full.returncode == 2, full.stderr
    assert full.stderr.count("No space left on device; that of step 14 stands") == 3
    assert "epoch 6/6" in full.stderr
    after = first.out.with_name(first.out.name + "-after")
    assert sorted(contents(after).values()) == sorted(contents(first.out).values())
    assert_identical(abreast.train(MODEL, X, Y, out=after, **REPLICAS), finished)


def test_goes_on_from_a_checkpoint_in_format_1(abreast):
    fixture = ROOT / "tests" / "fixtures" / "checkpoint-1"
    model, x, y = (fixture / name for name in ("model.json", "x.npy", "y.npy"))
    shutil.copytree(fixture / "checkpoints", (out := abreast.path()) / "checkpoints")
    run = abreast.train(model, x, y, out=out, batch_size=8, **BASE)
    expected = abreast.train(model, x, y, batch_size=8, **BASE)
    assert kinds(run, "resumed")[0]["step"] == 6
    assert_all_close(run.weights, expected.weights)
    for ours, theirs in zip(run.report["history"], expected.report["history"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("checkpoint_every", "50"),
        ("checkpoint_every", "0steps"),
        ("timeout", "0.5"),
        ("timeout", "soon"),
    ],
)
def test_a_bad_time_is_refused(abreast, option, value):
    assert f"--{option.replace('_', '-')}: expected" in abreast.refusal(
        MODEL, X, Y, **{option: value}
    )
