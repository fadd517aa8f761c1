"""The files and options that people give: read rightly, or refused clearly."""

import gzip
import io
import json
import shutil
import struct
import zipfile

import h5py
import numpy as np
import pytest

from bench import processes
from harness import Abreast, architecture, classes, random

CLASSIFIER = architecture(
    (3,), ("Dense", {"units": 4, "activation": "softmax"}), loss="sparse_categorical_crossentropy"
)
IDENTITY = architecture((2, 3), ("Activation", {"activation": "linear"}))
X, Y = random(20, 3), classes(4, 20)
VALUES = np.arange(30).reshape(5, 2, 3) * 4


def npy(array, version=None):
    np.lib.format.write_array(stream := io.BytesIO(), array, version)
    return stream.getvalue()


def npz(save, **arrays):
    save(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def idx(array, code, dtype):
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return header + array.astype(dtype).tobytes()


def file_of(abreast, content):
    (path := abreast.path(".data")).write_bytes(content)
    return path


FORMATS = {
    **{t: (npy(VALUES.astype(t)), "") for t in ["f2", ">f4", "f8", "i1", ">i2", "u4", "i8", "g"]},
    "column-major": (npy(np.asfortranarray(VALUES)), ""),
    "version 2": (npy(VALUES, (2, 0)), ""),
    "npy.gz": (gzip.compress(npy(VALUES)), ""),
    "npz": (npz(np.savez, only=VALUES), ""),
    "npz with a key": (npz(np.savez_compressed, a=X, b=VALUES), ":b"),
    "idx": (idx(VALUES, 0x08, "u1"), ""),
    "idx.gz": (gzip.compress(idx(VALUES, 0x0D, ">f4")), ""),
}


@pytest.mark.parametrize("name", FORMATS)
def test_reads_each_format(abreast, name):
    content, key = FORMATS[name]
    file = f"{file_of(abreast, content)}{key}"
    assert np.array_equal(abreast.predict(IDENTITY, file, workers=2, batch_size=3), VALUES)


BAD_ARRAYS = {
    "is empty": b"",
    "header cannot be read": npy(X)[:40],
    "is truncated: the shape (20, 3) takes 240 bytes, and it has 239": npy(X)[:-1],
    "is truncated: the shape (20, 3) takes 60 bytes": idx(X, 0x08, "u1")[:-9],
    "longer than one array": npy(X) + npy(X),
    "cannot be unzipped": gzip.compress(npy(X))[:-6],
    "ZIP directory cannot be read": npz(np.savez, x=X)[:-30],
    "holds a, b; which one": npz(np.savez, a=X, b=Y),
    "pickled": npy(X.astype(object)),
    "the type '<c8'": npy(X.astype("complex64")),
    "named fields": npy(np.zeros(20, [("a", "f4")])),
    "holds no samples": npy(X[:0]),
    "is not a .npy, .npz or IDX file": b"1,2,3\n4,5,6\n",
    "has 19 samples, but": npy(X[:19]),
    "has samples of shape (4,), but the model takes (3,)": npy(random(20, 4)),
}


@pytest.mark.parametrize("message", BAD_ARRAYS)
def test_refuses_a_bad_array(abreast, message):
    file = file_of(abreast, BAD_ARRAYS[message])
    error = abreast.refusal(CLASSIFIER, file, Y)
    assert message in error
    assert str(file) in error


@pytest.mark.parametrize("option", ["model", "x", "y", "val_x", "config"])
def test_refuses_a_missing_file(abreast, option):
    given = {"model": CLASSIFIER, "x": X, "y": Y, "val_x": X, "val_y": Y, option: "absent.file"}
    assert "cannot open absent.file: No such file" in abreast.refusal(**given)


@pytest.mark.parametrize("label", [4, -1, 1.5, np.nan])
def test_refuses_a_label_out_of_range(abreast, label):
    bad = np.where(np.arange(20) == 17, label, Y)
    assert f"label {label} at index 17, out of range" in abreast.refusal(CLASSIFIER, X, bad)


def test_refuses_other_bad_labels_before_training(abreast):
    assert "from 0 to 3" in abreast.refusal(CLASSIFIER, X, Y, val_x=X, val_y=Y + 1)
    assert "one-hot" in abreast.refusal(CLASSIFIER, X, np.eye(4)[Y])
    assert "from 0 to 1" in abreast.refusal(CLASSIFIER, X, 2 * np.eye(4)[Y], loss="bce")


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    run = Abreast(tmp_path_factory.mktemp("model"), "cpu").train(CLASSIFIER, X, Y)
    with zipfile.ZipFile(run.model) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)
    return stream.getvalue()


