"""Cores whose speed changes faster than the shares can follow."""

import os
import random
import sys
import time
from contextlib import ExitStack
from functools import partial

from bench.processes import Job
from bench.replicas import rice_data, rice_job
from bench.runner import ROOT, Bench


def slow_down(seed: int) -> None:
    """For 0.2 to 0.8 s at a time, it takes about a third of the core, in slices of 0.12 ms."""
    phases = random.Random(seed)
    while True:
        phase_end = time.monotonic() + phases.uniform(0.2, 0.8)
        while (now := time.monotonic()) < phase_end:
            while time.monotonic() < now + 1.2e-4:
                pass
            time.sleep(2e-4)
        time.sleep(phases.uniform(0.2, 0.8))


def unsteady(bench: Bench) -> None:
    data = rice_data(bench)
    with ExitStack() as stack:
        for core in bench.cores[:2]:
            process = stack.enter_context(Job([sys.executable, "-m", __name__, core], cwd=ROOT))
            os.sched_setaffinity(process.pid, [core])
            try:
                os.sched_setscheduler(process.pid, os.SCHED_FIFO, os.sched_param(1))
            except PermissionError:
                bench.skip("Rice on unsteady cores", "slowing them needs a real-time priority")
                return
        job = rice_job(bench, data, 2048, 120, 0, 1)
        apart = [rice_job(bench, data, 1024, 120, core) for core in (0, 1)]
        entrants = {
            "Abreast": partial(bench.abreast, job),
            "even shares": partial(bench.abreast, [*job, "--shares", "even"]),
            "independent runs": partial(bench.abreast, *apart),
        }
        results = bench.medians("Rice on unsteady cores, batch 2,048", entrants)
    ours = results.pop("Abreast").samples_per_second
    for peer, result in results.items():
        bench.race("Rice on unsteady cores", ours, result.samples_per_second, peer)


if __name__ == "__main__":
    slow_down(int(sys.argv[1]))
