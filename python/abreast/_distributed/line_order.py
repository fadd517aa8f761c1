"""Merges the lines that workers write during a validation pass, in the order of the samples.

Each worker records its lines, and the statement that began each. When the pass ends, the workers
compare their records. A statement that always wrote the same text in all workers, and not once per
sample, describes whole batches, so its lines are written once. All other lines are kept.
"""

import io
import os
import pickle
import sys
import traceback
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from abreast._native import engine

plain_open = open


@dataclass
class Entry:
    """Holds the text that one statement wrote. It is whole lines, unless the batch ended first."""

    batch: int
    statement: int
    text: str


@dataclass
class Written:
    """Holds what one worker wrote to one path."""

    format: dict[str, Any]  # These are the arguments of open().
    start: int | None  # This is the file's earlier size, or None if the worker has only a copy.
    entries: list[Entry] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(entry.text for entry in self.entries)


# This maps the number of each batch that a worker took part in to the size of its share.
Samples = dict[int, int]


def shared_statements(workers: list[tuple[Samples, list[Entry]]]) -> set[int]:
    texts: dict[tuple[int, int], list[list[str]]] = defaultdict(lambda: [[] for _ in workers])
    for rank, (_, entries) in enumerate(workers):
        for entry in entries:
            texts[entry.statement, entry.batch][rank].append(entry.text)
    differing, not_by_sample = set(), set()
    for (statement, batch), by_rank in texts.items():
        shares = [(x[batch], by_rank[rank]) for rank, (x, _) in enumerate(workers) if batch in x]
        if len({"".join(local) for _, local in shares}) > 1:
            differing.add(statement)
        if any(size not in (len(local), "".join(local).count("\n")) for size, local in shares):
            not_by_sample.add(statement)
    return not_by_sample - differing


def in_order(workers: list[tuple[Samples, list[Entry]]]) -> list[tuple[int, str]]:
    """Returns the texts to keep, in order, each with the rank of a worker that wrote it."""
    alike, placed = shared_statements(workers), []
    for rank, (_, entries) in enumerate(workers):
        alike_before: dict[int, int] = defaultdict(int)
        for entry in entries:
            is_alike = entry.statement in alike
            if not (is_alike and any(entry.batch in x for x, _ in workers[:rank])):
                placed.append(((entry.batch, alike_before[entry.batch], is_alike), rank, entry))
            alike_before[entry.batch] += is_alike
    return [(rank, entry.text) for _, rank, entry in sorted(placed, key=lambda x: x[0])]


def warn_of_loss(path: str) -> None:
    warnings.warn(
        f"{path} may lack what some workers wrote to it during loop.shares(..., training=False); "
        "gather the values with abreast.all_gather() first, and then write them",
        stacklevel=1,
    )


class Recording:
    """Records the writes of one validation pass."""

    def __init__(self) -> None:
        self.samples: Samples = {}
        self.batch = 0
        self.written: dict[str, Written] = {}
        # These files were overwritten, so other workers' lines cannot be merged into them.
        self.replaced: set[str] = set()
        # These files were opened for appending during the pass, but as copies.
        self.appended: set[str] = set()

    def file_entry(self, file: "TextFile") -> Written:
        if file.path not in self.written:
            file.flush()
            start = None if file.is_copy else os.fstat(file.fileno()).st_size
            self.written[file.path] = Written(file.format, start)
        return self.written[file.path]

    def add(self, file: "TextFile", text: str) -> None:
        entries = self.file_entry(file).entries
        if entries and entries[-1].batch == self.batch and not entries[-1].text.endswith("\n"):
            entries[-1].text += text
        else:
            statement = hash(tuple(line or 0 for _, line in traceback.walk_stack(sys._getframe())))
            entries.append(Entry(self.batch, statement, str(text)))

    def merge(self, open_files: list["TextFile"]) -> None:
        """Merges all workers' lines into the real files. It is a collective."""
        if not any(engine.gather(torch.tensor(len(self.written)))):
            return
        real_files = [file for file in open_files if not file.is_copy]
        for file in real_files:
            file.flush()
            self.file_entry(file)
        data = bytearray(pickle.dumps(self))
        parts = engine.gather(torch.frombuffer(data, dtype=torch.uint8))
        everyone: list[Recording] = [pickle.loads(part.numpy().tobytes()) for part in parts]
        for path, local in self.written.items():
            written = {
                rank: x.written[path] for rank, x in enumerate(everyone) if path in x.written
            }
            is_unclaimed = all(x.start is None for x in written.values())
            if local.start is None and not (is_unclaimed and engine.rank() == min(written)):
                continue
            texts = in_order(
                [(x.samples, x.written.get(path, Written({}, None)).entries) for x in everyone]
            )
            if local.start is not None and all(rank == engine.rank() for rank, _ in texts):
                continue
            if path in self.replaced:
                warn_of_loss(path)
                continue
            rewrite(path, local, texts)
            for file in real_files:
                if file.path == path:
                    file.seek(0, os.SEEK_END)
        engine.gather(torch.tensor(0))  # After this barrier, every worker can read the files.

    def abandon(self) -> None:
        """Ends the recording without a collective, for a pass that the workers did not end
        together.
        """
        while self.written:
            path, local = self.written.popitem()
            if path in self.appended:
                rewrite(path, local, [(engine.rank(), local.text)])
            elif local.start is None:
                warn_of_loss(path)


def rewrite(path: str, local: Written, texts: list[tuple[int, str]]) -> None:
    """Writes the merged texts. If the file has changed meanwhile, it appends the others' lines."""
    if local.start is not None:
        tail = b""
        if Path(path).exists():
            with plain_open(path, "rb") as file:
                file.seek(local.start)
                tail = file.read()
        if tail and tail.decode(local.format["encoding"], "replace") == local.text:
            os.truncate(path, local.start)
        else:
            texts = [(rank, text) for rank, text in texts if rank != engine.rank()]
    with plain_open(path, "a", **local.format) as output:
        output.writelines(text for _, text in texts)


class TextFile(io.TextIOWrapper):
    """A text file whose writes are recorded.

    It is a subclass because csv.writer() keeps the write method that it found before the pass
    began.
    """

    def __init__(
        self, file: Any, newline: str | None, path: str, is_copy: bool, active: list[Recording]
    ) -> None:
        self.path, self.is_copy, self.active = path, is_copy, active
        self.format = {"encoding": file.encoding, "errors": file.errors, "newline": newline}
        vars(self)["mode"], line_buffering = file.mode, file.line_buffering
        super().__init__(file.detach(), line_buffering=line_buffering, **self.format)

    def write(self, text: str) -> int:
        if self.active and text and isinstance(text, str):
            self.active[-1].add(self, text)
        return super().write(text)
