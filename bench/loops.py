"""A script's own loop beside the same loop under DDP, and what its sharded tensors cost."""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial

from bench.runner import BUILD, MALLOC_SETTINGS, Bench, Command, Result, fastest, run_together

BATCH_SIZE, LENGTH, STEPS = 16, 128, 20


def run_script(bench: Bench, script: str, arguments: Command, *options: str) -> str:
    """Returns the first line that it printed."""
    launcher = [BUILD / "bin" / "abreast", "run", "--devices", bench.devices(0, 1), *options, "--"]
    command = [*launcher, sys.executable, "-m", f"bench.peers.{script}", *arguments]
    return run_together([command], {})[0].partition("\n")[0]


def llama(bench: Bench) -> None:
    import torch  # which most suites do not need this process to load

    file = bench.scratch / "tokens.pt"
    torch.save(torch.randint(4000, (BATCH_SIZE * 2 * STEPS, LENGTH)), file)
    arguments = ["--x", file, "--y", file, "--batch-size", BATCH_SIZE, "--steps", STEPS]
    ours = [*arguments, "--module", "Abreast", "--rank", 0]
    entrants: dict[str, Callable[[], Result]] = {
        "Abreast": lambda: Result.parse(run_script(bench, "llama_loop", ours))
    }
    for setting, environment in MALLOC_SETTINGS.items():
        entrants[f"DDP, {setting}"] = partial(bench.peer, "llama_loop", 2, arguments, environment)
    title = f"A Llama loop, batch {BATCH_SIZE} of {LENGTH} tokens"
    results = bench.medians(title, entrants)
    rates = results["Abreast"].samples_per_second, fastest(results, "DDP").samples_per_second
    bench.race(title, *rates, "PyTorch DDP, the best malloc", 1.1)


def loops(bench: Bench) -> None:
    llama(bench)
    costs: dict[str, float] = json.loads(run_script(bench, "operator_cost", [], "--shares", "even"))
    print("\nMicroseconds added to an operator:", *(f"{x} {cost:.2f}" for x, cost in costs.items()))
    bench.at_most(
        "Microseconds that sharding adds to an operator, mean", statistics.mean(costs.values()), 1.5
    )
    bench.at_most("Microseconds that sharding adds to an operator, most", max(costs.values()), 1.5)
