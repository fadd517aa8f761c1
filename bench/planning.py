"""Planning: devices of mixed speed, pooled memory, pipelines, and how well all that is foreseen."""

import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from bench import processes
from bench.processes import Job
from bench.replicas import rice_data, rice_job
from bench.runner import BUILD, KEEP_MEMORY, MIB, Bench, Command, Report, Result, fastest

TWO_STAGES = "Eight Dense 2048 in two stages"


def dense_job(bench: Bench, widths: list[int], batch: int, steps: int) -> list[object]:
    """Dense layers from each width to the next, with ReLU between them, under Adam."""
    layers = [
        {"class_name": "InputLayer", "config": {"name": "x", "batch_shape": [None, widths[0]]}}
    ]
    for index, units in enumerate(widths[1:]):
        activation = "linear" if index == len(widths) - 2 else "relu"
        options = {"name": f"d{index}", "units": units, "activation": activation}
        layers.append({"class_name": "Dense", "config": options})
    model = bench.scratch / f"dense-{'-'.join(map(str, widths))}.json"
    model.write_text(json.dumps({"class_name": "Sequential", "config": {"layers": layers}}))
    x, y = (bench.scratch / f"noise-{width}.npy" for width in (widths[0], widths[-1]))
    for file, width in [(x, widths[0]), (y, widths[-1])]:
        np.save(file, np.random.default_rng(0).standard_normal((1024, width), dtype="float32"))
    options_given = [
        "--loss",
        "mse",
        "--optimizer",
        "adam",
        "--batch-size",
        batch,
        "--steps",
        steps,
    ]
    return [model, "--x", x, "--y", y, *options_given]


class Foresight:
    """Runs jobs, and compares what their plans predicted with what happened."""

    def __init__(self, bench: Bench, title: str) -> None:
        self.bench = bench
        self.title = title
        self.reports: list[Report] = []

    def run(self, job: Command) -> Result:
        (report,) = self.bench.train(job)
        self.reports.append(report)
        return Result.of([report])

    def judge(self) -> None:
        times = [r["samples_per_second"] / r["predicted_samples_per_second"] for r in self.reports]
        memory = []
        for report in self.reports:
            used = [device for device in report["devices"] if device["samples"] > 0]
            ratios = [d["predicted_memory_bytes"] / d["peak_memory_bytes"] for d in used]
            memory.append(max(ratios, key=lambda ratio: abs(ratio - 1)))
        for what, ratios in [("step time", times), ("peak memory", memory)]:
            error = abs(statistics.median(ratios) - 1)
            self.bench.at_most(f"{self.title}: error of the predicted {what}", error, 0.15)


@contextmanager
def busy_process(core: int, after_seconds: float) -> Iterator[None]:
    program = f"import time\ntime.sleep({after_seconds})\nwhile time.process_time() < 600: pass"
    with Job([sys.executable, "-c", program]) as process:
        os.sched_setaffinity(process.pid, [core])
        yield


def mixed_speeds(bench: Bench) -> None:
    data = rice_data(bench)

    def compare(title: str, devices: list[int], delay: float | None, steps: int) -> None:
        def disturbed(run: Callable[[], Result], after_seconds: float | None) -> Result:
            if after_seconds is None:
                return run()
            with busy_process(bench.cores[0], after_seconds):
                return run()

        job = rice_job(bench, data, 10_000, steps, *devices)
        # Each has about the share that its speed deserves, so that they all end together.
        sizes = [2500, 2500, 5000] if len(devices) == 3 else [3333, 6667]
        apart = [rice_job(bench, data, n, 12, d) for n, d in zip(sizes, devices, strict=True)]
        even = [*rice_job(bench, data, 10_000, 10, *devices), "--shares", "even"]
        foresight = Foresight(bench, title)
        always = None if delay is None else 0
        results = bench.medians(
            title,
            {
                "Abreast": partial(disturbed, partial(foresight.run, job), delay),
                "independent runs": partial(disturbed, partial(bench.abreast, *apart), always),
                "even shares": partial(disturbed, partial(bench.abreast, even), always),
            },
        )
        ours = results["Abreast"].samples_per_second
        if delay:  # its first steps were undisturbed, so take its last epoch of ten steps
            ours = statistics.median(100_000 / r["epoch_seconds"][-1] for r in foresight.reports)
        for name, target in [("independent runs", 0.9), ("even shares", 1.2)]:
            ratio = ours / results[name].samples_per_second
            bench.at_least(f"{title}: speed over {name}", ratio, target)
        if not delay:
            foresight.judge()
        if delay is None:
            seconds = statistics.median(report["profile_seconds"] for report in foresight.reports)
            bench.at_most(f"{title}: seconds of profiling", seconds, 5)

    compare("Rice on cpu:0,cpu:0,cpu:1", [0, 0, 1], None, 20)
    compare("Rice beside a busy process", [0, 1], 0, 16)
    compare("Rice beside a busy process from mid-run", [0, 1], 4, 30)


