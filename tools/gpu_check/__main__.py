"""Builds, runs the tests that need a card, and measures the speed table, as far as one step's time
goes. Run it again for the next step. It fetches nothing."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from bench.processes import Job
from gpu_check import KIT, ROOT, report, results, workspace
from gpu_check.results import Result

UNFINISHED = 3
SECONDS_TO_END = 30  # for what is running when the time is up
TARGETS = ["wheel-contents", "apply-gradients", "comm-tests", "engine-tests", "own-program"]
TARGETS += ["emulator_operators"] if workspace.IS_REHEARSAL else []
CPP_TESTS = ["comm-tests", "engine-tests"]


class OutOfTimeError(Exception):
    pass


class Step:
    def __init__(self, deadline: float, file: Path) -> None:
        self.deadline = deadline
        self.variables: dict[str, str] = {}
        self.file = file

    def run(self, *commands: Sequence[str]) -> list[tuple[int, str]]:
        """All at once. Returns each one's status, and what it printed."""
        if time.monotonic() > self.deadline:
            raise OutOfTimeError
        with ExitStack() as stack:
            logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in commands]
            processes: list[Job] = []
            stack.callback(interrupt, processes)
            for command, log in zip(commands, logs, strict=True):
                seconds = self.deadline - time.monotonic() + SECONDS_TO_END
                variables = os.environ | self.variables
                processes.append(
                    Job(command, seconds, cwd=ROOT, env=variables, stdout=log, stderr=log)
                )
            try:
                statuses = [each.wait(self.deadline - time.monotonic()) for each in processes]
            except subprocess.TimeoutExpired:
                raise OutOfTimeError from None
            for log in logs:
                log.seek(0)
            return [(status, log.read()) for status, log in zip(statuses, logs, strict=True)]

    def require(self, command: Sequence[str]) -> str:
        ((status, printed),) = self.run(command)
        if status != 0:
            results.add(self.file, Result("building", "failed", 0, printed))
            sys.exit(f"{printed[-6000:]}\nerror: {' '.join(command[:3])} failed")
        return printed

    def waiting(self, names: Sequence[str]) -> list[str]:
        known = results.read(self.file)
        return [name for name in names if name not in known]

    def record(self, name: str, command: Sequence[str]) -> None:
        """Of a pass it keeps the rows of a speed table, if there are any."""
        print(name, flush=True)
        start = time.monotonic()
        ((status, printed),) = self.run(command)
        rows = re.findall(r"(?m)^\| (?!Work|---).*\n", printed)
        outcome, text = ("passed", "".join(rows)) if status == 0 else ("failed", printed)
        results.add(self.file, Result(name, outcome, time.monotonic() - start, text))

    def run_pytest(self, tests: Sequence[str], jobs: int) -> None:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "gpu_check.results"]
        while waiting := self.waiting(tests):
            print(f"{len(waiting)} tests to run", flush=True)
            shares = [waiting[first::jobs] for first in range(min(jobs, len(waiting)))]
            endings = self.run(*([*command, *share] for share in shares))
            # If pytest itself has died, the test that it had got to takes the blame.
            for share, (_, printed) in zip(shares, endings, strict=True):
                for name in self.waiting(share)[:1]:
                    results.add(self.file, Result(name, "failed", 0, printed))


def interrupt(processes: Sequence[Job]) -> None:
    """Gently at first, so that each ends the jobs that it has started."""
    for process in processes:
        process.send_signal(signal.SIGINT)
    end = time.monotonic() + SECONDS_TO_END - 5
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(end - time.monotonic())
        process.close()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--seconds", type=int, default=570, help="that this step may take")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", default="", metavar="REGEX", help="run these, even again")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.md")
    parser.add_argument("--cmake-flag", action="append", default=[])
    parser.add_argument("--bench-flag", action="append", default=[])
    return parser.parse_args()


def take_step(
    step: Step, place: workspace.Workspace, tests: list[str], arguments: argparse.Namespace
) -> None:
    print("building", flush=True)
    step.require(place.configure_command(arguments.cmake_flag))
    step.require(["ninja", "-C", str(place.build), f"-j{arguments.jobs}", "-k0", *TARGETS])
    results.add(step.file, Result("building", "passed", 0))
    step.variables = place.variables(step.file)

    def chosen(names: Sequence[str]) -> list[str]:
        return step.waiting([name for name in names if re.search(arguments.only, name)])

    for name in chosen(CPP_TESTS):
        step.record(name, [str(place.build / "tests" / name), "--gtest_filter=Gpu*"])
    # Most tests have two workers.
    step.run_pytest(chosen(tests), max(1, arguments.jobs // 2))
    bench = [sys.executable, "-m", "bench", "gpu", f"--data={KIT / 'data'}", *arguments.bench_flag]
    for title in chosen(workload_titles()):
        step.record(title, [*bench, f"--work={title}"])


def workload_titles() -> list[str]:
    from bench.gpu import TITLES  # which needs NumPy

    return TITLES


def main() -> int:
    start, arguments = time.monotonic(), parse_arguments()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    tests = workspace.kit_tests()
    facts = workspace.machine_facts() | {"Digest of the sources": workspace.source_digest()}
    facts |= {"Benchmarks' flags": " ".join(arguments.bench_flag) or "none"}
    place = workspace.Workspace(ROOT / "build" / "gpu")
    place.unpack()

    # A report speaks of one tree on one machine.
    file, about = place.build / "results.jsonl", place.build / "facts.json"
    known = results.read(file) if about.exists() and json.loads(about.read_text()) == facts else {}
    file.write_text("")
    about.write_text(json.dumps(facts))
    for name, result in known.items():
        if not (arguments.only and re.search(arguments.only, name)):
            results.add(file, result)

    step = Step(start + arguments.seconds - SECONDS_TO_END, file)
    names = [*CPP_TESTS, *tests], workload_titles()
    try:
        take_step(step, place, tests, arguments)
    except OutOfTimeError:
        print("This step's time is up. Run the same command for the next.")
    finally:
        known = results.read(file)
        arguments.report.write_text(report.render(facts, *names, known))
        print(f"Tests: {report.tally(names[0], known)}\nWorkloads: {report.tally(names[1], known)}")
        print(f"The report is {arguments.report}")
    if step.waiting([*names[0], *names[1]]):
        return UNFINISHED
    return int(any(result.outcome == "failed" for result in known.values()))


if __name__ == "__main__":
    sys.exit(main())
