"""CSV and TSV as people save them, and data sets of several files."""

import gzip
import json
import sys

import numpy as np
import pytest

from harness import ROOT, architecture, assert_all_close, classes, random

IDENTITY = architecture((2, 2), ("Identity", {}))
VALUES = np.array(
    [[0.5, -1.25, 3, 1e-3], [2.75, 0, -7.5, 100], [1.5, 2.5e10, -0.125, 4]], "float32"
)
BODY = "cat,0.5,-1.25,3,1e-3\ndog,2.75,0,-7.5,100\ncat,1.5,2.5e10,-.125,+4\n"
HEADED = "kind,a,b,c,d\n" + BODY

SPELLINGS = {
    "no header": BODY,
    "byte-order mark and CRLF": "\ufeff" + HEADED.replace("\n", "\r\n"),
    "CR and no last line end": HEADED.replace("\n", "\r")[:-1],
    "quotes": "".join(
        '"' + line.replace(",", '","') + '"\n'
        for line in HEADED.replace("cat", 'a;\t""cat""').splitlines()
    ),
    "stray spaces and blank rows": "\n" + HEADED.replace(",", " , ").replace("\n", " \n,,,,\n\n"),
    "a title": "Readings, north field\n\n" + HEADED,
    "a padded title": "Readings,,,,\n" + HEADED,
    "UTF-16 and tabs": HEADED.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": "sep=;\n" + HEADED.replace(",", ";").replace(".", ","),
    "a last delimiter": HEADED.replace("\n", ",\n"),
    "numpy.savetxt": "# " + HEADED.replace(",", "  "),
    "gzipped": gzip.compress(HEADED.encode()),
}


def table(abreast, content, name=None):
    path = abreast.folder / name if name else abreast.path(".csv")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def classifier(count, loss="sparse_categorical_crossentropy", shape=(4,)):
    return architecture(
        shape, ("Flatten", {}), ("Dense", {"units": count, "activation": "softmax"}), loss=loss
    )


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_rows(abreast, spelling):
    rows = abreast.predict(IDENTITY, None, data=table(abreast, SPELLINGS[spelling]), label=1)
    assert np.array_equal(rows, VALUES.reshape(3, 2, 2))


def test_parquet_gives_the_same_rows_or_says_why_not(abreast):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(VALUES, [7, 3, 9], list("0123")).assign(kind=["cat", "dog", "a,b"])
    file = table(abreast, frame.to_parquet(), "rows 'x'.bin")
    abreast.variables["ABREAST_PYTHON"] = sys.executable
    rows = abreast.predict(IDENTITY, None, data=file, label="kind")
    assert np.array_equal(rows, VALUES.reshape(3, 2, 2))

    options = {"x": None, "y": None, "label": "kind"}
    cut = table(abreast, file.read_bytes()[:-20])
    assert f"{cut} cannot be read as Parquet: " in abreast.refusal(
        classifier(3), data=cut, **options
    )
    abreast.variables["ABREAST_PYTHON"] = "false"
    assert "pandas and pyarrow in false" in abreast.refusal(classifier(3), data=file, **options)


BAD_TABLES = {
    "line 3, column 3 (b): the cell is empty": HEADED.replace(",0,", ",,"),
    "line 1, column 4: 'n/a' is not a number": BODY.replace(",3,", ",n/a,"),
    "line 3, column 5 (d): 'nan' is not a number": HEADED.replace("100", "nan"),
    "line 2, column 5 (d): the cell is empty": HEADED.replace(",1e-3", ""),
    "line 2, column 6: the other rows have only 5": HEADED.replace("1e-3", "1,2"),
    "line 3, column 1 (kind): the cell is empty": HEADED.replace("dog", ""),
    "with the decimal mark of the others": HEADED.replace(",", ";").replace("2.75", "2,75"),
    "could mark decimals, or thousands": "cat\t1,234\t1\t2\t5\ndog\t7\t1\t2\t5\n",
    "--header yes or --header no": "0,1,2,3,4\n" + BODY,
    "has 3 values for each sample, but the model takes (4,)": "cat,1,5,2\ndog,3,1,2\n",
    "3 different labels, but the model tells 2 classes apart": HEADED + "Cat,1,1,1,1\n",
    "holds no rows of numbers": "kind,a,b,c,d\n",
    "line 3: this is not UTF-8 text": HEADED.replace("dog", "bär").encode("cp1252"),
    "is not text": b"PK\x03\x04\0\0",
}