def with_kernel(members, replace):
    with h5py.File(stream := io.BytesIO(members["model.weights.h5"]), "r+") as file:
        del file["layers/dense/vars/0"]
        replace(file["layers/dense/vars"])
    return zipped(members | {"model.weights.h5": stream.getvalue()})


BAD_MODELS = {
    "truncated or damaged": lambda m: zipped(m)[:-100],
    "CRC": lambda m: zipped(m).replace(b"softmax", b"sigmoid"),
    "has no model.weights.h5": lambda m: zipped(m | {"model.weights.h5": None}),
    "not valid HDF5": lambda m: zipped(m | {"model.weights.h5": m["model.weights.h5"][:999]}),
    "saved by Keras 1.2": lambda m: zipped(m | {"metadata.json": '{"keras_version": "1.2"}'}),
    "holds weights, but no model": lambda m: m["model.weights.h5"],
    "external link": lambda m: with_kernel(
        m, lambda g: g.update({"0": h5py.ExternalLink("other.h5", "/")})
    ),
    "nests more than 100 levels": lambda m: b'{"a":' * 101,
    "and the limit is 64 MiB": lambda m: zipped(m | {"config.json": b" " * (2**26 + 1)}),
    "calls more than 10,000 layers": lambda m: json.dumps(
        architecture((3,), *[("Identity", {})] * 10_000)
    ).encode(),
    "not valid JSON": lambda m: m["config.json"][:-9],
    "does not describe a Keras model": lambda m: b'{"class_name": "Sequential"}',
    "neither a .keras file, nor": lambda m: npy(X),
    "1 arrays of weights for layer 'layer_1'": lambda m: with_kernel(m, lambda group: None),
    "the model needs (3, 4)": lambda m: with_kernel(
        m, lambda g: g.create_dataset("0", (4, 3), "f4")
    ),
    "stored in another file": lambda m: with_kernel(
        m, lambda g: g.create_dataset("0", (3, 4), "f4", external="elsewhere.bin")
    ),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_refuses_a_bad_model(abreast, members, message):
    assert message in abreast.refusal(file_of(abreast, BAD_MODELS[message](members)), X, Y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "--epochs: expected a whole number"),
        ({"batch_size": "1e3"}, "--batch-size: expected a whole number"),
        ({"learning_rate": "nan"}, "--learning-rate: expected a number"),
        ({"validation_split": 1}, "above 0 and below 1"),
        ({"validation_split": 0.99}, "leaves none for training"),
        ({"val_x": X}, "go together"),
        ({"shares": "1,2,3"}, "3 values for 2 devices"),
        ({"memory_limit": "1,5GB,2"}, "3 values for 2 devices"),
        ({"memory_limit": "lots"}, "expected a size"),
        ({"micro_batches": 33}, "more than the batch's 32"),
        ({"place": "head"}, "expected LAYERS=DEVICE"),
        ({"shares": "0,0"}, "at least one share"),
        ({"devices": "cpu:9999"}, "cpu:9999 is not available"),
        ({"devices": "gpu:99"}, "gpu:99 is not available"),
        ({"transport": "nccl"}, "needs a GPU"),
        ({"batch_norm": "sync"}, "expected global or local"),
        ({"optimizer": "lbfgs"}, "optimizer 'lbfgs' is not supported"),
        ({"label": "kind"}, "--label needs --data"),
        ({"monitor": "loss"}, "--monitor needs --early-stopping"),
        ({"keep_best": True, "monitor": "val_loss"}, "there is no score 'val_loss'"),
        ({"schedule": "cosine"}, "expected a call"),
        ({"class_weight": "4=2"}, "expected balanced, or CLASS=WEIGHT"),
        ({"freeze": "layer1"}, "--freeze: there is no layer 'layer1'"),
        ({"colour": "red"}, "--colour"),
    ],
)
def test_refuses_a_bad_option(abreast, options, message):
    assert message in abreast.refusal(CLASSIFIER, X, Y, **options)


