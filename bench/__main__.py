"""Runs the benchmarks, and prints each figure beside its target."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from bench import (
    checks,
    cluster,
    doctor,
    gpu,
    loops,
    modules,
    planning,
    reading,
    recipes,
    reliability,
    replicas,
    soak,
    speed,
    trainers,
    unsteady,
)
from bench.runner import ROOT, Bench

SPEED_TABLE = {
    "models": speed.models,
    "loop": loops.whole,
    "sharded-loop": loops.sharded,
    "operators": loops.operators,
    "pipeline": planning.pipeline,
    "all-reduce": speed.all_reduce,
    "start-up": speed.start_up,
}
ON_CPUS = SPEED_TABLE | {
    "recipe-accuracy": recipes.accuracy,
    "recipe-full-size": recipes.full_size,
    "recipe-speed": recipes.speed,
    "accuracy": replicas.accuracy,
    "rice": replicas.rice,
    "scaling": replicas.scaling,
    "unsteady": unsteady.unsteady,
    "fine-tuning": trainers.fine_tuning,
    "modules": modules.modules,
    "mixed-speeds": planning.mixed_speeds,
    "pooled-memory": planning.pooled_memory,
    "never-slower": planning.never_slower,
    "planner": planning.planner,
    "faults": reliability.faults,
    "watching": reliability.watching,
    "mirroring": reliability.mirroring,
    "take-up": reliability.take_up,
    "checks": checks.checks,
    "overload": reliability.overload,
    "soak": soak.soak,
    "reading": reading.reading,
    "doctor": doctor.long_logs,
    "hosts": cluster.hosts,
    "full-size": cluster.full_size,
    "many-workers": cluster.many_workers,
}
SUITES = [*ON_CPUS, "gpu"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"all, or some of: {', '.join(SUITES)}"
    )
    parser.add_argument("--runs", type=int, default=3, help="how many runs each median is over")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    parser.add_argument(
        "--work", choices=gpu.TITLES, metavar="TITLE", help="one row of the suite gpu"
    )
    parser.add_argument(
        "--shrink", type=int, default=1, metavar="N", help="divide that suite's work, to try it out"
    )
    arguments = parser.parse_args()
    names = list(ON_CPUS) if arguments.suites == ["all"] else arguments.suites or list(SPEED_TABLE)
    if unknown := set(names) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if "gpu" in names and len(names) > 1:
        parser.error("the suite gpu runs alone")
    if "gpu" not in names and (arguments.work or arguments.shrink != 1):
        parser.error("--work and --shrink are for the suite gpu")
    if "gpu" not in names and not arguments.data.is_dir():
        parser.error(f"{arguments.data} is absent; docs/performance.md says what it holds")
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        parser.error("the benchmarks need two cores")
    if "gpu" not in names:
        os.sched_setaffinity(0, cores)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    # Or each of the peers' processes would begin by compiling PyTorch.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = scratch
        bench = Bench(arguments.data.resolve(), Path(scratch), cores, arguments.runs)
        try:
            for name in names:
                if name == "gpu":
                    gpu.gpu(bench, arguments.work, arguments.shrink)
                else:
                    ON_CPUS[name](bench)
        finally:
            print(bench.table())
    return 0


if __name__ == "__main__":
    sys.exit(main())
