"""A table's columns go by their names, on the way into a model and out of it."""

import csv
import json
import shutil
from contextlib import closing

import numpy as np
import pytest

from harness import CORES, ROOT, Abreast, architecture, assert_all_close, assert_close, random

X = random(24, 3).round(3)
KINDS = ["=1+1", "007", "bär, braun"]
TABLE = dict(zip(["length", "width", "depth"], X.T, strict=True)) | {"kind": KINDS * 8}
CLASSIFIER = architecture(
    (3,), ("Dense", {"units": 3, "activation": "softmax"}), loss="sparse_categorical_crossentropy"
)


def identity(width):
    return architecture((width,), ("Identity", {}))


def table(abreast, columns, names=None):
    with (path := abreast.path(".csv")).open("w", newline="") as file:
        rows = zip(*(columns[name] for name in names or columns), strict=True)
        csv.writer(file).writerows([names or columns, *rows])
    return path


def read_table(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file, delimiter=delimiter)
    return header, np.array(rows, "float32")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with closing(Abreast(tmp_path_factory.mktemp("trained"), "cpu")) as abreast:
        data = table(abreast, TABLE)
        return abreast.train(CLASSIFIER, None, None, data=data, val_data=data, label="last")


def test_predict_and_evaluate_match_columns_by_name(abreast, trained):
    expected = abreast.predict(trained.model, X)
    more = TABLE | {"id": [f"no. {i}" for i in range(24)], "Depth": TABLE["depth"]}
    more["answer"] = [""] * 24
    for names in (
        ["depth", "length", "width"],
        ["id", "width", "kind", "Depth", "length"],
        ["width", "depth", "length", "answer"],
    ):
        assert np.array_equal(
            abreast.predict(trained.model, None, data=table(abreast, more, names)), expected
        )
    other = table(abreast, TABLE, ["kind", "depth", "length", "width"])
    scores = abreast.evaluate(trained.model, None, None, data=other, label="kind")
    assert scores["loss"] == pytest.approx(trained.report["history"][0]["val_loss"])

    lacking = table(abreast, TABLE | {"height": X[:, 0]}, ["length", "height", "depth"])
    run = abreast.run("predict", trained.model, status=2, data=lacking, out=abreast.path(".npy"))
    assert "columns.json has: 'width'" in run.stderr
    assert "its others are 'height'" in run.stderr
    lacking.write_text("length,width,depth\n7,0.5,0.1,0.2\n8,0.3,0.4,0.1\n")
    run = abreast.run("predict", trained.model, status=2, data=lacking, out=abreast.path(".npy"))
    assert "the header has 3 names, and the rows have 4 columns" in run.stderr


def test_later_files_and_validation_follow_the_first_header(abreast, trained):
    order = ["width", "kind", "depth", "length"]
    first = table(abreast, {name: values[:10] for name, values in TABLE.items()})
    second = table(abreast, {name: values[10:] for name, values in TABLE.items()}, order)
    options = {"data": f"{first},{second}", "val_data": table(abreast, TABLE, order)}
    run = abreast.train(CLASSIFIER, None, None, label="last", **options)
    assert_all_close(run.weights, trained.weights)
    assert_all_close(run.report["history"][0], trained.report["history"][0])


def test_more_training_keeps_the_order_of_the_same_columns_and_adopts_others(abreast, trained):
    def more(columns, names=None):
        run = abreast.train(
            trained.model, None, None, data=table(abreast, columns, names), label="kind"
        )
        return run.weights, json.loads((run.out / "columns.json").read_text())["input_columns"]

    expected, _ = more(TABLE)
    weights, names = more(TABLE, ["depth", "kind", "length", "width"])
    assert_all_close(weights, expected)
    assert names == ["length", "width", "depth"]
    assert more(dict(zip(["a", "b", "c", "kind"], TABLE.values(), strict=True)))[1] == list("abc")


def test_columns_in_format_1(abreast, trained):
    model = shutil.copy(trained.model, abreast.folder)
    shutil.copy(ROOT / "tests" / "fixtures" / "columns-1.json", abreast.folder / "columns.json")
    outputs = abreast.predict(model, None, data=table(abreast, TABLE))
    assert np.array_equal(outputs, abreast.predict(model, X[:, [2, 0, 1]]))


@pytest.mark.parametrize(
    "header",
    [
        ["", "a", "b", "c"],
        ["", 0, 1, 2],
        ["", "Unnamed: 0", "a", "b", "c"],
        [400, 410, 420],
        [1100.5, 1050.25, 1000],
    ],
)
def test_an_index_is_no_input_and_wavelengths_are_no_sample(abreast, header):
    lines = [header, *([*[i] * (len(header) - 3), *row] for i, row in enumerate(X))]
    (file := abreast.path(".csv")).write_text("\n".join(",".join(map(str, row)) for row in lines))
    assert np.array_equal(abreast.predict(identity(3), None, data=file), X)


