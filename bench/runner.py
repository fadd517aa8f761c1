"""Starts Abreast and its peers, and keeps the figures."""

import itertools
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from bench.processes import Job

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("ABREAST_BUILD", ROOT / "build"))
MIB = 2**20

# glibc then keeps what a step frees, instead of handing it back and faulting it in again.
KEEP_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_TOP_PAD_": str(2**28),
}
MALLOC_SETTINGS = {
    "default malloc": {},
    "tuned malloc": KEEP_MEMORY,
    "tuned malloc, huge pages": KEEP_MEMORY | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
}

Command = Sequence[object]
Report = dict[str, Any]


@dataclass(frozen=True)
class Result:
    samples_per_second: float
    peak_resident_bytes: float  # of the largest process

    @staticmethod
    def of(reports: list[Report]) -> "Result":
        return Result(
            sum(report["samples_per_second"] for report in reports),
            max(d["peak_resident_bytes"] for report in reports for d in report["devices"]),
        )

    @staticmethod
    def parse(printed: str) -> "Result":
        return Result(**json.loads(printed))

    def __str__(self) -> str:
        return f"{self.samples_per_second:,.0f} samples/s, {self.peak_resident_bytes / MIB:.0f} MiB"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@cache
def mkl_at_its_best(folder: Path) -> dict[str, str]:
    """MKL keeps AVX-512 for Intel's processors. This environment tells it that any is one."""
    library = folder / "any-processor.so"
    source = "int mkl_serv_intel_cpu_true(void) { return 1; }"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", str(library)]
    subprocess.run(command, input=source, text=True, check=True)
    return {"LD_PRELOAD": str(library)}


def run_together(
    commands: Sequence[Command], environment: Mapping[str, str], timeout: float = 900
) -> list[str]:
    """Returns what each printed."""
    with ExitStack() as stack:
        processes = []
        for command in commands:
            process = Job(
                command,
                timeout * len(commands),
                env={**os.environ, **environment},
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            processes.append(process)
        outputs = [process.communicate(timeout=timeout) for process in processes]
    for process, (_, errors) in zip(processes, outputs, strict=True):
        if process.returncode != 0:
            raise RuntimeError(f"{process.args!r} failed:\n{errors}")
    return [output for output, _ in outputs]


class Bench:
    def __init__(self, data: Path, scratch: Path, cores: list[int], runs: int) -> None:
        self.data = data
        self.rice_model = data / "keras" / "rice-gru.keras"
        self.scratch = scratch
        self.cores = cores
        self.runs = runs
        self.rows: list[tuple[str, str, str, str]] = []
        self.races: list[tuple[str, ...]] = []
        self.numbers = itertools.count()

    def devices(self, *indices: int) -> str:
        return ",".join(f"cpu:{self.cores[index]}" for index in indices)

    def new_folder(self) -> Path:
        return self.scratch / f"run-{next(self.numbers)}"

    @staticmethod
    def command(job: Command, out: Path, program: Path = BUILD / "bin" / "abreast") -> Command:
        return [program, "train", *job, "--out", out]

    def train(self, *jobs: Command) -> list[Report]:
        """Runs `abreast train` with each list of arguments, all at once."""
        folders = [self.new_folder() for _ in jobs]
        run_together(list(map(self.command, jobs, folders)), {})
        for folder in folders:
            (folder / "model.keras").unlink()
            shutil.rmtree(folder / "checkpoints")
        return [json.loads((folder / "report.json").read_text()) for folder in folders]

    def abreast(self, *jobs: Command) -> Result:
        return Result.of(self.train(*jobs))

    def peer(
        self,
        script: str,
        workers: int,
        arguments: Command,
        environment: Mapping[str, str],
        python: Path = Path(sys.executable),
        prefixes: Sequence[Command] = ((), ()),
    ) -> Result:
        """One process on both cores, or one on each."""
        ports = ",".join(str(free_port()) for _ in range(workers))
        cores = [",".join(map(str, self.cores))] if workers == 1 else self.cores
        common = [python, "-m", f"bench.peers.{script}", *arguments, "--ports", ports]
        commands = [
            [*prefixes[rank], "taskset", "-c", own, *common, "--rank", rank]
            for rank, own in enumerate(cores)
        ]
        environment = {**environment, **mkl_at_its_best(self.scratch)}
        results = [Result.parse(output) for output in run_together(commands, environment)]
        return Result(
            min(result.samples_per_second for result in results),
            max(result.peak_resident_bytes for result in results),
        )

    def medians(
        self, title: str, entrants: Mapping[str, Callable[[], Result]]
    ) -> dict[str, Result]:
        """Runs the entrants in turn, round after round, so that drift falls on all alike."""
        rounds = [{name: run() for name, run in entrants.items()} for _ in range(self.runs)]
        print(f"\n{title}")
        medians = {}
        for name in entrants:
            rates = [results[name].samples_per_second for results in rounds]
            memory = [results[name].peak_resident_bytes for results in rounds]
            medians[name] = Result(statistics.median(rates), statistics.median(memory))
            print(f"  {name}: {medians[name]} (from {min(rates):,.0f} to {max(rates):,.0f})")
        sys.stdout.flush()
        return medians

    def at_least(self, work: str, figure: float, target: float) -> None:
        self.rows.append((work, f"{figure:.3f}", f"{target} or more", verdict(figure >= target)))

    def at_most(self, work: str, figure: float, target: float) -> None:
        self.rows.append((work, f"{figure:.3f}", f"{target} or less", verdict(figure <= target)))

    def race(
        self,
        work: str,
        ours: float,
        theirs: float,
        peer: str,
        target: float | None = None,
        share: float | None = None,
    ) -> None:
        """Two rates, and perhaps our share of the machine's rate of matrix products."""
        rates = [f"{rate:,.{0 if rate >= 100 else 1}f}" for rate in (ours, theirs)]
        aim = "" if target is None else f"{target}, {verdict(ours / theirs >= target)}"
        part = "" if share is None else f"{share:.0%}"
        self.races.append((work, *rates, peer, f"{ours / theirs:.2f}", aim, part))

    def skip(self, work: str, reason: str) -> None:
        self.rows.append((work, "", "", f"NOT RUN: {reason}"))

    def table(self) -> str:
        races = ("Work", "Abreast", "Peer", "Which", "Ratio", "Target", "Of the product rate")
        others = ("Work", "Measured", "Target", "")
        return markdown(races, self.races) + markdown(others, self.rows)


def markdown(heading: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    lines = [heading, ("---",) * len(heading), *rows]
    return "\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def fastest(results: Mapping[str, Result], prefix: str) -> Result:
    named = [result for name, result in results.items() if name.startswith(prefix)]
    return max(named, key=lambda result: result.samples_per_second)
