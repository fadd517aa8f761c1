"""How fast a table is read."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from bench import processes
from bench.runner import BUILD, Bench


def write_table(file: Path, rows: int) -> None:
    """As the Crop table has them: a class, and 46 short decimals."""
    rng = np.random.default_rng(0)
    block = np.column_stack([rng.integers(1, 25, 10_000), rng.random((10_000, 46))])
    np.savetxt(file, block, "%.5g", ",")
    file.write_bytes(file.read_bytes() * (rows // len(block)))


def in_abreast(bench: Bench, file: Path) -> None:
    """It reads the file, and is refused for another before any worker starts."""
    command = ["taskset", "-c", bench.cores[0], BUILD / "bin" / "abreast", "plan", bench.rice_model]
    command += ["--data", file, "--label", 1, "--val-data", bench.scratch / "absent.csv"]
    result = processes.run(command, text=True)
    if "absent.csv" not in result.stderr:
        raise RuntimeError(result.stderr)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def reading(bench: Bench) -> None:
    small, large = (bench.scratch / name for name in ("small.csv", "large.csv"))
    write_table(small, 50_000)
    write_table(large, 500_000)
    entrants: list[Callable[[], object]] = [
        partial(in_abreast, bench, small),
        partial(in_abreast, bench, large),
        partial(np.loadtxt, large, "float32", delimiter=","),
    ]
    rounds = [[seconds(work) for work in entrants] for _ in range(bench.runs)]
    tenth, whole, numpy = map(statistics.median, zip(*rounds, strict=True))
    bench.at_most("CSV: time for 10 times the rows", whole / tenth, 12)
    bench.at_least("CSV: MB a second on one core", large.stat().st_size / 1e6 / whole, 100)
    bench.at_least("CSV: speed over numpy.loadtxt", numpy / whole, 1)
