"""Data parallelism: accuracy on real data, and speed beside PyTorch and TensorFlow."""

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np

from bench.runner import MALLOC_SETTINGS, ROOT, Bench, Command, Result, fastest

TENSORFLOW_PYTHON = ROOT / "build" / "tensorflow" / "bin" / "python"


def accuracy(bench: Bench) -> None:
    crop = bench.data / "crop"
    job = [crop / "crop-gru.keras", "--x", crop / "train-x.npy", "--y", crop / "train-y.npy"]
    held_out = ["--val-x", crop / "val-x.npy", "--val-y", crop / "val-y.npy"]
    options = ["--epochs", 12, "--batch-size", 64, "--devices", bench.devices(0, 1)]
    scores = []
    for seed in range(bench.runs):
        (report,) = bench.train([*job, *held_out, *options, "--seed", seed])
        scores.append(report["history"][-1]["val_accuracy"])
    print("Crop, validation accuracy by seed:", ", ".join(f"{score:.3f}" for score in scores))
    bench.at_least("Crop: validation accuracy", statistics.median(scores), 0.63)


def rice_data(bench: Bench, samples: int = 100_000) -> Command:
    """The arguments that name made-up series; their values do not affect speed."""
    x = np.random.default_rng(0).standard_normal((samples, 14, 1), dtype="float32")
    np.save(bench.scratch / "rice-x.npy", x)
    np.save(bench.scratch / "rice-y.npy", (x.mean(axis=1) > 0).astype("float32"))
    return ["--x", bench.scratch / "rice-x.npy", "--y", bench.scratch / "rice-y.npy"]


def rice_job(bench: Bench, data: Command, batch: int, steps: int, *devices: int) -> Command:
    options = ["--batch-size", batch, "--steps", steps, "--devices", bench.devices(*devices)]
    return [bench.rice_model, *data, *options]


def rice_at(bench: Bench, data: Command, batch: int, steps: int, lead: float) -> None:
    # Abreast takes more steps, so that everyone is timed for about as long.
    together = rice_job(bench, data, batch, 4 * steps, 0, 1)
    entrants: dict[str, Callable[[], Result]] = {"Abreast": partial(bench.abreast, together)}
    options = [*data, "--batch-size", batch, "--steps", steps]
    for setting, environment in MALLOC_SETTINGS.items():
        for name, workers in [("PyTorch DDP", 2), ("PyTorch threads", 1)]:
            entrants[f"{name}, {setting}"] = partial(
                bench.peer, "module_torch", workers, options, environment
            )
        entrants[f"tf-keras, {setting}"] = partial(
            bench.peer, "rice_tensorflow", 2, options, environment, TENSORFLOW_PYTHON
        )
    title = f"Rice, batch {batch:,}"
    results = bench.medians(title, entrants)

    ours = results["Abreast"]
    for label, prefix, target in [
        ("the faster of DDP and threads", "PyTorch", lead),
        ("tf-keras on two workers", "tf-keras", 2.5),
    ]:
        ratio = ours.samples_per_second / fastest(results, prefix).samples_per_second
        bench.at_least(f"{title}: speed over {label}", ratio, target)
    if batch == 10_000:
        leanest = min(r.peak_resident_bytes for name, r in results.items() if "DDP" in name)
        ratio = ours.peak_resident_bytes / leanest
        bench.at_most(f"{title}: a worker's peak memory over DDP's least", ratio, 0.7)


def rice(bench: Bench) -> None:
    data = rice_data(bench)
    rice_at(bench, data, batch=10_000, steps=4, lead=1.5)
    rice_at(bench, data, batch=256, steps=150, lead=1.8)


def scaling(bench: Bench) -> None:
    data = rice_data(bench)
    for batch, steps in [(10_000, 16), (256, 600)]:
        apart = [rice_job(bench, data, batch // 2, steps, core) for core in (0, 1)]
        title = f"Rice, batch {batch:,}"
        entrants = {
            "two workers": partial(bench.abreast, rice_job(bench, data, batch, steps, 0, 1)),
            "two independent runs": partial(bench.abreast, *apart),
        }
        ours, theirs = (r.samples_per_second for r in bench.medians(title, entrants).values())
        bench.at_least(f"{title}: speed over two independent runs", ours / theirs, 0.92)
