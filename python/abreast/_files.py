"""Every worker runs a script's saves and log lines, and the files are those that one would leave.

The first worker of a host writes, and lists each path in a file that they all share. Any other
waits until the first has listed its path, or has gone on to a collective without it. In the one
case it writes to a temporary copy, which it can read back. In the other the path is its own.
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

from abreast._native import engine
from abreast._sample_order import Recording, TextFile, warn_of_loss

COUNT_BYTES = 8  # see ProgramWorker::writes_files()
# Libraries keep these for several processes, and have locks of their own.
SHARED_BY_DESIGN = ("/.cache/", "/.triton/", "/torchinductor_", "/__pycache__/")
SYSTEM = ("/dev/pts/", "/dev/null", "/dev/std", "/dev/tty", "/proc/", "/sys/")
plain_open = builtins.open


def holds_a_lock() -> bool:
    """Then the first worker may be waiting for this one."""
    with plain_open("/proc/locks") as locks:
        return any(f" {os.getpid()} " in line and "->" not in line for line in locks)


class SingleWriter:
    def __init__(self) -> None:
        self.process = os.getpid()
        self.is_on = True
        self.recordings: list[Recording] = []  # of the validation passes whose bodies are running
        self.text_files: weakref.WeakSet[TextFile] = weakref.WeakSet()
        self.lock = threading.RLock()
        self.offset = COUNT_BYTES
        self.listed: dict[str, int] = {}  # each with the roll calls before it was last written
        self.own: set[str] = set()
        self.copies: dict[str, IO[bytes]] = {}
        self.copies_since = 0
        self.diverted: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def path_of(self, file: Any) -> str | None:
        """None if it is no concern of ours."""
        is_worker = self.is_on and os.getpid() == self.process and not sys.is_finalizing()
        if not is_worker or not isinstance(file, str | os.PathLike) or engine.size() == 1:
            return None
        path = os.fsdecode(os.path.abspath(file))  # noqa: PTH100  # which follows no link
        is_exempt = path.startswith(SYSTEM) or any(part in path for part in SHARED_BY_DESIGN)
        return None if is_exempt else path

    def announce(self, path: str, once: bool = False) -> None:
        with self.lock:
            self.read_list()
            if self.listed.get(path) != engine.roll_calls() and not (once and path in self.listed):
                line = json.dumps([path, engine.roll_calls()]) + "\n"
                os.pwrite(engine.shared_file(), line.encode(), self.offset)

    def read_list(self) -> int:
        """Returns the first worker's roll calls."""
        file = engine.shared_file()
        count = int.from_bytes(os.pread(file, COUNT_BYTES, 0), sys.byteorder)
        with self.lock:
            data = os.pread(file, max(0, os.fstat(file).st_size - self.offset), self.offset)
            lines = data[: data.rfind(b"\n") + 1]
            self.offset += len(lines)
            self.listed.update(map(json.loads, lines.splitlines()))
        return count

    def is_the_firsts(self, path: str, at_any_time: bool = False) -> bool:
        """Whether the first worker has done this too, at this place in the script."""
        if Path(path).name.startswith("events.out.tfevents."):  # named after the process
            return True
        if not self.own.isdisjoint(map(str, (path, *Path(path).parents))) or holds_a_lock():
            return False
        now = engine.roll_calls()
        # The first may be waiting for this very file. The watchdog allows less within a step.
        deadline = time.monotonic() + (120 if engine.is_between_steps() else 5)
        while True:
            has_gone_on = self.read_list() > now or time.monotonic() > deadline
            if self.listed.get(path, -1) >= (0 if at_any_time else now):
                return True
            if has_gone_on:
                if path not in self.listed:
                    self.own.add(path)
                return False
            time.sleep(0.002)

    def current_copies(self) -> dict[str, IO[bytes]]:
        """After a collective the first worker's own files are there to read."""
        if self.copies_since != engine.roll_calls():
            for copy in self.copies.values():
                copy.close()
            self.copies, self.copies_since = {}, engine.roll_calls()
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
                if set(mode) & set("b+") or path in self.own:
                    return real()
                self.recordings[-1].appended.add(path)
            elif reads or not self.is_the_firsts(path, at_any_time=not replaces):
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
        """Around a pass in which each worker has samples of its own to write about."""
        recording, roll_calls = Recording(), engine.roll_calls()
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
            # Python may close a pass long after the script has left it, and not in all at once.
            is_together = engine.roll_calls() == roll_calls and not sys.is_finalizing()
            raise
        finally:
            if recording in self.recordings:
                self.recordings.remove(recording)
            if os.getpid() == self.process and engine.size() > 1:
                for file in self.binary_copies() if engine.roll_calls() == roll_calls else []:
                    if file.tell() != binary.get(file, file.tell()):
                        warn_of_loss(self.diverted[file])
                if is_together:
                    recording.merge([file for file in self.text_files if not file.closed])
                else:
                    recording.abandon()

    def stop_recording(self) -> None:
        """The script has gone on from a validation pass that it has not ended, but still holds."""
        while self.recordings:
            self.recordings.pop().abandon()

    def binary_copies(self) -> list[IO[bytes]]:
        return [
            file
            for file, path in list(self.diverted.items())
            if not (isinstance(file, TextFile) or file.closed or "events.out.tfevents." in path)
        ]

    def once(self, function: Callable[..., Any], position: int, name: str) -> Callable[..., Any]:
        """For a function that makes or removes the path which is one of its arguments."""

        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            path = self.path_of(args[position] if position < len(args) else options.get(name))
            is_temporary = sys._getframe(1).f_globals.get("__name__") == "tempfile"
            if path is not None and is_temporary:
                self.own.add(path)
            if path is None or is_temporary or options.get("dir_fd") is not None:
                return function(*args, **options)
            if engine.writes_files():
                try:
                    return function(*args, **options)
                finally:
                    self.announce(path)
            self.current_copies().pop(path, None)
            return None if self.is_the_firsts(path) else function(*args, **options)

        return staticmethod(call)  # as a built-in function is, if a class holds it

    def renaming(self, function: Callable[..., None]) -> Callable[..., None]:
        once = self.once(function, 1, "dst")

        @functools.wraps(function)
        def rename(src: Any, dst: Any, **options: Any) -> None:
            source, target = self.path_of(src), self.path_of(dst)
            if source is None or target is None or engine.writes_files():
                once(src, dst, **options)
            elif self.is_the_firsts(target):
                self.current_copies().pop(target, None)
                if source not in self.listed and os.path.lexists(source):  # a name of its own
                    self.own.add(source)
                    (shutil.rmtree if Path(source).is_dir() else os.remove)(source)
            elif copy := self.current_copies().get(source):
                shutil.copyfile(f"/proc/self/fd/{copy.fileno()}", target)
            else:
                function(src, dst, **options)

        return staticmethod(rename)

    def take_over(self) -> None:
        """If the plan has left the first worker idle, the next goes on with its open files."""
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
        # These two write without Python's open().
        torch.save = self.once(torch.save, 1, "f")
        safetensors.torch.save_file = self.once(safetensors.torch.save_file, 1, "filename")


writer = SingleWriter()
