"""Gives a worker its share of each batch as plain tensors, for loop.shares(..., training=False)."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, TypeGuard

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from abreast._data.datasets import SeededDataset
from abreast._native import engine
from abreast._utils import nested, rng
from abreast.errors import InputError

Share = tuple[int, int, Any]  # This is a batch's number, and the size and content of the share.
PART_SAMPLES = 2**18
END = object()


def own_rows(size: int) -> slice:
    rank, workers = engine.rank(), engine.size()
    return slice(size * rank // workers, size * (rank + 1) // workers)


def first_array(batch: Any) -> Any:
    for leaf in nested.batch_leaves(batch):
        if getattr(leaf, "ndim", 0) > 0:
            return leaf
    raise InputError(f"a batch must hold tensors, and this is {batch!r:.60}")


def rows_of(batch: Any, rows: slice, size: int) -> Any:
    def parts_of(part: Any) -> Iterable[Any] | None:
        if not isinstance(part, list | tuple):
            return nested.batch_parts(part)
        is_column = all(isinstance(item, str | int | float) for item in part)
        return None if is_column else part

    def cut(leaf: Any) -> Any:
        if getattr(leaf, "ndim", 0) == 0 and not isinstance(leaf, list | tuple):
            return leaf
        if len(leaf) != size:
            raise InputError(
                f"a batch of {size} has a part of length {len(leaf)}",
                "each tensor must have the samples as its first axis",
            )
        return leaf[rows]

    return nested.map_batch(cut, batch, parts_of)


def has_to(part: Any) -> bool:
    return callable(getattr(part, "to", None))


def parts_to_move(part: Any) -> Iterable[Any] | None:
    """A part that has a to() method is moved as a whole."""
    return None if has_to(part) else nested.batch_parts(part)


def on_device(batch: Any, device: torch.device) -> Any:
    """Moves a batch to the device, using the to() method of any part that has one."""

    def move(leaf: Any) -> Any:
        if type(leaf) is torch.Tensor and not engine.is_sharded(leaf):
            return engine.upload(leaf)
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=True)
        if not has_to(leaf):
            return leaf
        moved = (copied := copy.copy(leaf)).to(device)
        return copied if moved is None else moved

    if device.type == "cpu":
        return batch
    return nested.map_batch(move, batch, parts_to_move)


def slice_batches(batches: Iterable[Any]) -> Iterator[Share]:
    for number, batch in enumerate(batches):
        rows = own_rows(size := len(first_array(batch)))
        if rows.stop > rows.start:
            yield number, rows.stop - rows.start, rows_of(batch, rows, size)


def has_index_batches(batches: Any) -> TypeGuard[DataLoader[Any]]:
    return (
        isinstance(batches, DataLoader)
        and not isinstance(batches.dataset, IterableDataset)
        and batches.batch_sampler is not None
    )


def draw_seed(loader: DataLoader[Any]) -> int:
    """Draws the number that the loader itself would, as a pass begins."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))


def index_batches(sampler: Any, seed: int) -> Iterator[Any]:
    """Reads a batch sampler in chunks, because it may be endless.

    The first chunk is read at once, and draws from the script's own generators.
    """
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
            with rng.fork():
                rng.seed_all(rng.derive_seed(seed, number))
                part = next_part()

    return rest(next_part())


def like_loader(loader: DataLoader[Any], dataset: Dataset[Any], **batching: Any) -> DataLoader[Any]:
    """Returns a loader of another data set, with the same processes and options."""
    return DataLoader(
        dataset,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        generator=torch.Generator(torch.get_default_device()),
        **batching,
    )


def load_shares(loader: DataLoader[Any]) -> Iterator[Share]:
    """Loads only this worker's samples, and draws the same random numbers as the loader would."""
    seed = draw_seed(loader)
    batches = index_batches(loader.batch_sampler, seed)
    waiting: deque[tuple[int, int]] = deque()

    def keys() -> Iterator[list[tuple[Any, int]]]:
        # Generators use only 32 bits of a seed, so consecutive seeds are needed to avoid
        # collisions.
        seeds = count(seed)
        for number, indices in enumerate(batches):
            if own := list(zip(indices, seeds, strict=False))[own_rows(len(indices))]:
                waiting.append((number, len(own)))
                yield own

    seeded = SeededDataset(loader.dataset)
    loaded = iter(like_loader(loader, seeded, batch_sampler=keys(), collate_fn=loader.collate_fn))
    while True:
        with rng.fork():
            batch = next(loaded, END)
        if batch is END:
            return
        yield *waiting.popleft(), batch


def shares_of(batches: Iterable[Any]) -> Iterator[Share]:
    """Skips the batches in which this worker has no samples."""
    return load_shares(batches) if has_index_batches(batches) else slice_batches(batches)