@pytest.mark.parametrize(
    ("header", "scale"), [([400, 410, 420], 500), ([450, 560, 842], 1), ([0, 1], 1)]
)
def test_numbers_that_may_be_names_are_asked_about(abreast, header, scale):
    x = X[:, : len(header)] * scale
    options = {"data": table(abreast, dict(zip(header, x.T, strict=True)))}
    model = identity(len(header))
    run = abreast.run("predict", model, status=2, out=abreast.path(".npy"), **options)
    assert "--header yes or --header no" in run.stderr
    assert np.array_equal(abreast.predict(model, None, header="yes", **options), x)


def test_a_model_knows_its_header_of_numbers(abreast):
    columns = dict(zip([1, 2, 3, "kind"], TABLE.values(), strict=True))
    model = abreast.train(CLASSIFIER, None, None, data=table(abreast, columns), label="kind").model
    outputs = abreast.predict(model, None, data=table(abreast, columns, [3, 1, 2]))
    assert np.array_equal(outputs, abreast.predict(model, X))


@pytest.mark.parametrize("loss", ["mse", "binary_crossentropy"])
def test_true_and_false_are_1_and_0(abreast, loss):
    model = architecture((3,), ("Dense", {"units": 1, "activation": "sigmoid"}), loss=loss)
    x, y = X > 0, X[:, 0] > X[:, 1]
    shouted = [str(value).upper() if i % 2 else value for i, value in enumerate(y)]
    columns = {"a": x[:, 0], "b": np.char.lower(x[:, 1].astype(str)), "c": x[:, 2], "y": shouted}
    run = abreast.train(model, None, None, data=table(abreast, columns), label="y")
    assert_all_close(run.weights, abreast.train(model, x, y).weights)


@pytest.mark.parametrize(("units", "files"), [(1, 2), (3, 3)])
def test_a_file_a_class_under_a_squared_error(abreast, units, files):
    model = architecture(
        (3,), ("Dense", {"units": units, "activation": "sigmoid"}), metrics=["acc"]
    )
    paths = [abreast.as_argument(part) for part in np.split(X, files)]
    y = np.eye(files)[np.repeat(range(files), len(X) // files)][:, -units:]
    run = abreast.train(model, ",".join(paths), None, label_by_file=True)
    assert_all_close(run.weights, abreast.train(model, X, y).weights)
    scores = abreast.evaluate(run.model, ",".join(reversed(paths)), None, label_by_file=True)
    assert_all_close(scores, abreast.evaluate(run.model, X, y))
    error = abreast.refusal(
        model, ",".join([*paths, abreast.as_argument(X)]), None, label_by_file=True
    )
    assert f"the model tells {files} classes apart" in error


@pytest.mark.parametrize(("ending", "delimiter"), [(".csv", ","), (".TSV", "\t")])
def test_predictions_as_a_table_whose_names_stay_text(abreast, trained, ending, delimiter):
    out = abreast.run("predict", trained.model, x=X, out=abreast.path(ending), workers=2).out
    header, values = read_table(out, delimiter)
    assert header == ["class_007", "class_=1+1", "class_bär, braun"]
    assert_close(values, abreast.predict(trained.model, X))


def test_a_table_has_every_digit_and_other_formats_are_refused(abreast):
    model, x = architecture((2, 2), ("Identity", {"name": "=out"})), random(300, 2, 2) ** 9
    header, values = read_table(abreast.run("predict", model, x=x, out=abreast.path(".csv")).out)
    assert len(set(header)) == 4
    assert not any(name.startswith("=") for name in header)
    assert np.array_equal(values, x.reshape(-1, 4))
    run = abreast.run("predict", model, x=x, out=abreast.path(".xlsx"), status=2)
    assert "cannot be written as a .xlsx file" in run.stderr
    assert not run.out.exists()


def test_python_returns_the_arrays_of_a_table_of_several_outputs(tmp_path):
    import keras

    import abreast

    given = keras.Input((3,))
    model = keras.Model(
        given,
        [keras.layers.Dense(1, name="a")(given), keras.layers.Reshape((3, 1), name="b")(given)],
    )
    outputs = abreast.predict(model, X, out=tmp_path / "out.csv", devices=f"cpu:{CORES[0]}")
    for ours, theirs in zip(outputs, model.predict(X, verbose=0), strict=True):
        assert_close(ours, theirs)
    header, values = read_table(tmp_path / "out.csv")
    assert header == ["a", "b_0", "b_1", "b_2"]
    assert np.array_equal(values, np.hstack([outputs[0], X]))
