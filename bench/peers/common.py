"""What every peer's script shares: its arguments, and how it is timed."""

import argparse
import json
import resource
import time
from collections.abc import Callable

WARM_UP_STEPS = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--module", default="Rice")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--x", required=True)
    parser.add_argument("--y", required=True)
    parser.add_argument("--batch-size", type=int, required=True, help="over all workers")
    parser.add_argument("--steps", type=int, required=True, help="timed, after the warm-up")
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--ports", type=lambda text: text.split(","), help="one for each worker")
    parser.add_argument("--interface", default="lo", help="that PyTorch's workers meet on")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of each worker")
    return parser.parse_args()


def measure(
    arguments: argparse.Namespace,
    take_step: Callable[[], object],
    finish: Callable[[], None] = lambda: None,
) -> None:
    for _ in range(WARM_UP_STEPS):
        take_step()
    finish()
    start = time.perf_counter()
    for _ in range(arguments.steps):
        take_step()
    finish()
    rate = arguments.steps * arguments.batch_size / (time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"samples_per_second": rate, "peak_resident_bytes": peak}), flush=True)
