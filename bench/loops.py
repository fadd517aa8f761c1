"""A script's own loop beside the same under DDP and FSDP2, and what its sharded tensors cost."""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import product

from bench.runner import BUILD, MALLOC_SETTINGS, Bench, Command, Result, fastest, run_together
from bench.speed import best_peer

LLAMA = "A Llama loop"
LENGTH = 128
# The large Llama's weights, gradients and optimizer state take 651 MiB.
LIMIT = "600MiB"
# The small one's take 80 MiB.
SMALL_LIMIT = "160MiB"


def run_script(devices: str, script: str, arguments: Command, *options: str) -> str:
    """Returns the first line that it printed."""
    launcher = [BUILD / "bin" / "abreast", "run", "--devices", devices, *options, "--"]
    command = [*launcher, sys.executable, "-m", f"bench.peers.{script}", *arguments]
    return run_together([command], {})[0].partition("\n")[0]


def llama(
    bench: Bench, devices: str, size: str, batch_size: int, steps: int, *options: str
) -> tuple[Callable[[], Result], Command]:
    """Abreast's run, and the peer's arguments up to its `--module`."""
    import torch  # which most suites do not need this process to load

    file = bench.scratch / "tokens.pt"
    torch.save(torch.randint(4000, (batch_size * 2 * steps, LENGTH)), file)
    common = ["--x", file, "--y", file, "--batch-size", batch_size, "--steps", steps, "--module"]
    ours = [*common, f"{size}:Abreast", "--rank", 0]
    return lambda: Result.parse(run_script(devices, "llama_loop", ours, *options)), common


def whole(bench: Bench) -> None:
    ours, common = llama(bench, bench.devices(0, 1), "small", 16, 20)
    name, peer = best_peer(bench, [*common, "small:DDP"], tries_compiling=True, script="llama_loop")
    results = bench.medians("A small Llama, batch 16", {"Abreast": ours, name: peer})
    rates = results["Abreast"].samples_per_second, results[name].samples_per_second
    bench.race(LLAMA, *rates, name, 1.25)


def sharded(bench: Bench) -> None:
    ours, common = llama(bench, bench.devices(0, 1), "large", 4, 8, "--memory-limit", LIMIT)
    entrants = {"Abreast": ours}
    ways = ["FSDP2", "FSDP2 without resharding"]
    for way, (setting, environment) in product(ways, MALLOC_SETTINGS.items()):
        theirs = [*common, f"large:{way}"]
        entrants[f"{way}, {setting}"] = partial(bench.peer, "llama_loop", 2, theirs, environment)
    results = bench.medians("A large Llama, batch 4", entrants)
    rates = results["Abreast"].samples_per_second, fastest(results, "FSDP2").samples_per_second
    work = "A Llama loop whose state does not fit one device"
    bench.race(work, *rates, "PyTorch FSDP2, at its best", 1.2)


def operators(bench: Bench) -> None:
    costs: dict[str, float] = json.loads(
        run_script(bench.devices(0, 1), "operator_cost", [], "--shares", "even")
    )
    print("\nMicroseconds added to an operator:", *(f"{x} {cost:.2f}" for x, cost in costs.items()))
    bench.at_most(
        "Microseconds that sharding adds to an operator, mean", statistics.mean(costs.values()), 1.5
    )
    bench.at_most("Microseconds that sharding adds to an operator, most", max(costs.values()), 1.5)
