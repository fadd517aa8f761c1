"""abreast.fit() beside DDP, on the same torch.nn.Module and the same optimizer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.planning import busy_process
from bench.runner import MALLOC_SETTINGS, Bench, Result, fastest


def made_up(name: str, samples: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    labels = random.integers(0, 10, samples)
    if name == "Transformer":
        return random.integers(0, 1000, (samples, 128)), labels
    shapes = {"MLP": (784,), "CNN": (3, 32, 32), "ResNet": (32, 32, 3), "Dense": (2048,)}
    shapes |= {"Speech": (44, 40, 1), "YOLO": (192, 256, 3), "ResNet18": (224, 224, 3)}
    x = random.standard_normal((samples, *shapes.get(name, (14, 1))), dtype="float32")
    if name.startswith("Rice"):
        return x, (x.mean(axis=1) > 0).astype("float32")
    if name == "Speech":
        return x, random.integers(0, 28, (samples, 5))
    return x, x if name == "Dense" else labels


def fit_module(name: str, x: Path, y: Path, **options: Any) -> Result:  # noqa: ANN401
    import abreast  # which loads PyTorch, as most suites do not need this process to
    from bench.peers.modules import MODULES, optimizer_for

    make, loss = MODULES[name]
    model = make()
    report = abreast.fit(model, x, y, loss=loss, optimizer=optimizer_for(model), **options)
    return Result.of([report or {}])


def compare(
    bench: Bench, name: str, batch: int, steps: int, target: float, is_disturbed: bool = False
) -> None:
    files = [bench.scratch / "module-x.npy", bench.scratch / "module-y.npy"]
    for file, array in zip(files, made_up(name, batch * min(steps, 40)), strict=True):
        np.save(file, array)

    ours = partial(
        fit_module, name, *files, batch_size=batch, steps=2 * steps, devices=bench.devices(0, 1)
    )
    arguments = [
        "--module",
        name,
        "--x",
        files[0],
        "--y",
        files[1],
        "--batch-size",
        batch,
        "--steps",
        steps,
    ]
    entrants: dict[str, Callable[[], Result]] = {"Abreast": ours}
    for setting, environment in MALLOC_SETTINGS.items():
        entrants[f"DDP, {setting}"] = partial(bench.peer, "module_torch", 2, arguments, environment)
    title = f"{name} as a module, batch {batch:,}" + (
        ", beside a busy process" if is_disturbed else ""
    )
    neighbour: AbstractContextManager[None] = (
        busy_process(bench.cores[0], 0) if is_disturbed else nullcontext()
    )
    with neighbour:
        results = bench.medians(title, entrants)
    ratio = results["Abreast"].samples_per_second / fastest(results, "DDP").samples_per_second
    bench.at_least(f"{title}: speed over DDP", ratio, target)


def modules(bench: Bench) -> None:
    compare(bench, "MLP", 256, 100, 1)
    compare(bench, "CNN", 128, 30, 1)
    compare(bench, "Rice", 10_000, 4, 1.6)
    compare(bench, "CNN", 128, 25, 1.2, is_disturbed=True)