@pytest.mark.parametrize("message", BAD_TABLES)
def test_refuses_a_bad_table(abreast, message):
    file = table(abreast, BAD_TABLES[message])
    assert message in abreast.refusal(
        classifier(2), None, None, data=file, label="first", workers=1
    )


def csv_of(x, names):
    rows = (
        ",".join([str(i), *map(str, row), name])
        for i, (row, name) in enumerate(zip(x, names, strict=True))
    )
    return "id,a,b,c,d,kind\n" + "\n".join(rows)


@pytest.mark.parametrize(
    ("names", "loss"),
    [
        (["ant", "bee 2", "bee 10"], "categorical_crossentropy"),
        (["1", "2", "3"], "sparse_categorical_crossentropy"),
    ],
)
def test_labels_go_through_a_class_list_that_stays_with_the_run(abreast, names, loss):
    x, y = random(60, 4), classes(3, 60)
    plain = y if "sparse" in loss else np.eye(3)[y]
    expected = abreast.train(classifier(3, loss), x, plain)
    named = np.array(names)[y]
    options = {"label": "kind", "skip_columns": "id"}
    for part, rows in [(2, slice(25)), (10, slice(25, None))]:
        table(abreast, csv_of(x[rows], named[rows]), f"part-{part}.csv")
    run = abreast.train(
        classifier(3, loss), None, None, data=abreast.folder / "part-*.csv", workers=2, **options
    )
    assert_all_close(run.weights, expected.weights)
    assert json.loads((run.out / "classes.json").read_text()) == {"format": 1, "classes": names}

    some = table(abreast, csv_of(x[y == 1], named[y == 1]))
    scores = abreast.evaluate(run.model, None, None, data=some, **options)
    assert_all_close(scores, abreast.evaluate(run.model, x[y == 1], plain[y == 1]))
    listed = {"data": some, "classes": ROOT / "tests" / "fixtures" / "classes-1.json"}
    assert "not among the classes: cat, dog, fox" in abreast.refusal(
        run.model, None, None, **listed, **options
    )


def test_a_run_beside_its_model_resumes_and_spares_a_strangers_file(abreast):
    options = {"data": table(abreast, HEADED), "label": "kind", "out": abreast.folder}
    model, other = (
        abreast.as_argument(classifier(2)),
        table(abreast, '{"0": "ant"}', "classes.json"),
    )
    abreast.train(model, VALUES, np.arange(3) % 2, out=abreast.folder)
    assert "classes.json is not from" in abreast.refusal(
        model, None, None, overwrite=True, **options
    )
    assert other.read_text() == '{"0": "ant"}'
    other.unlink()
    abreast.train(model, None, None, overwrite=True, **options)
    assert "going on from" in abreast.train(model, None, None, epochs=2, **options).stderr


def test_a_word_among_numbers_to_regress_on_has_its_line(abreast):
    model = architecture((4,), ("Dense", {"units": 1}))
    file = table(abreast, "y,a,b,c,d\n1.5,1,1,1,1\n?,2,2,2,2\n3,1,2,1,2\n")
    assert "line 3, column 1 (y): '?' is not a number" in abreast.refusal(
        model, None, None, data=file, label="y"
    )


def test_one_file_a_class_one_channel_and_the_end_of_each_held_out(abreast):
    other, rice = random(40, 4, 3), np.asfortranarray(random(20, 4, 3, seed=1))
    np.save(abreast.folder / "other.npy", other)
    np.save(abreast.folder / "rice.npy", rice)
    model = classifier(2, shape=(4, 1))
    files = f"{abreast.folder}/rice.npy,{abreast.folder}/other.npy"
    run = abreast.train(
        model, files, None, label_by_file=True, channel=1, validation_split=0.3, workers=2
    )
    assert json.loads((run.out / "classes.json").read_text())["classes"] == ["rice", "other"]

    x, y = np.concatenate([rice, other])[..., 1], np.repeat([0, 1], [20, 40])
    kept = np.r_[0:14, 20:48]
    held_out = {"val_x": np.delete(x, kept, 0), "val_y": np.delete(y, kept)}
    for same in (
        abreast.train(model, x[kept], y[kept], **held_out),
        abreast.train(model, x, y, validation_split=0.3),
    ):
        assert_all_close(run.weights, same.weights)
        assert_all_close(run.report["history"][0], same.report["history"][0])
