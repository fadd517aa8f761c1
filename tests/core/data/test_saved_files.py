"""Every reader of files that people save or type, through the same trials."""

import csv
import io
import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from corpora import LETTERS, TEXTS, annotation, scene, write_corpus, write_folder
from harness import Abreast, architecture
from recipes import Recipe, stored_model


@dataclass
class Form:
    """How a file is saved."""

    delimiter: str = ","
    case: Callable[[str], str] = str
    encoding: str = "utf-8"
    line_end: str = "\n"
    quoting: int = csv.QUOTE_MINIMAL
    blank: list[str] | None = None  # a row that follows each of the others
    title: list[str] = field(default_factory=list)

    def rows(self, rows):
        text = io.StringIO()
        writer = csv.writer(
            text, delimiter=self.delimiter, lineterminator=self.line_end, quoting=self.quoting
        )
        writer.writerows([self.title, []] if self.title else [])
        for row in rows:
            writer.writerows([row] if self.blank is None else [row, self.blank])
        return text.getvalue().encode(self.encoding)

    def lines(self, lines):
        end = self.line_end * (1 if self.blank is None else 2)
        return "".join(line + end for line in self.title + lines).encode(self.encoding)


FORMS = {
    "semicolons": Form(delimiter=";"),
    "tabs": Form(delimiter="\t"),
    "capitals from A to Z": Form(case=lambda text: text.encode().upper().decode()),
    "a byte-order mark and CRLF": Form(encoding="utf-8-sig", line_end="\r\n"),
    "UTF-16": Form(encoding="utf-16", delimiter="\t", line_end="\r\n"),
    "CR": Form(line_end="\r"),
    "quotes": Form(quoting=csv.QUOTE_ALL),
    "blank rows": Form(blank=[]),
    "a spreadsheet's blank rows": Form(blank=["", "", ""], delimiter=";"),
    "a title": Form(title=["Recorded in May"]),
    "Windows-1252": Form(encoding="cp1252"),
}
MODEL = architecture(
    (2,), ("Dense", {"units": 3, "activation": "softmax"}), loss="sparse_categorical_crossentropy"
)
KINDS = ["fox", "bär", "cat"]
ROWS = [[0.5, 2, "bär"], [-1, 0.25, "cat"], [3, 1.5, "fox"], [1, -2, "cat"]]


