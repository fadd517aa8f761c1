"""A script's own loop beside the same under DDP and FSDP2, and what its sharded tensors cost."""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import product

from bench.runner import BUILD, MALLOC_SETTINGS, Bench, Command, Result, fastest, run_together

LENGTH = 128
# The large Llama's weights, gradients and optimizer state take 651 MiB.
LIMIT = "600MiB"
# The small one's take 80 MiB.
SMALL_LIMIT = "160MiB"


def run_script(bench: Bench, script: str, arguments: Command, *options: str) -> str:
    """Returns the first line that it printed."""
    launcher = [BUILD / "bin" / "abreast", "run", "--devices", bench.devices(0, 1), *options, "--"]
    command = [*launcher, sys.executable, "-m", f"bench.peers.{script}", *arguments]
    return run_together([command], {})[0].partition("\n")[0]


def llama(
    bench: Bench, size: str, batch_size: int, steps: int, peers: list[str], *options: str
) -> dict[str, Result]:
    import torch  # which most suites do not need this process to load

    file = bench.scratch / "tokens.pt"
    torch.save(torch.randint(4000, (batch_size * 2 * steps, LENGTH)), file)
    common = ["--x", file, "--y", file, "--batch-size", batch_size, "--steps", steps, "--module"]
    ours = [*common, f"{size}:Abreast", "--rank", 0]
    entrants: dict[str, Callable[[], Result]] = {
        "Abreast": lambda: Result.parse(run_script(bench, "llama_loop", ours, *options))
    }
    for peer, (setting, environment) in product(peers, MALLOC_SETTINGS.items()):
        theirs = [*common, f"{size}:{peer}"]
        entrants[f"{peer}, {setting}"] = partial(bench.peer, "llama_loop", 2, theirs, environment)
    return bench.medians(f"A {size} Llama, batch {batch_size} of {LENGTH} tokens", entrants)


def race(bench: Bench, work: str, results: dict[str, Result], peer: str, target: float) -> None:
    ours, theirs = results["Abreast"], fastest(results, peer)
    rates = ours.samples_per_second, theirs.samples_per_second
    bench.race(work, *rates, f"PyTorch {peer}, at its best", target)


def loops(bench: Bench) -> None:
    race(bench, "A Llama loop", llama(bench, "small", 16, 20, ["DDP"]), "DDP", 1.25)
    results = llama(
        bench, "large", 4, 8, ["FSDP2", "FSDP2 without resharding"], "--memory-limit", LIMIT
    )
    race(bench, "A Llama loop whose state does not fit one device", results, "FSDP2", 1.2)
    costs: dict[str, float] = json.loads(run_script(bench, "operator_cost", [], "--shares", "even"))
    print("\nMicroseconds added to an operator:", *(f"{x} {cost:.2f}" for x, cost in costs.items()))
    bench.at_most(
        "Microseconds that sharding adds to an operator, mean", statistics.mean(costs.values()), 1.5
    )
    bench.at_most("Microseconds that sharding adds to an operator, most", max(costs.values()), 1.5)
