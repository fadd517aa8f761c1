"""How tests and benchmarks start processes, so that none outlives its starter or its time limit."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from bench import guard

LIMIT_SECONDS = 1800


class Job(subprocess.Popen[Any]):
    """A Popen whose command, with all that it starts, is killed on close(), after `seconds`, or
    when this process ends, even by SIGKILL. All its signals go through pidfds."""

    def __init__(
        self, command: Iterable[object], seconds: float = LIMIT_SECONDS, **options: Any
    ) -> None:
        # The guard inherits this mask, so no signal that is meant for the job can end it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.guard = subprocess.Popen(
                [sys.executable, "-I", "-S", guard.__file__, str(seconds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                process_group=0,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            options = {"stdin": subprocess.DEVNULL} | options
            super().__init__(list(map(str, command)), process_group=self.guard.pid, **options)
        except BaseException:
            self.guard.communicate()
            raise
        guard.mark(self.pid, self.guard.pid)

    def members(self) -> list[int]:
        """Returns the live processes of the job."""
        return guard.members(self.guard.pid) if self.guard.returncode is None else []

    def send_signal(self, sig: int) -> None:
        """Signals the command itself. Its number is ours until we have waited for it."""
        if self.poll() is None:
            with suppress(ProcessLookupError):
                guard.send_signal(self.pid, sig, lambda: self.returncode is None)

    def signal_member(self, pid: int, number: int) -> None:
        guard.send_signal(pid, number, lambda: pid in self.members())

    def signal_all(self, number: int) -> None:
        if self.guard.returncode is None:
            guard.signal_members(self.guard.pid, number)

    def close(self) -> None:
        if self.guard.returncode is None:
            # A forked child of ours may hold the pipe too, so closing it would not be enough.
            with suppress(BrokenPipeError):
                os.write(self.guard.stdin.fileno(), b"\n")  # type: ignore[union-attr]
            self.guard.communicate()
        self.kill()  # It may have left the group.
        self.wait()

    def __exit__(self, *error: Any) -> None:
        self.close()
        super().__exit__(*error)


def run(
    command: Iterable[object],
    *,
    timeout: float = 900,
    check: bool = False,
    input: str | bytes | None = None,
    **options: Any,
) -> subprocess.CompletedProcess[Any]:
    """Does what subprocess.run(capture_output=True) does, with the command as a Job."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    pipes |= {} if input is None else {"stdin": subprocess.PIPE}
    with Job(command, timeout + 10, **(pipes | options)) as job:
        output, errors = job.communicate(input, timeout)
    if check and job.returncode != 0:
        raise RuntimeError(f"{job.args!r} ended with status {job.returncode}:\n{errors}")
    return subprocess.CompletedProcess(job.args, job.returncode, output, errors)