class Readers:
    """Each method saves its file in a form, and returns what the program makes of it."""

    def __init__(self, abreast):
        self.abreast = abreast
        self.clean = self.saved(Form().rows([["width", "depth", "kind"], *ROWS]), ".csv")
        self.model = abreast.train(MODEL, None, None, data=self.clean, label="kind").model
        self.speech, self.detect = (
            Recipe(f"abreast-{name}", abreast) for name in ("speech", "detect")
        )
        self.corpus, self.speech_options = write_corpus(abreast.folder)
        self.speech_model, _ = stored_model("speech-1.json", abreast.folder)

    def saved(self, content, suffix):
        (path := self.abreast.path(suffix)).write_bytes(content)
        return path

    def evaluate(self, status, **options):
        options = {"data": self.clean, "label": "kind", "json": True} | options
        return self.abreast.run("evaluate", self.model, status=status, **options)

    def table(self, form, status):
        rows = [map(form.case, ["width", "depth", "kind"]), *ROWS]
        return self.evaluate(status, data=self.saved(form.rows(rows), ".csv"))

    def class_column(self, form, status):
        rows = [[form.case(kind)] for kind in KINDS]
        return self.evaluate(status, classes=self.saved(form.rows(rows), ".txt"))

    def class_row(self, form, status):
        return self.evaluate(status, classes=self.saved(form.rows([map(form.case, KINDS)]), ".csv"))

    def config(self, form, status):
        lines = [form.case("classes") + f' = "{",".join(KINDS)}"']
        return self.evaluate(status, config=self.saved(form.lines(lines), ".toml"))

    def speech_table(self, form, status):
        header = map(form.case, ["wav_filename", "wav_filesize", "transcript"])
        rows = [[f"{i}.wav", 0, text] for i, text in enumerate([*TEXTS[:3], "a, b; é"])]
        file = self.saved(form.rows([header, *rows]), ".csv")
        return self.speech.run(
            "evaluate", self.speech_model, file, json=True, strict=True, status=status
        )

    def vocabulary(self, form, status, more=()):
        file, out = self.saved(form.lines([*LETTERS, *more]), ".txt"), self.abreast.path()
        options = self.speech_options | {"vocabulary": file, "steps": 1, "out": out}
        result = self.speech.run("train", self.corpus, strict=True, status=status, **options)
        if status == 0:
            result.stdout = json.loads((out / "report.json").read_text())["history"]
        return result

    def anchors(self, folder, status):
        return self.detect.run(
            "anchors", folder, preset="tiny", strict=True, workers=0, status=status
        )

    def annotations(self, form, status):
        folder = write_folder(self.abreast.path())
        for i in range(6):
            picture, objects = scene(i)
            text = annotation([("bär", box) for _, box in objects], picture.size)
            lines = form.case(text).replace("><", ">\n<").splitlines()
            (folder / "Annotations" / f"{i}.xml").write_bytes(form.lines(lines))
        return self.anchors(folder, status)

    def set_list(self, form, status):
        folder = write_folder(self.abreast.path())
        (folder / "Annotations" / "0.xml").rename(folder / "Annotations" / "é.xml")
        (folder / "JPEGImages" / "0.png").rename(folder / "JPEGImages" / "é.png")
        (lists := folder / form.case("ImageSets/Main")).mkdir(parents=True)
        (lists / form.case("train.txt")).write_bytes(form.lines(["é", "1", "3", "4"]))
        return self.anchors(folder, status)


# Only a header shows where a title ends. Without one, the title is named in the refusal.
REFUSES_A_TITLE = {"class_column", "class_row", "config", "vocabulary", "set_list"}
READERS = sorted(REFUSES_A_TITLE | {"table", "speech_table", "annotations"})


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    with closing(Abreast(tmp_path_factory.mktemp("readers"), "cpu")) as abreast:
        yield Readers(abreast)


@pytest.mark.parametrize("reader", READERS)
def test_every_form_gives_the_clean_result_or_names_the_cause(readers, reader):
    read = getattr(readers, reader)
    clean = read(Form(), 0).stdout
    assert clean
    for name, form in FORMS.items():
        if form.encoding == "cp1252":
            assert "UTF-8" in read(form, 2).stderr, name
        elif form.title and reader in REFUSES_A_TITLE:
            assert form.title[0] in read(form, 2).stderr, name
        else:
            assert read(form, 0).stdout == clean, name


def test_a_class_list_gives_the_order_of_the_outputs(readers):
    abreast = readers.abreast
    outputs = abreast.predict(readers.model, np.array([row[:2] for row in ROWS], "float32"))
    expected = -np.log(outputs[range(len(ROWS)), [KINDS.index(row[2]) for row in ROWS]]).mean()
    for text in ["fox\nbär\ncat", json.dumps(KINDS), "Kind\nfox\nbär\ncat\n"]:
        scores = readers.evaluate(0, classes=readers.saved(text.encode(), ".txt")).stdout
        assert json.loads(scores)["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_line_of_spaces_after_the_space_is_blank(readers):
    spaced = readers.vocabulary(Form(), 0, more=["  "])
    assert spaced.stdout == readers.vocabulary(Form(), 0).stdout


def test_transcripts_keep_their_commas_and_semicolons(readers):
    result = readers.speech_table(replace(FORMS["semicolons"], case=str.title), 0)
    said = [row["said"] for row in json.loads(result.stdout)["utterances"]]
    assert said == [*TEXTS[:3], "a, b; é"]
