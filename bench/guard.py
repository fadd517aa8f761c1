"""The process that kills a job when its starter has ended, or when its time is up.

It leads the job's process group, so the group's number cannot be reused while it lives. It runs as
a script, and imports only the standard library.
"""

import errno
import os
import resource
import select
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress

# Linux ignores this limit, and children inherit it. So it can mark a job's processes with their
# guard's number, even those that leave the group and then lose their parent.
RLIMIT_LOCKS = 10


def mark(pid: int, guard: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        resource.prlimit(pid, RLIMIT_LOCKS, (guard, resource.getrlimit(RLIMIT_LOCKS)[1]))


def is_marked(pid: int, guard: int) -> bool:
    with suppress(ProcessLookupError, PermissionError):
        return resource.prlimit(pid, RLIMIT_LOCKS)[0] == guard
    return False


def parents_and_groups(*pids: int) -> Iterator[tuple[int, int, int]]:
    """Yields the number, parent and group of these live processes, or of all if none is given."""
    for pid in pids or map(int, filter(str.isdigit, os.listdir("/proc"))):  # noqa: PTH208
        with suppress(FileNotFoundError, ProcessLookupError):
            with open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123 (pathlib is slow to load)
                state, parent, group = file.read().rpartition(b")")[2].split()[:3]
            if state != b"Z":
                yield pid, int(parent), int(group)


def members(guard: int) -> list[int]:
    """Returns the processes that are in the guard's group or bear its mark, with descendants."""
    table = list(parents_and_groups())
    found = [p for p, _, group in table if p != guard and (group == guard or is_marked(p, guard))]
    for member in found:
        found += [pid for pid, parent, _ in table if parent == member and pid not in found]
    return found


def send_signal(pid: int, number: int, is_ours: Callable[[], bool]) -> None:
    """Signals a process through a pidfd, or raises ProcessLookupError if it is not ours.

    `is_ours` is asked once the pidfd is open, so a reused number cannot receive the signal.
    """
    try:
        handle = os.pidfd_open(pid)
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        # Linux before 5.3 lacks them, and so do some sandboxes that lend GPUs.
        warnings.warn("this kernel has no pidfds, so signals go by process number", stacklevel=1)
        handle = None
    try:
        if not is_ours():
            raise ProcessLookupError(f"process {pid} is no part of the job")
        if handle is None:
            os.kill(pid, number)
        else:
            signal.pidfd_send_signal(handle, number)
    finally:
        if handle is not None:
            os.close(handle)


def signal_members(guard: int, number: int) -> int:
    """Signals each member, latest first, and returns how many there were."""
    found = members(guard)
    for pid in reversed(found):

        def is_ours(pid: int = pid) -> bool:
            rows = parents_and_groups(pid)
            return is_marked(pid, guard) or any(g == guard or by in found for _, by, g in rows)

        with suppress(ProcessLookupError):
            send_signal(pid, number, is_ours)
    return len(found)


def main(seconds: float) -> None:
    # Only the starter holds the pipe's other end, which closes however the starter ends.
    select.select([sys.stdin], [], [], seconds)
    # A member may fork while it is being killed, and one that is stuck in a driver never dies.
    for _ in range(1000):
        if not signal_members(os.getpid(), signal.SIGKILL):
            break
        select.select([], [], [], 0.005)


if __name__ == "__main__":
    main(float(sys.argv[1]))
