"""Runs the example that opens each page of the manual, taken from the page itself.

A page's opening example is the code above its first subheading. The tests run it on at most two CPU
cores, and supply the files that the page says the reader has.
"""

import csv
import json
import os
import re
import shutil
import socket
import sys
import wave
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file

import emulator
from harness import BUILD, ROOT, Abreast, assert_all_close, random

DOCS = ROOT / "docs"
CORES = sorted(os.sched_getaffinity(0))[:2]
SECONDS = 120
STEPS_PER_EPOCH = 1024 // 32  # for the example files, at the default batch size

# These pages have no opening example that a test could run.
WITHOUT_EXAMPLE = {
    "architecture": "it describes the source code",
    "contributing": "its commands run these tests",
    "gpu-check": "it needs a network, and then a real GPU",
    "layers": "it is a list that is generated from the source code",
}


def code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def opening(page, language):
    """Returns the one block in this language above the page's first subheading."""
    (block,) = code_blocks((DOCS / f"{page}.md").read_text().partition("\n## ")[0], language)
    return block


def side_of_diff(diff, sign):
    """Returns the file before the change for "-", and after it for "+"."""
    return "\n".join(line[1:] for line in diff.splitlines() if line[:1] in ("", " ", sign))


def number_after(label, text):
    return float(re.findall(rf"{label}\s+([0-9.]+)", text)[-1])


