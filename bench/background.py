"""A command that runs while a test or a benchmark does things to it."""

import bisect
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from bench.processes import LIMIT_SECONDS, Job


def wait_for(condition: Callable[[], object], seconds: float = 120, pause: float = 0.005) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(pause)


def is_alive(pid: int) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def is_worker(pid: int) -> bool:
    """A supervisor's only other child is the spare process from which it forks replacements."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return is_alive(pid) and Path(f"/proc/{pid}/comm").read_text() != "abreast-spare\n"
    return False


def private_bytes(pid: int) -> int:
    """Resident, and no file's. It is 0 for a process that has ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


def processor_seconds(pid: int, thread: int | None = None) -> float:
    """Of one thread, or of all, with those that have ended."""
    stat = Path(f"/proc/{pid}/stat" if thread is None else f"/proc/{pid}/task/{thread}/stat")
    user, system = stat.read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Background:
    """A Job whose standard error is read line by line while it runs."""

    def __init__(
        self,
        command: Sequence[object],
        variables: Mapping[str, str] | None = None,
        seconds: float = LIMIT_SECONDS,
    ) -> None:
        self.process = Job(
            command,
            seconds,
            env={**os.environ, **(variables or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.pid = self.process.pid
        self.lines: list[tuple[float, str]] = []  # of standard error, with the time of each
        self.read = 0
        self.reader = threading.Thread(target=self.listen, daemon=True)
        self.reader.start()

    def listen(self) -> None:
        for line in self.process.stderr or []:
            self.lines.append((time.monotonic(), line))

    @property
    def stderr(self) -> str:
        return "".join(line for _, line in self.lines)

    def said_since(self, moment: float) -> str:
        first = bisect.bisect(self.lines, moment, key=lambda entry: entry[0])
        return "".join(line for _, line in self.lines[first:])

    def await_line(self, pattern: str, seconds: float = 120) -> float:
        """Returns when the next line that matches was written."""
        deadline = time.monotonic() + seconds
        while True:
            has_ended = not self.reader.is_alive()
            for when, line in self.lines[self.read :]:
                self.read += 1
                if re.search(pattern, line):
                    return when
            if has_ended or time.monotonic() > deadline:
                raise RuntimeError(f"no line with {pattern!r} in:\n{self.stderr[-3000:]}")
            time.sleep(0.005)

    def workers(self) -> list[int]:
        """In the order in which they were started."""
        with suppress(FileNotFoundError, ProcessLookupError):
            listed = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text()
            return [pid for pid in map(int, listed.split()) if is_worker(pid)]
        return []

    def signal_worker(self, pid: int, number: int) -> None:
        self.process.signal_member(pid, number)

    def signal_all(self, number: int) -> None:
        self.process.signal_all(number)

    def finish(self, status: int = 0, seconds: float = 120) -> str:
        """Returns its standard output. It must leave no process behind."""
        wait_for(lambda: self.process.poll() is not None, seconds)
        wait_for(lambda: not self.process.members(), 10)
        self.reader.join()
        if self.process.returncode != status:
            raise RuntimeError(f"status {self.process.returncode}, not {status}:\n{self.stderr}")
        return str(self.process.stdout.read()) if self.process.stdout else ""

    def close(self) -> None:
        self.process.close()
        self.reader.join(10)
        for pipe in (self.process.stdout, self.process.stderr):
            if pipe:
                pipe.close()
