"""Two long runs, killed and frozen at random, must end as two undisturbed ones do."""

import json
import random
import signal
import time
from contextlib import closing
from pathlib import Path

from bench.background import Background, wait_for
from bench.replicas import rice_data
from bench.runner import Bench, run_together

FAULTS = 200
STEPS_AN_EPOCH = 64


def disturb(running: Background, rng: random.Random, start_seconds: float) -> int:
    """Returns the number of faults. Each comes at any time from a start to some steps after it."""

    def dawdle() -> None:
        time.sleep(rng.uniform(0.5 * rng.randrange(3), 1.4) * start_seconds)

    workers: list[int] = []

    def has_new_workers() -> bool:
        found = running.workers()
        return len(found) == 2 and not set(found) & set(workers)

    # At a third fault the device would be dropped, and the plan would no longer be the same.
    victims = rng.sample([0, 0, 1, 1], 4)
    for victim in victims:
        wait_for(has_new_workers, 60)
        workers = running.workers()
        dawdle()
        running.signal_worker(workers[victim], rng.choice([signal.SIGKILL, signal.SIGSTOP]))
    wait_for(has_new_workers, 60)
    dawdle()
    running.process.kill()
    running.finish(-signal.SIGKILL)
    return len(victims) + 1


def outcome(bench: Bench, job: list[object], out: Path) -> tuple[bytes, bytes]:
    run_together([bench.command(job, out)], {})
    state = max(out.glob("checkpoints/step-*")) / "state.safetensors"
    return state.read_bytes(), (out / "history.csv").read_bytes()


def soak_plan(bench: Bench, job: list[object], faults: int, rng: random.Random) -> bool:
    began = time.monotonic()
    bench.train([*job, "--steps", 1])
    start_seconds = time.monotonic() - began

    out = bench.new_folder()
    # Its supervisor may be killed in the link test, which would be held against the transport.
    options = ["--checkpoint-every", "3steps", "--timeout", 3, "--forget-links"]
    while faults > 0:
        with closing(
            Background(bench.command([*job, *options, "--epochs", 10**6], out))
        ) as running:
            faults -= disturb(running, rng, start_seconds)
    steps = json.loads((out / "report.json").read_text())["steps"]
    print(f"  {steps:,} steps were taken between the faults", flush=True)
    whole = [*job, "--epochs", steps // STEPS_AN_EPOCH + 1]
    return outcome(bench, whole, out) == outcome(bench, whole, bench.new_folder())


def soak(bench: Bench) -> None:
    """A hang, or a process that is left behind, raises an error."""
    first, second = bench.devices(0), bench.devices(1)
    data = rice_data(bench, samples=20 * STEPS_AN_EPOCH)
    job = [bench.rice_model, *data, "--validation-split", 0.2, "--batch-size", 16]
    job += ["--devices", bench.devices(0, 1)]
    stages = ["--place", f"*={second}", "--place", f"gru,gru_1={first}", "--micro-batches", 2]
    plans: list[list[object]] = [["--shares", "3,2"], stages]
    print("\nSoak")
    rng = random.Random(0)
    wrong = sum(not soak_plan(bench, job + plan, FAULTS // len(plans), rng) for plan in plans)
    bench.at_most(f"Soak of {FAULTS} kills and freezes: runs that differ in any bit", wrong, 0)