def pooled_memory(bench: Bench) -> None:
    devices = ["--devices", bench.devices(0, 1)]
    idle = bench.abreast([*dense_job(bench, [16, 16], 256, 2), *devices, "--shares", "even"])
    for title, widths, limit in [
        ("Eight Dense 2048", [2048] * 9, 340),
        ("One Dense 4096 to 8192", [4096, 8192], 400),
    ]:
        job = [*dense_job(bench, widths, 256, 8), *devices, "--memory-limit", f"{limit}MiB"]
        foresight = Foresight(bench, f"{title} in {limit} MiB")
        ours = bench.medians(foresight.title, {"Abreast": partial(foresight.run, job)})["Abreast"]
        above = (ours.peak_resident_bytes - idle.peak_resident_bytes) / MIB
        bench.at_most(f"{foresight.title}: MiB resident above an idle worker", above, limit)
        foresight.judge()


def two_stages(
    bench: Bench, devices: str, batch: int, steps: int
) -> tuple[list[object], list[object]]:
    """Abreast's job, and the peer's arguments but for its steps."""
    job = dense_job(bench, [2048] * 9, batch, steps)
    first, second = devices.split(",")
    stages = ["--place", f"d0..d3={first}", "--place", f"d4..d7={second}", "--micro-batches", 8]
    return [*job, "--devices", devices, *stages], [*job[1:5], "--batch-size", batch]


def pipeline(bench: Bench) -> None:
    title = TWO_STAGES
    ours_given, theirs = two_stages(bench, bench.devices(0, 1), 1024, 5)
    foresight = Foresight(bench, title)
    # The limit is far off. It is there so that the plan is measured, and has a prediction.
    entrants: dict[str, Callable[[], Result]] = {
        "Abreast": partial(foresight.run, [*ours_given, "--memory-limit", "4GiB"])
    }
    theirs += ["--steps", 2]
    for setting, environment in [("default malloc", {}), ("tuned malloc", KEEP_MEMORY)]:
        entrants[f"PyTorch, {setting}"] = partial(
            bench.peer, "dense_pipeline", 2, theirs, environment
        )
    results = bench.medians(title, entrants)
    ours, peer = (fastest(results, name).samples_per_second for name in ("Abreast", "PyTorch"))
    bench.race(title, ours, peer, "torch.distributed.pipelining", 1.25)
    foresight.judge()


def never_slower(bench: Bench) -> None:
    for title, job in [
        ("A wide model at batch 2", dense_job(bench, [2048] * 4, 2, 60)),
        ("A tiny model at batch 8", dense_job(bench, [16] * 3, 8, 10_000)),
    ]:
        foresight = Foresight(bench, title)
        entrants: dict[str, Callable[[], Result]] = {"Abreast": partial(foresight.run, job)}
        for device in [bench.devices(0), "cpu:{}-{}".format(*bench.cores)]:
            entrants[f"only {device}"] = partial(bench.abreast, [*job, "--devices", device])
        results = bench.medians(title, entrants)
        ratio = results["Abreast"].samples_per_second / fastest(results, "only").samples_per_second
        bench.at_least(f"{title}: speed over the best single device", ratio, 0.95)
        foresight.judge()


def planner(bench: Bench) -> None:
    printed = processes.run([BUILD / "tests" / "time-planner"], text=True, check=True).stdout
    slowest = max(map(float, printed.split()))
    bench.at_most("Seconds to plan 1,000 nodes on 1,024 devices", slowest, 2)
