"""A run changes only its own files in --out, and a model's records only with the model."""

import json
import shutil
import signal

import numpy as np
import pytest

from bench import processes
from harness import CORES, ROOT, architecture

MODEL = architecture(
    (2,), ("Dense", {"units": 2, "activation": "softmax"}), loss="sparse_categorical_crossentropy"
)
OWN_FILES = {
    "model.keras": "my own work",
    "history.csv": "epoch,loss\n1,0.5\n",
    "report.json": '{"status": "draft"}',
    "report.html": "<title>My report</title>",
    "progress.json": "{}",
    "plan.json": '{"format": 1}',
    "profile.json": "{}",
    "trace.json": '{"traceEvents":[]}',
    "classes.json": '{"format": 1, "classes": ["ant", "bee"]}',
    "columns.json": '["a"]',
    "tensorboard": "notes",
    "checkpoints/step-000000002/state.safetensors": "my own weights",
}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def put(path, text="my own work"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def options(abreast):
    data = put(abreast.folder / "table.csv", "a,b,kind\n" + "1,0,cat\n0,1,dog\n" * 32)
    return {"data": data, "label": "kind", "out": abreast.folder / "out"}


@pytest.mark.parametrize("overwrite", [None, True])
@pytest.mark.parametrize("name", OWN_FILES)
def test_a_users_file_of_a_runs_name_is_never_replaced(abreast, options, name, overwrite):
    file = put(options["out"] / name, OWN_FILES[name])
    error = abreast.refusal(MODEL, None, None, overwrite=overwrite, trace=True, **options)
    assert f"{name.split('/')[0]} is not from a run of Abreast's" in error
    assert contents(options["out"]) == {file: OWN_FILES[name].encode()}


def test_other_files_stay_among_the_checkpoints(abreast, options):
    names = ["step-500/weights.pt", "step-000000001/a.pt", "step-000000900/a.pt", "step-7"]
    files = [put(options["out"] / "checkpoints" / name) for name in names]
    options |= {"checkpoint_every": "1steps"}
    assert "warning" not in abreast.train(MODEL, None, None, epochs=3, **options).stderr
    files.append(put(options["out"] / "checkpoints" / "step-000000006" / "notes.txt"))
    assert "step 6" in abreast.train(MODEL, None, None, epochs=4, **options).stderr
    abreast.train(MODEL, None, None, overwrite=True, **options)
    assert [file.read_text() for file in files] == ["my own work"] * 5
    manifests = sorted(options["out"].glob("checkpoints/*/manifest.json"))
    assert [file.parent.name for file in manifests] == ["step-000000001", "step-000000002"]


def test_plan_and_report_spare_a_users_files(abreast, options):
    out = options["out"]
    profile = put(out / "profile.json")
    assert "profile.json is not from" in abreast.run("plan", MODEL, out=out, status=2).stderr
    assert profile.read_text() == "my own work"
    profile.unlink()
    for _ in range(2):
        abreast.run("plan", MODEL, out=out)
    abreast.train(MODEL, None, None, **options)
    put(out / "report.html"), put(out / "progress.json")
    before = contents(out)
    shown = processes.run([abreast.program, "report", out], text=True, check=True)
    assert "status: finished" in shown.stdout
    assert "report.html is not from" in shown.stderr
    assert contents(out) == before


def test_python_spares_them_too_and_what_a_callback_writes_there(tmp_path):
    import keras

    import abreast

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x, y = np.ones((4, 2), "float32"), np.ones(4, "float32")
    model.save(own := tmp_path / "model.keras")
    before = own.read_bytes()
    with pytest.raises(abreast.InputError, match="is not from a run"):
        abreast.fit(model, x, y, out=tmp_path, overwrite=True, devices=f"cpu:{CORES[0]}")
    assert own.read_bytes() == before
    logger = keras.callbacks.CSVLogger(log := tmp_path / "run" / "history.csv")
    abreast.fit(model, x, y, out=log.parent, callbacks=[logger], devices=f"cpu:{CORES[0]}")
    assert log.read_text().splitlines()[1].startswith("0,")


def test_a_stopped_overwrite_leaves_the_model_with_its_own_records(abreast, options):
    out = abreast.train(MODEL, None, None, **options).out
    files = [out / name for name in ("model.keras", "classes.json", "columns.json")]
    before = [file.read_bytes() for file in files]
    options["data"].write_text(options["data"].read_text().replace("a,b", "c,d"))
    options |= {"classes": "dog,cat"}
    job = abreast.start(MODEL, None, None, overwrite=True, epochs=10**7, **options)
    job.await_line("^epoch 2/")
    job.signal_all(signal.SIGTERM)
    job.finish(143)
    assert [file.read_bytes() for file in files] == before

    steps = json.loads((out / "report.json").read_text())["steps"]
    assert "going on from" in abreast.train(MODEL, None, None, steps=steps + 1, **options).stderr
    assert files[0].read_bytes() != before[0]
    assert json.loads(files[1].read_text())["classes"] == ["dog", "cat"]
    assert json.loads(files[2].read_text())["input_columns"] == ["c", "d"]

    other = {"out": out, "overwrite": True}
    x, y = np.eye(2), np.arange(2)
    assert "would be left beside" in abreast.refusal(MODEL, x, y, save_format="h5", **other)
    abreast.train(MODEL, x, y, **other)
    assert [file.exists() for file in files] == [True, False, False]


def test_a_history_longer_than_any_users_json_goes_on_and_is_reported(abreast):
    """One long name stands for the 270,000 rows that would take minutes to train."""
    metric = {"class_name": "MeanAbsoluteError", "config": {"name": "m" * 350_000}}
    model = architecture((2,), ("Dense", {"units": 1}), metrics=[metric])
    x, y = np.eye(2), np.ones(2)
    out = abreast.train(model, x, y, epochs=200).out
    assert (out / "report.json").stat().st_size > 64 << 20
    assert len(abreast.train(model, x, y, epochs=201, out=out).report["history"]) == 201
    for name in ("report.json", "progress.json"):
        (out / "report.json").rename(out / name)
        shown = processes.run([abreast.program, "report", out], check=True)
        assert b"epoch 201" in shown.stdout


def test_a_folder_from_before_columns_were_kept_goes_on(abreast):
    fixture = ROOT / "tests" / "fixtures" / "table-run-1"
    out = shutil.copytree(fixture / "run", abreast.path())
    model, options = fixture / "model.json", {"data": fixture / "table.csv", "label": "kind"}
    run = abreast.train(model, None, None, out=out, epochs=2, **options)
    assert "going on from the checkpoint of step 1" in run.stderr
    assert "warning" not in run.stderr
    assert json.loads((out / "columns.json").read_text())["input_columns"] == ["a", "b"]
    expected = abreast.train(model, None, None, epochs=2, **options)
    assert run.report["history"][1] == pytest.approx(expected.report["history"][1])
