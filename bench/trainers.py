"""A pretrained model under Abreast's Trainer, beside the plain one, alone and under torchrun."""

import json
import sys
from collections.abc import Mapping
from functools import partial

from bench.runner import (
    BUILD,
    KEEP_MEMORY,
    Bench,
    Command,
    Result,
    mkl_at_its_best,
    run_together,
)


def fine_tuning(bench: Bench) -> None:
    scores: dict[str, tuple[float, float]] = {}

    def run(name: str, launcher: Command, library: str, variables: Mapping[str, str]) -> Result:
        command = [*launcher, "-m", "bench.peers.fine_tune", library, bench.new_folder()]
        (printed,) = run_together([command], variables)
        measured, accuracy, loss = json.loads(printed.rpartition("result")[2].splitlines()[0])
        scores[name] = accuracy, loss
        return Result(**measured)

    tuned = KEEP_MEMORY | mkl_at_its_best(bench.scratch)
    ours = [BUILD / "bin" / "abreast", "run", "--devices", bench.devices(0, 1), "--"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    ways: dict[str, tuple[Command, str, Mapping[str, str]]] = {
        "Abreast": ([*ours, sys.executable], "abreast", {}),
        "torchrun": (torchrun, "transformers", tuned),
        "alone": ([sys.executable], "transformers", tuned),
    }
    entrants = {name: partial(run, name, *way) for name, way in ways.items()}
    results = bench.medians("MiniLM, batch 32", entrants)
    for name, (accuracy, loss) in scores.items():
        print(f"  {name}: accuracy {accuracy:.4f}, loss {loss:.4f}")
    rates = results["Abreast"].samples_per_second, results["torchrun"].samples_per_second
    bench.race("MiniLM through the Trainer", *rates, "torchrun", 1)
    gap = abs(scores["Abreast"][0] - scores["alone"][0])
    bench.at_most("Its accuracy, from that of the Trainer alone", gap, 0.01)
