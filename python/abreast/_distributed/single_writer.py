"""Makes a script that runs on every worker leave the files that a single process would.

The first worker of a host writes each file, and lists its path in a file that all workers share.
Any other worker waits until the first has listed the path, or has reached a collective without
listing it. If the path is listed, the worker writes to a temporary copy, which it can read back. If
it is not, the path is private to that worker, which writes the real file.
"""

import builtins
import functools
import io
import json
import os
import shutil
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch

from abreast._distributed.line_order import Recording, TextFile, plain_open, warn_of_loss
from abreast._native import engine
from abreast._sharding import pooled

COUNT_BYTES = 8  # The shared file begins with the first worker's count of collectives.
# Libraries expect several processes in these folders, and do their own locking.
SHARED_BY_DESIGN = ("/.cache/", "/.triton/", "/torchinductor_", "/__pycache__/")
SYSTEM = ("/dev/pts/", "/dev/null", "/dev/std", "/dev/tty", "/proc/", "/sys/")


def holds_a_lock() -> bool:
    """Returns whether this process holds a file lock, which the first worker may be waiting for."""
    with plain_open("/proc/locks") as locks:
        return any(f" {os.getpid()} " in line and "->" not in line for line in locks)


class SingleWriter:
    def __init__(self) -> None:
        self.process = os.getpid()
        self.is_on = True
        # There is one for each validation pass that is in progress.
        self.recordings: list[Recording] = []
        self.text_files: weakref.WeakSet[TextFile] = weakref.WeakSet()
        self.lock = threading.RLock()
        self.offset = COUNT_BYTES
        # This maps each path to the number of collectives before its last write.
        self.listed: dict[str, int] = {}
        self.private: set[str] = set()
        self.copies: dict[str, IO[bytes]] = {}
        self.copies_since = 0
        self.diverted: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def path_of(self, file: Any) -> str | None:
        """Returns the absolute path, or None if writes to this file are not intercepted."""
        is_worker = self.is_on and os.getpid() == self.process and not sys.is_finalizing()
        if not is_worker or not isinstance(file, str | os.PathLike) or engine.size() == 1:
            return None
        engine.confirm()  # What the script is about to write may follow from an aborted collective.
        # Unlike Path.resolve(), abspath() follows no links.
        path = os.fsdecode(os.path.abspath(file))  # noqa: PTH100
        is_exempt = path.startswith(SYSTEM) or any(part in path for part in SHARED_BY_DESIGN)
        return None if is_exempt else path

    def announce(self, path: str, once: bool = False) -> None:
        with self.lock:
            self.read_list()
            if self.listed.get(path) != engine.desync_checks() and not (
                once and path in self.listed
            ):
                line = json.dumps([path, engine.desync_checks()]) + "\n"
                os.pwrite(engine.shared_file(), line.encode(), self.offset)

    def read_list(self) -> int:
        """Reads the newly listed paths, and returns the first worker's count of collectives."""
        file = engine.shared_file()
        count = int.from_bytes(os.pread(file, COUNT_BYTES, 0), sys.byteorder)
        with self.lock:
            data = os.pread(file, max(0, os.fstat(file).st_size - self.offset), self.offset)
            lines = data[: data.rfind(b"\n") + 1]
            self.offset += len(lines)
            self.listed.update(map(json.loads, lines.splitlines()))
        return count

    def first_worker_did(self, path: str, at_any_time: bool = False) -> bool:
        """Returns whether the first worker has written this path at this point in the script."""
        if Path(path).name.startswith("events.out.tfevents."):  # The name includes the process id.
            return True
        if not self.private.isdisjoint(map(str, (path, *Path(path).parents))) or holds_a_lock():
            return False
        now = engine.desync_checks()
        # The first worker may be waiting for this very file, so the wait is bounded. The bound is
        # shorter within a step, which all the others wait for.
        deadline = time.monotonic() + (120 if engine.is_between_steps() else 5)
        while True:
            has_gone_on = self.read_list() > now or time.monotonic() > deadline
            if self.listed.get(path, -1) >= (0 if at_any_time else now):
                return True
            if has_gone_on:
                if path not in self.listed:
                    self.private.add(path)
                return False
            time.sleep(0.002)

    def current_copies(self) -> dict[str, IO[bytes]]:
        """Returns the copies made since the last collective, after which the real files are
        complete.
        """
        if self.copies_since != engine.desync_checks():
            for copy in self.copies.values():
                copy.close()
            self.copies, self.copies_since = {}, engine.desync_checks()
        return self.copies

    def open(self, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        real = functools.partial(plain_open, file, mode, *args, **options)
        if (path := self.path_of(file)) is None or options.get("opener"):
            return real()
        reads, replaces = not set(mode) & set("wxa+"), bool(set(mode) & set("wx"))
        if replaces and self.recordings:
            self.recordings[-1].replaced.add(path)

        def recorded(opened: Any, is_copy: bool) -> Any:
            if reads or "b" in mode or not opened.seekable():
                return opened
            newline = args[3] if len(args) > 3 else options.get("newline")
            self.text_files.add(text := TextFile(opened, newline, path, is_copy, self.recordings))
            return text

        if engine.writes_files():
            try:
                return recorded(real(), is_copy=False)
            finally:
                if not reads:
                    self.announce(path, once=not replaces)
        copy = self.current_copies().get(path)
        if copy is None:
            if self.recordings and "a" in mode:
                if set(mode) & set("b+") or path in self.private:
                    return real()
                self.recordings[-1].appended.add(path)
            elif reads or not self.first_worker_did(path, at_any_time=not replaces):
                return real()
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            if replaces:
                self.copies[path] = copy
            elif "+" in mode:
                shutil.copyfile(path, f"/proc/self/fd/{copy.fileno()}")
        name = f"/proc/self/fd/{copy.fileno()}"
        opened = recorded(real(opener=lambda _, flags: os.open(name, flags & ~os.O_EXCL)), True)
        if not reads:
            self.diverted[opened] = path
        return opened

    @contextmanager
    def validating(self) -> Iterator[Callable[[int, int], None]]:
        """Records and merges the writes of a pass in which each worker has different samples."""
        recording, collectives = Recording(), engine.desync_checks()
        binary = {x: x.tell() for x in self.binary_copies()}

        def begin_batch(number: int, samples: int) -> None:
            recording.batch, recording.samples[number] = number, samples
            if recording not in self.recordings:
                self.recordings.append(recording)

        is_together = False
        try:
            yield begin_batch
            is_together = True
        except GeneratorExit:
            # Python may close a generator long after the script has left it, and at a different
            # time in each worker.
            is_together = engine.desync_checks() == collectives and not sys.is_finalizing()
            raise
        finally:
            if recording in self.recordings:
                self.recordings.remove(recording)
            if os.getpid() == self.process and engine.size() > 1:
                for file in self.binary_copies() if engine.desync_checks() == collectives else []:
                    if file.tell() != binary.get(file, file.tell()):
                        warn_of_loss(self.diverted[file])
                if is_together:
                    recording.merge([file for file in self.text_files if not file.closed])
                else:
                    recording.abandon()

    def stop_recording(self) -> None:
        """Stops recording a validation pass that the script has left but still holds a reference
        to.
        """
        while self.recordings:
            self.recordings.pop().abandon()

    def binary_copies(self) -> list[IO[bytes]]:
        return [
            file
            for file, path in list(self.diverted.items())
            if not (isinstance(file, TextFile) or file.closed or "events.out.tfevents." in path)
        ]

    def once(self, function: Callable[..., Any], position: int, name: str) -> Callable[..., Any]:
        """Wraps a function that creates or removes a path, so that only one worker calls it."""

        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            path = self.path_of(args[position] if position < len(args) else options.get(name))
            is_temporary = sys._getframe(1).f_globals.get("__name__") == "tempfile"
            if path is not None and is_temporary:
                self.private.add(path)
            if path is None or is_temporary or options.get("dir_fd") is not None:
                return function(*args, **options)
            if engine.writes_files():
                try:
                    return function(*args, **options)
                finally:
                    self.announce(path)
            self.current_copies().pop(path, None)
            return None if self.first_worker_did(path) else function(*args, **options)

        # Like a built-in function, it must not bind to a class that holds it.
        return staticmethod(call)

    def renaming(self, function: Callable[..., None]) -> Callable[..., None]:
        once = self.once(function, 1, "dst")

        @functools.wraps(function)
        def rename(src: Any, dst: Any, **options: Any) -> None:
            source, target = self.path_of(src), self.path_of(dst)
            if source is None or target is None or engine.writes_files():
                once(src, dst, **options)
            elif self.first_worker_did(target):
                self.current_copies().pop(target, None)
                # Only this worker used that name.
                if source not in self.listed and os.path.lexists(source):
                    self.private.add(source)
                    (shutil.rmtree if Path(source).is_dir() else os.remove)(source)
            elif copy := self.current_copies().get(source):
                shutil.copyfile(f"/proc/self/fd/{copy.fileno()}", target)
            else:
                function(src, dst, **options)

        return staticmethod(rename)

    def take_over(self) -> None:
        """Redirects open copies to the real files if the plan idled the first worker and we replace
        it.
        """
        for file, path in list(self.diverted.items()) if engine.writes_files() else []:
            if not file.closed and "events.out.tfevents." not in path:
                del self.diverted[file]
                if isinstance(file, TextFile):
                    file.is_copy = False
                with plain_open(path, "r+b") as real:
                    real.seek(0, os.SEEK_END)
                    os.dup2(real.fileno(), file.fileno(), inheritable=False)

    def install(self) -> None:
        builtins.open = io.open = self.open
        for name in ("mkdir", "rmdir", "remove", "unlink"):
            setattr(os, name, self.once(getattr(os, name), 0, "path"))
        os.rename, os.replace = self.renaming(os.rename), self.renaming(os.replace)
        shutil.rmtree = self.once(shutil.rmtree, 0, "path")  # type: ignore[assignment]
        # These two write files without calling Python's open().
        torch.save = pooled.gathering_for_pickle(self.once(torch.save, 1, "f"))
        safetensors.torch.save_file = pooled.gathering_for_safetensors(
            self.once(safetensors.torch.save_file, 1, "filename")
        )


writer = SingleWriter()
