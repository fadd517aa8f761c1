"""The two recipes: how well they learn, that the full models run, and their speed."""

import json
import shutil
import string
import time
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from bench.modules import made_up
from bench.runner import BUILD, Bench, Command, Report, Result, run_together
from bench.speed import best_peer

SPEECH = BUILD / "bin" / "abreast-speech"
DETECT = BUILD / "bin" / "abreast-detect"
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SMALL = ["--preset", "small", "--sample-rate", 8000]
TINY = ["--preset", "tiny", "--size", "256x192"]


def write_manifest(path: Path, rows: list[tuple[Path, str]]) -> Path:
    lines = [f"{file},{file.stat().st_size},{text}\n" for file, text in rows]
    path.write_text("wav_filename,wav_filesize,transcript\n" + "".join(lines))
    return path


def spoken_digits(bench: Bench, is_test: bool) -> Path:
    files = sorted((bench.data / "fsdd" / "recordings").glob("*.wav"))
    rows = [
        (f, DIGITS[int(f.name[0])]) for f in files if (int(f.stem.split("_")[2]) < 5) == is_test
    ]
    return write_manifest(bench.scratch / ("test.csv" if is_test else "train.csv"), rows)


def letters(bench: Bench) -> Command:
    path = bench.scratch / "letters.txt"
    path.write_text("\n".join(" '" + string.ascii_lowercase) + "\n")
    return ["--vocabulary", path]


def train(bench: Bench, program: Path, *jobs: Command) -> list[Report]:
    """All at once. Only the weights of the last are kept, as scratch/model."""
    folders = [bench.new_folder() for _ in jobs]
    commands = [bench.command(job, out, program) for job, out in zip(jobs, folders, strict=True)]
    run_together(commands, {}, timeout=3600)
    reports = [json.loads((folder / "report.json").read_text()) for folder in folders]
    for folder in folders:
        (folder / "model.safetensors").replace(bench.scratch / "model")
        shutil.rmtree(folder)
    return reports


def learn(
    bench: Bench, title: str, program: Path, job: Command, minutes: int, *test: object
) -> Report:
    start = time.monotonic()
    (report,) = train(bench, program, [*job, "--devices", bench.devices(0, 1)])
    bench.at_most(f"{title}: minutes of training", (time.monotonic() - start) / 60, minutes)
    waiting = max(
        device["input_seconds"] / sum(device[f"{x}_seconds"] for x in ("input", "compute", "wait"))
        for device in report["devices"]
    )
    bench.at_most(f"{title}: part of the time spent waiting for input", waiting, 0.05)
    (printed,) = run_together([[program, "evaluate", bench.scratch / "model", *test, "--json"]], {})
    return dict(json.loads(printed))


def accuracy(bench: Bench) -> None:
    job = [spoken_digits(bench, is_test=False), *letters(bench), *SMALL, "--epochs", 20]
    scores = learn(bench, "Small DeepSpeech2", SPEECH, job, 20, spoken_digits(bench, is_test=True))
    bench.at_most(
        "Small DeepSpeech2: word error rate on takes 0 to 4", scores["word_error_rate"], 0.1
    )
    cells = bench.data / "bccd"
    scores = learn(
        bench, "YOLOv3-tiny", DETECT, [cells, *TINY, "--epochs", 60], 40, cells, "--set", "test"
    )
    bench.at_least("YOLOv3-tiny: mAP on the test split", scores["mean_average_precision"], 0.6)


def full_size(bench: Bench) -> None:
    speech = [spoken_digits(bench, is_test=True), *letters(bench), "--batch-size", 6]
    detect = [bench.data / "bccd", "--val-set", "none", "--batch-size", 4]
    for title, program, job, workers, limit in [
        ("DeepSpeech2", SPEECH, speech, 3, "600MiB"),
        ("YOLOv3", DETECT, detect, 4, "600MiB"),
    ]:
        job = [*job, "--steps", 3, "--devices", bench.devices(*(i % 2 for i in range(workers)))]
        for way in (["--shares", "even"], ["--memory-limit", limit]):
            (report,) = train(bench, program, [*job, *way])
            name = f"{title} on {workers} workers, {' '.join(way)}"
            print(f"{name}: {report['samples_per_second']:.2f} samples/s, {report['history'][-1]}")
            busy = [device for device in report["devices"] if device["samples"] > 0]
            if way[0] == "--shares":
                bench.at_least(f"{name}: workers that took its steps", len(busy), workers)
            else:
                largest = max(d["weight_bytes"] for d in busy) / sum(
                    d["weight_bytes"] for d in busy
                )
                bench.at_most(f"{name}: the largest part of the weights on one", largest, 0.7)


def rate(bench: Bench, program: Path, *jobs: Command) -> Result:
    return Result.of(train(bench, program, *jobs))


def scaling(bench: Bench, title: str, program: Path, job: Command, batch: int) -> None:
    apart = [[*job, "--batch-size", batch // 2, "--devices", bench.devices(i)] for i in (0, 1)]
    together = [*job, "--batch-size", batch, "--devices", bench.devices(0, 1)]
    entrants: dict[str, Callable[[], Result]] = {
        "two workers": partial(rate, bench, program, together),
        "two independent runs": partial(rate, bench, program, *apart),
    }
    ours, theirs = (r.samples_per_second for r in bench.medians(title, entrants).values())
    bench.race(f"{title}, loading its data", ours, theirs, "two independent runs", 0.92)


def against_ddp(
    bench: Bench, title: str, program: Path, job: Command, peer: tuple[str, int, int], target: float
) -> None:
    module, batch, steps = peer
    x, y = bench.scratch / "ready-x.npy", bench.scratch / "ready-y.npy"
    for file, array in zip((x, y), made_up(module, 4 * batch), strict=True):
        np.save(file, array)
    arguments = ["--module", module, "--x", x, "--y", y, "--batch-size", batch, "--steps", steps]
    name, theirs = best_peer(bench, arguments, tries_threads=False)
    job = [*job, "--cache", "--batch-size", batch, "--devices", bench.devices(0, 1)]
    results = bench.medians(title, {"Abreast": partial(rate, bench, program, job), name: theirs})
    ours, other = (result.samples_per_second for result in results.values())
    bench.race(f"{title}, on ready tensors", ours, other, name, target)


def equal_utterances(bench: Bench) -> Path:
    """Of 44 frames, as the spoken digits have on average, so that the peer needs no padding."""
    file = bench.scratch / "noise.wav"
    with wave.open(str(file), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(np.random.default_rng(0).bytes(2 * 3600))
    return write_manifest(bench.scratch / "equal.csv", [(file, "seven")] * 1024)


def speed(bench: Bench) -> None:
    speech = [*letters(bench), *SMALL]
    detect = [bench.data / "bccd", *TINY, "--val-set", "none"]
    scaling(
        bench,
        "Small DeepSpeech2",
        SPEECH,
        [spoken_digits(bench, is_test=False), *speech, "--steps", 160],
        32,
    )
    scaling(bench, "YOLOv3-tiny", DETECT, [*detect, "--steps", 26], 16)
    plain = [equal_utterances(bench), *speech, "--speed-change", 0, "--noise", 0, "--steps", 256]
    against_ddp(bench, "Small DeepSpeech2", SPEECH, plain, ("Speech", 32, 60), 1.4)
    against_ddp(
        bench, "YOLOv3-tiny", DETECT, [*detect, "--no-augment", "--steps", 26], ("YOLO", 16, 6), 1.1
    )
