"""abreast.fit() beside DDP, on the same torch.nn.Module and the same optimizer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from bench.planning import busy_process
from bench.runner import MALLOC_SETTINGS, Bench, Result, fastest


def made_up(name: str, samples: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    labels = random.integers(0, 10, samples)
    if name == "Transformer":
        return random.integers(0, 1000, (samples, 128)), labels
    shape = {"MLP": (784,), "CNN": (3, 32, 32), "Rice": (14, 1)}[name]
    x = random.standard_normal((samples, *shape), dtype="float32")
    return x, (x.mean(axis=1) > 0).astype("float32") if name == "Rice" else labels


def compare(
    bench: Bench, name: str, batch: int, steps: int, target: float, is_disturbed: bool = False
) -> None:
    import abreast  # which loads PyTorch, as no other suite needs this process to
    from bench.peers.modules import MODULES, optimizer_for

    files = [bench.scratch / "module-x.npy", bench.scratch / "module-y.npy"]
    for file, array in zip(files, made_up(name, batch * min(steps, 40)), strict=True):
        np.save(file, array)

    def ours() -> Result:
        make, loss = MODULES[name]
        model = make()
        options = {"batch_size": batch, "steps": 2 * steps, "devices": bench.devices(0, 1)}
        report = abreast.fit(model, *files, loss=loss, optimizer=optimizer_for(model), **options)  # type: ignore[arg-type]
        return Result.of([report or {}])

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
    compare(bench, "Transformer", 32, 6, 1)
    compare(bench, "Rice", 10_000, 4, 1.6)
    compare(bench, "CNN", 128, 25, 1.2, is_disturbed=True)
