"""The speed table: each kind of model beside PyTorch at its best, on two cores."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

from bench import processes, workloads
from bench.replicas import rice_data, rice_job
from bench.runner import (
    BUILD,
    MALLOC_SETTINGS,
    Bench,
    Command,
    Result,
    free_port,
    mkl_at_its_best,
    run_together,
)

TARGETS = {
    workloads.GRU_LARGE: 1.7,
    workloads.GRU_SMALL: 2.0,
    workloads.LSTM_LARGE: 1.3,
    workloads.LSTM_SMALL: 1.3,
    workloads.RESNET: 1.5,
    workloads.RESNET_18: 1.25,
    workloads.TRANSFORMER: 1.25,
    workloads.DENSE: 0.95,
}
OPERATIONS = 3e11  # in the timed steps of a peer


def best_peer(
    bench: Bench,
    arguments: Command,
    tries_threads: bool = True,
    tries_compiling: bool = False,
    script: str = "module_torch",
) -> tuple[str, Callable[[], Result]]:
    """By a run of each malloc under DDP, and then of the other choices with the best so far."""
    rates: dict[tuple[str, str, bool], float] = {}

    def run(way: str, malloc: str, compiles: bool) -> Result:
        words = [*arguments, *(["--compile"] if compiles else [])]
        return bench.peer(script, 2 if way == "DDP" else 1, words, MALLOC_SETTINGS[malloc])

    def enter(way: str, malloc: str, compiles: bool) -> tuple[str, str, bool]:
        rates[way, malloc, compiles] = run(way, malloc, compiles).samples_per_second
        return max(rates, key=rates.__getitem__)

    best = [enter("DDP", malloc, False) for malloc in MALLOC_SETTINGS][-1]
    if tries_threads:
        best = enter("threads", best[1], False)
    if tries_compiling:
        best = enter(best[0], best[1], True)
    return f"PyTorch {best[0]}, {best[1]}" + ", compiled" * best[2], partial(run, *best)


def product_rate(bench: Bench, work: workloads.Workload) -> Result:
    """The work's rate if it were nothing but large matrix products."""
    commands = [
        ["taskset", "-c", core, sys.executable, "-m", "bench.peers.products"]
        for core in bench.cores
    ]
    return Result(
        sum(map(float, run_together(commands, mkl_at_its_best(bench.scratch)))) / work.operations, 0
    )


def models(bench: Bench, *chosen: workloads.Workload) -> None:
    for work in chosen or TARGETS:
        ours, arguments = workloads.prepare(bench, work, work.steps_for(OPERATIONS))
        # torch.compile leaves recurrent layers to the same kernels.
        name, peer = best_peer(bench, arguments, tries_compiling="Rice" not in work.name)
        on_both = partial(ours, devices=bench.devices(0, 1))
        entrants: dict[str, Callable[[], Result]] = {"Abreast": on_both, name: peer}
        if work.has_batch_norm:
            entrants["--batch-norm local"] = partial(on_both, batch_norm="local")
        entrants["products alone"] = partial(product_rate, bench, work)
        results = bench.medians(work.title, entrants)
        peak = results.pop("products alone").samples_per_second
        print(f"  That is {peak * work.operations / 1e9:.0f} GFLOP/s.")
        theirs = results.pop(name).samples_per_second
        for way, result in results.items():
            rate = result.samples_per_second
            title = work.title if way == "Abreast" else f"{work.title}, {way}"
            bench.race(title, rate, theirs, name, TARGETS[work], rate / peak)


def all_reduce(bench: Bench) -> None:
    program = [BUILD / "tests" / "time-all-reduce", *bench.cores]
    rounds = [json.loads(run_together([program], {})[0]) for _ in range(bench.runs)]
    for size in rounds[0]:
        ours, theirs = (statistics.median(1 / one[size][i] for one in rounds) for i in (0, 1))
        target = {"1 KiB": 10, "64 MiB": 2}.get(size)
        bench.race(f"All-reduce of {size}, calls a second", ours, theirs, "Gloo", target)


def start_up(bench: Bench) -> None:
    data = rice_data(bench, 1000)

    def ours() -> float:
        """To the end of the command, which has also saved the model by then."""
        start = time.time()
        bench.train(rice_job(bench, data, 256, 1, 0, 1))
        return time.time() - start

    def theirs() -> float:
        start = time.time()
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        script = ["-m", "bench.peers.first_step"]
        printed = processes.run([*launcher, *place, *script], check=True).stdout
        return float(printed) - start

    rounds = [(60 / ours(), 60 / theirs()) for _ in range(bench.runs)]
    first, second = map(statistics.median, zip(*rounds, strict=True))
    bench.race(
        "From the command to the end of step 1, starts a minute", first, second, "torchrun", 1
    )
