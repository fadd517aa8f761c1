"""Does seeded harm to a running job, and waits after each fault until the job trains again."""

import random
import re
import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

from bench.background import Background, is_alive, wait_for
from bench.network import Network

HANG_SECONDS = 90


@dataclass
class Tally:
    faults: Counter[str] = field(default_factory=Counter)
    # For each fault of one worker, how many finished steps had to be done again.
    repeated_steps: list[int] = field(default_factory=list)


def await_that(jobs: Sequence[Background], what: str, is_so: Callable[[], bool]) -> None:
    def has_come() -> bool:
        if any(job.process.poll() is not None for job in jobs):
            raise TimeoutError
        return is_so()

    try:
        wait_for(has_come, HANG_SECONDS, pause=0.02)
    except TimeoutError:
        said = "\n".join(re.sub("^epoch.*\n", "", job.stderr, flags=re.M)[-3000:] for job in jobs)
        raise RuntimeError(f"waited in vain for {what}:\n{said}") from None


def await_line(jobs: Sequence[Background], pattern: str, since: float) -> None:
    def is_said() -> bool:
        return any(re.search(pattern, job.said_since(since), re.M) for job in jobs)

    await_that(jobs, f"a line with {pattern!r}", is_said)


def dawdle(rng: random.Random) -> None:
    """Sometimes it is long enough for a mirror to be made."""
    time.sleep(rng.uniform(0.9, 1.3) if rng.random() < 0.25 else rng.uniform(0, 0.3))


class WorkerFaults:
    """Kills and freezes the two workers of a job on one host, and at last its supervisor."""

    def __init__(self, job: Background, rng: random.Random, tally: Tally) -> None:
        self.job, self.rng, self.tally = job, rng, tally
        await_line([job], "^epoch", 0)
        self.workers = job.workers()

    def strike(self, worker: int) -> int:
        kind, number = ("freeze", signal.SIGSTOP) if self.rng.random() < 0.3 else ("kill", 9)
        with suppress(ProcessLookupError):  # A script's workers all end after the first fault.
            self.job.signal_worker(self.workers[worker], number)
            self.tally.faults[kind] += 1
        return self.workers[worker]

    def await_recovery(self, victims: list[int]) -> None:
        await_that([self.job], "the victims to end", lambda: not any(map(is_alive, victims)))
        await_that([self.job], "two workers", lambda: len(self.job.workers()) == 2)
        await_line([self.job], "^epoch", time.monotonic())
        new = iter(pid for pid in self.job.workers() if pid not in self.workers)
        self.workers = [pid if is_alive(pid) else next(new) for pid in self.workers]

    def run(self, most: int) -> None:
        # At a third fault the device would be dropped, and the plan would no longer be the same.
        turns = self.rng.sample([0, 0, 1, 1], min(4, most))
        while turns:
            dawdle(self.rng)
            began, worker = time.monotonic(), turns.pop()
            victims = [self.strike(worker)]
            if turns and turns[-1] != worker and self.rng.random() < 0.3:
                await_line([self.job], "^warning", began)
                time.sleep(self.rng.uniform(0, 0.1) ** 2 * 10)
                victims.append(self.strike(turns.pop()))
                self.tally.faults["of those, in a recovery"] += 1
                if len(turns) == 1:
                    turns.clear()  # Which of the two new processes has that device is not known.
            self.await_recovery(victims)
            steps = re.search(
                r"in step (\d+).*again from the (?:start|\w+ of step (\d+))",
                self.job.said_since(began),
                re.DOTALL,
            )
            if steps and len(victims) == 1:
                self.tally.repeated_steps.append(max(0, int(steps[1]) - 1 - int(steps[2] or 0)))
        self.job.process.kill()
        self.job.finish(-signal.SIGKILL)
        self.tally.faults["lost supervisor"] += 1


class HostFaults:
    """Kills, pre-empts and cuts off the hosts of a job. Each comes back, some with no files."""

    def __init__(
        self,
        network: Network,
        start: Callable[[int, bool], Background],
        rng: random.Random,
        tally: Tally,
    ) -> None:
        """`start` takes a host's rank, and whether to give it a new --out."""
        self.network, self.start, self.rng, self.tally = network, start, rng, tally
        self.jobs: list[Background] = []
        self.stack = ExitStack()

    def start_host(self, rank: int, is_empty: bool) -> Background:
        return self.stack.enter_context(closing(self.start(rank, is_empty)))

    def replace(self, rank: int, number: int) -> None:
        self.jobs[rank].signal_all(number)
        self.jobs[rank].finish(-number if number == signal.SIGKILL else 128 + number)
        self.jobs[rank] = self.start_host(rank, self.rng.random() < 0.5)

    def cut_off(self, rank: int) -> None:
        began = time.monotonic()
        self.network.plug(self.network.hosts[rank], is_in=False)
        await_line(self.jobs, "^warning: .* lost", began)
        time.sleep(self.rng.uniform(0, 0.5))
        self.network.plug(self.network.hosts[rank], is_in=True)

    def strike(self, rank: int, is_chief: bool) -> None:
        kind = self.rng.choice(["lost host", "lost host", "lost link", "pre-emption"])
        self.tally.faults["lost chief" if is_chief and kind == "lost host" else kind] += 1
        if kind == "lost link":
            self.cut_off(rank)
        else:
            self.replace(rank, signal.SIGKILL if kind == "lost host" else signal.SIGTERM)

    def run(self, faults: int) -> None:
        with self.stack:
            ranks = range(len(self.network.hosts))
            self.jobs = [self.start_host(rank, is_empty=False) for rank in ranks]
            while True:
                await_line(self.jobs, "^epoch", since := time.monotonic())
                dawdle(self.rng)
                if faults <= 0:
                    return
                chief = max(ranks, key=lambda rank: "epoch" in self.jobs[rank].said_since(since))
                rank = self.rng.choice([chief, *ranks])
                self.strike(rank, rank == chief)
                faults -= 1
                if faults > 0 and self.rng.random() < 0.2:
                    time.sleep(self.rng.uniform(0, 1))
                    self.replace(rank, signal.SIGKILL)
                    self.tally.faults.update(["lost host", "of those, in a recovery"])
                    faults -= 1