def test_takes_options_from_a_file_below_the_command_line(abreast):
    text = '# a run\r\nepochs = 3\r\nbatch_size = 5 # small\r\nshares = [1, 4]\r\nloss="mse"\r\n'
    config = file_of(abreast, (text + "no-shuffle = true").encode("utf-8-sig"))
    run = abreast.train(
        CLASSIFIER, X, np.eye(4)[Y], workers=2, config=config, shares=None, epochs=2
    )
    assert [device["samples"] for device in run.report["devices"]] == [8, 32]
    error = abreast.refusal(CLASSIFIER, X, Y, config=file_of(abreast, b"\nepoch = 3\n"))
    assert "line 2: this command has no option 'epoch'" in error


def test_never_writes_over_an_input(abreast):
    run = abreast.train(CLASSIFIER, X, Y)
    assert "would replace the input" in abreast.refusal(
        run.model, X, Y, out=run.out, overwrite=True
    )
    x = abreast.as_argument(X)
    (link := abreast.path()).symlink_to(x)
    assert "would replace" in abreast.run("predict", run.model, status=2, x=x, out=link).stderr


def test_replaces_a_trained_model_only_when_told_and_only_with_another(abreast):
    first = abreast.train(CLASSIFIER, X, Y)
    shutil.rmtree(first.out / "checkpoints")
    before = {file: file.read_bytes() for file in first.out.rglob("*.*")}
    assert "--overwrite" in abreast.refusal(CLASSIFIER, X, Y, out=first.out)
    abreast.train(CLASSIFIER, X * np.nan, Y, out=first.out, overwrite=True, status=5)
    assert {file: file.read_bytes() for file in first.out.rglob("*.*")} == before
    assert (
        abreast.train(CLASSIFIER, X, Y, out=first.out, overwrite=True, steps=3).report["steps"] == 3
    )


@pytest.mark.parametrize("first", [("Dense", {"units": 2}), ("GRU", {"units": 2})])
def test_a_loss_that_turns_nan_stops_the_run_and_names_the_step(anywhere, first):
    model = architecture((3, 1), first, ("Flatten", {}), ("Dense", {"units": 1}))
    x = random(200, 3)
    x[27, 1] = np.nan  # in the second worker's half of step 7
    run = anywhere.train(model, x, random(200), workers=2, batch_size=4, no_shuffle=True, status=5)
    assert run.stderr.count("error: ") == 1
    assert "error: the loss is not finite at step 7\n" in run.stderr
    assert run.report["status"] == "failed"
    assert run.report["events"][-1]["step"] == 7
    assert not run.model.exists()


def test_weights_that_overflow_in_the_last_step_are_not_saved(abreast):
    model = architecture((3,), ("Dense", {"units": 1}))
    run = abreast.train(model, 1e15 * X, Y, learning_rate=1e20, status=5)
    assert "layer_1/kernel is not finite after step 1" in run.stderr
    assert not run.model.exists()


def test_a_model_too_large_for_memory_has_its_own_status(abreast):
    model = architecture((3,), *[("Dense", {"units": n}) for n in (2**23, 2**23, 1)])
    assert "the model needs 512 TiB" in abreast.train(model, X, Y, status=3).stderr


def test_json_as_an_editor_saves_it(abreast):
    model = file_of(abreast, json.dumps(IDENTITY, indent=2).replace("\n", "\r\n").encode("utf-16"))
    assert np.array_equal(abreast.predict(model, VALUES), VALUES)


@pytest.mark.parametrize(
    ("start", "filler", "message"),
    [
        (b"", b"\0", "holds neither an array nor text"),
        (npy(X), b"\0", "is longer than one array"),
        (idx(VALUES, 0x0D, ">f4"), b"\0", "is longer than one array"),
        (b"a,b\n", b"\n", "unpacks to more than 1.3 GiB"),
    ],
    ids=["zeros", "npy", "idx", "text"],
)
def test_unpacking_gzip_stops_at_a_bound(abreast, start, filler, message):
    """Each file holds 3 GiB. A limit on the size of files shows how little of that is written."""
    file = abreast.path(".gz")
    file.write_bytes(gzip.compress(start) + gzip.compress(filler * (1 << 24)) * 192)
    is_text = filler == b"\n"
    given = {"data" if is_text else "x": file, "out": abreast.path(".npy")}
    limit = ["prlimit", f"--fsize={3 << 29 if is_text else 1 << 20}"]
    command = abreast.command("predict", architecture((2,), ("Identity", {})), **given)
    result = processes.run(
        [*limit, *command],
        text=True,
    )
    assert result.returncode == 2
    assert message in result.stderr
