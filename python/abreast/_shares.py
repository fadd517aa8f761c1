"""A worker's share of each batch that a user's loader gives."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from abreast import _random, _trees
from abreast._native import engine
from abreast._sources import Seeded
from abreast.errors import InputError

Divide = Callable[[int], tuple[int, int]]
PART_SAMPLES = 2**18
END = object()


@dataclass
class Share:
    size: int  # of the whole batch
    begin: int
    end: int
    mark: float  # the same in every worker
    batch: Any = None

    @property
    def rows(self) -> slice:
        """With no samples of its own, a worker still runs its code: on the first, for nothing."""
        return slice(self.begin, self.end) if self.end > self.begin else slice(0, 1)


def first_array(batch: Any) -> Any:
    for leaf in _trees.batch_leaves(batch):
        if getattr(leaf, "ndim", 0) > 0:
            return leaf
    raise InputError(f"a batch must hold tensors, and this is {batch!r:.60}")


def rows_of(batch: Any, rows: slice, size: int) -> Any:
    is_column = isinstance(batch, list | tuple) and all(
        isinstance(item, str | int | float) for item in batch
    )
    if isinstance(batch, list | tuple) and not is_column:
        return _trees.with_parts(batch, [rows_of(item, rows, size) for item in batch])
    if (named := batch if isinstance(batch, Mapping) else _trees.fields_of(batch)) is not None:
        return _trees.with_parts(batch, [rows_of(item, rows, size) for item in named.values()])
    if getattr(batch, "ndim", 0) == 0 and not isinstance(batch, list | tuple):
        return batch
    if len(batch) != size:
        raise InputError(
            f"a batch of {size} has a part of length {len(batch)}",
            "each tensor must have the samples as its first axis",
        )
    return batch[rows]


def on_device(batch: Any, device: torch.device) -> Any:
    """What has a to() of its own knows best which of its parts should move."""
    if device.type == "cpu":
        return batch
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    if callable(getattr(batch, "to", None)):
        moved = (own := copy.copy(batch)).to(device)
        return own if moved is None else moved
    if (parts := _trees.parts_of(batch)) is None:
        if (fields := _trees.fields_of(batch)) is None:
            return batch
        parts = fields.values()
    return _trees.with_parts(batch, [on_device(part, device) for part in parts])


def cut_from_whole(batches: Iterable[Any], skipped: int, divide: Divide) -> Iterator[Share]:
    for batch in islice(batches, skipped, None):
        first = first_array(batch)
        share = Share(len(first), *divide(len(first)), engine.fingerprint(_trees.as_tensor(first)))
        share.batch = rows_of(batch, share.rows, share.size)
        yield share


def index_batches(sampler: Any, seed: int) -> Iterator[Any]:
    """A sampler may be endless, so it is read a part at a time. The first part is read at once, and
    draws from the script's own generators."""
    batches = iter(sampler)

    def next_part() -> list[Any]:
        part, samples = [], 0
        while samples < PART_SAMPLES and (indices := next(batches, None)) is not None:
            part.append(indices)
            samples += len(indices)
        return part

    def rest(part: list[Any]) -> Iterator[Any]:
        for number in count():
            yield from part
            if sum(map(len, part)) < PART_SAMPLES:
                return
            with _random.set_aside():
                _random.seed_all(_random.mixed(seed, number))
                part = next_part()

    return rest(next_part())


def loaded_apart(loader: DataLoader[Any], skipped: int, divide: Divide) -> Iterator[Share]:
    """It draws from the generators just what iterating over the loader would."""
    seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
    batches = index_batches(loader.batch_sampler, seed)
    waiting: deque[Share] = deque()

    def keys() -> Iterator[list[tuple[Any, int]]]:
        # Generators keep only 32 bits of a seed, so the samples' must be consecutive to differ.
        seeds = count(seed)
        for number, indices in enumerate(batches):
            seeded = list(zip(indices, seeds, strict=False))
            if number >= skipped:
                mark = _random.mixed(indices) % 2**50
                waiting.append(Share(len(indices), *divide(len(indices)), mark))
                yield seeded[waiting[-1].rows]

    own = iter(
        DataLoader(
            Seeded(loader.dataset),
            batch_sampler=keys(),
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            generator=torch.Generator(torch.get_default_device()),
        )
    )
    while True:
        with _random.set_aside():
            batch = next(own, END)
        if batch is END:
            return
        share = waiting.popleft()
        share.batch = batch
        yield share


def shares_of(batches: Iterable[Any], skipped: int, divide: Divide) -> Iterator[Share]:
    if (
        isinstance(batches, DataLoader)
        and batches.batch_sampler is not None
        and not isinstance(batches.dataset, IterableDataset)
    ):
        return loaded_apart(batches, skipped, divide)
    return cut_from_whole(batches, skipped, divide)