class Shell:
    """Runs examples in one folder, with `abreast` and `python` on the PATH."""

    def __init__(self, runner):
        self.runner = runner
        self.folder = runner.folder
        (tools := self.folder / "bin").mkdir()
        # A symbolic link to the interpreter would lose its virtual environment.
        (tools / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
        (tools / "python").chmod(0o755)
        python_path = [str(BUILD / "python"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.variables = {
            "PATH": f"{tools}:{BUILD / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": ":".join(python_path),
            "KERAS_BACKEND": "torch",
        }

    def run(self, commands, status=0, hide_gpus=True):
        """Returns the commands' standard output."""
        cores = ",".join(map(str, CORES))
        words = ["env", "-C", self.folder, "taskset", "-c", cores, "bash", "-ec", commands]
        variables = self.variables | ({"CUDA_VISIBLE_DEVICES": ""} if hide_gpus else {})
        return self.runner.spawn(words, variables).finish(status, SECONDS)

    def python(self, script):
        (self.folder / "train.py").write_text(script)
        return self.run("python train.py")

    def report(self):
        return json.loads((self.folder / "run" / "report.json").read_text())


@pytest.fixture
def shell(tmp_path):
    with closing(Abreast(tmp_path, "cpu")) as runner:
        yield Shell(runner)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Follows the command-line page. Gives the folder that it leaves, and what it printed."""
    with closing(Abreast(tmp_path_factory.mktemp("first-run"), "cpu")) as runner:
        shell = Shell(runner)
        shell.python(opening("command-line", "python"))
        return shell.folder, shell.run(opening("command-line", "sh"))


@pytest.fixture
def with_files(shell, first_run):
    """A shell whose folder has the example files of the command-line page."""
    for name in ("model.keras", "x.npy", "y.npy"):
        shutil.copy(first_run[0] / name, shell.folder)
    return shell


def test_readme(shell):
    (diff,) = code_blocks((ROOT / "README.md").read_text(), "diff")
    assert sum(line.startswith("+") for line in diff.splitlines()) == 3
    save = "\nfrom safetensors.torch import save_model\nsave_model(model, 'plain.safetensors')"
    shell.python(side_of_diff(diff, "-") + save)
    shell.python(side_of_diff(diff, "+"))
    assert_all_close(
        load_file(shell.folder / "run" / "model.safetensors"),
        load_file(shell.folder / "plain.safetensors"),
    )


def test_set_up(shell):
    commands = opening("set-up", "sh").replace("build/bin/", "").replace(".venv/bin/", "")
    version, documentation = shell.run(commands).split("\n", 1)
    assert re.search(r"\d+\.\d+\.\d+", version)
    assert documentation.startswith("Train")


def test_coming_from(shell):
    shell.python(side_of_diff(opening("coming-from", "diff"), "+"))
    history = shell.report()["history"]
    assert history[-1]["loss"] < history[0]["loss"] / 2
    assert (shell.folder / "model.pt").exists()


def test_loops(shell):
    printed = shell.python(opening("loops", "python"))
    assert printed.count("accuracy") == 5
    assert 0.8 < number_after("accuracy", printed) <= 1


def test_trainers(shell):
    assert number_after("final loss", shell.python(opening("trainers", "python"))) < 2


def test_torchrun(shell):
    (shell.folder / "train.py").write_text(opening("torchrun", "python"))
    assert shell.run(opening("torchrun", "sh")) == "2 ranks, total 3\n"


def test_whole_batch(shell):
    printed = shell.python(opening("whole-batch", "python"))
    assert "64 samples, each with 63 negatives" in printed
    assert number_after("loss", printed) < 1


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_memory(shell):
    shell.python(opening("memory", "python"))
    assert all(device["weight_bytes"] < 28 * 2**20 for device in shell.report()["devices"])
    assert (shell.folder / "weights.pt").stat().st_size > 32 * 2**20


def test_python(shell):
    assert number_after("accuracy", shell.python(opening("python", "python"))) > 0.8


def test_command_line(first_run):
    folder, printed = first_run
    hits = np.load(folder / "predictions.npy").argmax(1) == np.load(folder / "y.npy")
    assert hits.mean() > 0.9
    assert number_after("accuracy", printed) == pytest.approx(hits.mean(), abs=1e-3)


def test_data(with_files):
    kinds = np.array(["cat", "dog", "fox"])[np.load(with_files.folder / "y.npy")]
    rows = [
        ",".join([str(number), *(f"{value:.2f}" for value in x), kind])
        for number, (x, kind) in enumerate(
            zip(np.load(with_files.folder / "x.npy"), kinds, strict=True), 1
        )
    ]
    header = opening("data", "text").splitlines()[0]
    (with_files.folder / "table.csv").write_text("\n".join([header, *rows]))
    with_files.run(opening("data", "sh"))
    with (with_files.folder / "predictions.csv").open() as file:
        predicted = [max(row, key=lambda name: float(row[name])) for row in csv.DictReader(file)]
    assert np.mean(np.char.add("class_", kinds) == predicted) > 0.9


def test_keras(shell, first_run):
    assert opening("keras", "sh") in opening("command-line", "sh")
    shutil.copytree(first_run[0], shell.folder, dirs_exist_ok=True)
    printed = shell.python(opening("keras", "python"))
    assert number_after("updates so far:", printed) == 5 * STEPS_PER_EPOCH
    assert number_after("accuracy", printed) > 0.9


def test_formats(shell, first_run):
    shutil.copytree(first_run[0] / "run", shell.folder / "run")
    printed = shell.python(opening("formats", "python"))
    assert printed.count("epoch") == 5
    assert "model/hidden/kernel (4, 32)" in printed


def test_training(with_files):
    with_files.run(opening("training", "sh"))
    best = min(row["val_loss"] for row in with_files.report()["history"])
    held_out = 1024 - int(1024 * 0.8)
    x, y = (np.load(with_files.folder / name)[-held_out:] for name in ("x.npy", "y.npy"))
    scores = with_files.runner.evaluate(with_files.folder / "run" / "model.keras", x, y)
    assert scores["loss"] == pytest.approx(best, rel=1e-4)


def test_planning(with_files):
    printed = with_files.run(opening("planning", "sh"))
    assert printed.startswith("plan: ")
    assert "batch 256" in printed
    assert "predicted: " in printed


def test_reliability(with_files):
    with_files.run(opening("reliability", "sh"))
    report = with_files.report()
    assert len(report["history"]) == 5
    resumed = [event["step"] for event in report["events"] if event["kind"] == "resumed"]
    assert resumed == [2 * STEPS_PER_EPOCH]


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_clusters(with_files):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with_files.run(opening("clusters", "sh").replace(":2222", f":{port}"))
    assert [device["samples"] for device in with_files.report()["devices"]] == [512, 512]


def test_reports(with_files):
    assert with_files.run(opening("reports", "sh")).count("bottleneck: ") == 2
    assert (with_files.folder / "run" / "report.html").exists()
    assert "hidden" in (with_files.folder / "run" / "trace.json").read_text()


def test_performance(with_files):
    printed = with_files.run(opening("performance", "sh").replace("cpu:0", f"cpu:{CORES[0]}"))
    assert "(measured)" in printed.rpartition("verdict: ")[2]


def test_doctor(shell):
    (shell.folder / "job.yaml").write_text(opening("doctor", "yaml"))
    assert opening("doctor", "text") in shell.run(opening("doctor", "sh"), status=1)


def test_cpp():
    """The test of the installed C++ package builds and runs these two files."""
    assert opening("cpp", "cpp") == (ROOT / "examples" / "cpp" / "spirals.cpp").read_text()
    assert opening("cpp", "cmake") == (ROOT / "examples" / "cpp" / "CMakeLists.txt").read_text()


def write_tones(path, text):
    """Writes a recording in which each letter is a tone of its own pitch."""
    time = np.arange(1600) / 16000
    pause = np.zeros(640)
    parts = [pause]
    for letter in text:
        parts += [np.sin(2 * np.pi * 900 * (1 + "ab".index(letter)) * time), pause]
    sound = 0.3 * np.concatenate(parts)
    sound += 0.01 * random(len(sound))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((sound * 2**15).astype("<i2").tobytes())


def test_recipes(shell):
    texts = ["a", "b", "ab", "ba"]
    for text in texts:
        write_tones(shell.folder / f"{text}.wav", text)
    write_tones(shell.folder / "hello.wav", "ba")
    rows = "".join(f"{text}.wav,0,{text}\n" for text in texts)
    header = "wav_filename,wav_filesize,transcript\n"
    (shell.folder / "train.csv").write_text(header + 40 * rows)
    (shell.folder / "test.csv").write_text(header + rows)
    (shell.folder / "letters.txt").write_text("a\nb\n")
    assert shell.run(opening("recipes", "sh")).split()[-1] == "ba"


@pytest.mark.emulated
def test_emulator(with_files):
    if not emulator.LIBRARY.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(emulator.ABSENT)
    (with_files.folder / "tools").symlink_to(ROOT / "tools")
    with_files.run(opening("emulator", "sh"), hide_gpus=False)
    report = with_files.report()
    assert report["transport"] == "nccl"
    assert [device["samples"] for device in report["devices"]] == [512, 512]


def test_every_page_has_a_test():
    untested = {
        page.stem
        for page in DOCS.glob("*.md")
        if f"test_{page.stem.replace('-', '_')}" not in globals()
    }
    assert untested == WITHOUT_EXAMPLE.keys()


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_a_target():
    broken = []
    for page in [*ROOT.glob("*.md"), *DOCS.glob("*.md")]:
        for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
