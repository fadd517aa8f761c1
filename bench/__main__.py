"""Runs the benchmarks, and prints each figure beside its target."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from bench import cluster, doctor, modules, planning, reading, reliability, replicas, soak
from bench.runner import ROOT, Bench

SUITES = {
    "accuracy": replicas.accuracy,
    "rice": replicas.rice,
    "scaling": replicas.scaling,
    "modules": modules.modules,
    "mixed-speeds": planning.mixed_speeds,
    "pooled-memory": planning.pooled_memory,
    "pipeline": planning.pipeline,
    "never-slower": planning.never_slower,
    "planner": planning.planner,
    "faults": reliability.faults,
    "watching": reliability.watching,
    "overload": reliability.overload,
    "soak": soak.soak,
    "reading": reading.reading,
    "doctor": doctor.long_logs,
    "hosts": cluster.hosts,
    "full-size": cluster.full_size,
    "many-workers": cluster.many_workers,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of: {', '.join(SUITES)}")
    parser.add_argument("--runs", type=int, default=3, help="how many runs each median is over")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is absent; docs/performance.md says what it holds")
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        parser.error("the benchmarks need two cores")
    os.sched_setaffinity(0, cores)

    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(CUDA_VISIBLE_DEVICES="", XDG_STATE_HOME=scratch)
        bench = Bench(arguments.data.resolve(), Path(scratch), cores, arguments.runs)
        try:
            for name in arguments.suites or SUITES:
                SUITES[name](bench)
        finally:
            print(bench.table())
    return 0


if __name__ == "__main__":
    sys.exit(main())
