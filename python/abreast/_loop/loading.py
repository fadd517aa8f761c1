"""Loads each batch of a pass once, and gives every worker its rows.

A collate function may pad, mix or drop samples, so a batch is always loaded whole, by one worker:

  a DataLoader with worker processes   The workers take turns, each with processes of its own, and
                                       the generators are seeded for each batch.
  one without, that draws no numbers   The workers take turns, and load a round of batches at once.
  one without, that draws some         The first worker loads each batch when it is due, and sends
                                       its generators along, so all draw what one device would.
  one of an IterableDataset            The same.

Any other iterable is the script's own code, and so runs in every worker.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice, tee
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from abreast._loop import sharded_batch
from abreast._loop.batch_shares import (
    END,
    draw_seed,
    has_index_batches,
    index_batches,
    like_loader,
    on_device,
)
from abreast._loop.sharded_batch import Layout, ShardedBatch, SharesOf
from abreast._native import engine
from abreast._state import plain_values
from abreast._state.serialization import from_bytes, to_bytes
from abreast._utils import rng

Key = tuple[int, list[Any]]  # This is a batch's number and its indices.


class Generators(Protocol):
    """Reads and sets the states of all the random generators that loading may draw from."""

    def generators(self) -> list[Any]: ...
    def set_generators(self, states: list[Any]) -> None: ...


def fetch(loader: DataLoader[Any], indices: list[Any]) -> Any:
    get_items = getattr(loader.dataset, "__getitems__", None)
    return loader.collate_fn(
        get_items(indices) if get_items else [loader.dataset[i] for i in indices]
    )


class SeededBatches(Dataset[Any]):
    """Loads whole batches, with the same random numbers in whichever process it runs."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self.dataset = loader.dataset
        self.collate_fn = loader.collate_fn
        self.seed = seed

    def __getitem__(self, key: Key) -> Any:
        rng.seed_all(rng.derive_seed(self.seed, key[0]))
        return fetch(self, key[1])  # type: ignore[arg-type]


@dataclass
class BatchLoader:
    state: Generators
    device: torch.device
    shares_of: SharesOf
    # It is True for loop.step(), for which every worker loads the whole of each batch.
    takes_whole: Callable[[], bool]
    # It is called just before each batch is asked for.
    before_batch: Callable[[], None] = lambda: None

    def load(
        self, batches: Iterable[Any], skipped: int, seed: int | None = None
    ) -> Iterator[ShardedBatch]:
        if self.takes_whole() or not isinstance(batches, DataLoader):
            return self.in_every_worker(iter(batches), skipped)
        if not has_index_batches(batches):
            return self.from_stream(batches, skipped)
        seed = draw_seed(batches) if seed is None else seed
        keys = islice(enumerate(index_batches(batches.batch_sampler, seed)), skipped, None)
        if batches.num_workers > 0:
            return self.by_processes(batches, keys, seed)
        return self.in_turns(batches, keys)

    def in_every_worker(self, batches: Iterator[Any], skipped: int) -> Iterator[ShardedBatch]:
        for _ in islice(batches, skipped):
            pass
        while True:
            self.before_batch()
            if (batch := next(batches, END)) is END:
                return
            if self.takes_whole():
                yield ShardedBatch(batch, [])
            else:
                yield sharded_batch.shard(batch, self.shares_of, self.device)

    def send(self, batch: Any, size: int | None, note: Any, owner: int) -> tuple[ShardedBatch, Any]:
        if engine.size() > 1:
            return sharded_batch.scatter(batch, size, note, owner, self.shares_of, self.device)
        shares = [] if batch is None else Layout.of(batch, size, self.shares_of).shares
        return ShardedBatch(on_device(batch, self.device), shares), note

    def load_in_first(self, load: Callable[[], Any], size: int | None) -> tuple[ShardedBatch, bool]:
        """Returns the batch, which has no rows at the end, and whether loading it drew numbers."""
        batch, drawn = self.drawing(load) if engine.rank() == 0 else (None, None)
        sharded, drawn = self.send(None if batch is END else batch, size, drawn, 0)
        if drawn is not None:
            self.state.set_generators(from_bytes(drawn))
        return sharded, drawn is not None

    def drawing(self, load: Callable[[], Any]) -> tuple[Any, bytes | None]:
        """Returns what load() does, and the generators' states if it has changed them."""
        if engine.size() == 1:
            return load(), None
        before = plain_values.generator_bytes(self.state.generators())
        batch = load()
        after = self.state.generators()
        return batch, None if plain_values.generator_bytes(after) == before else to_bytes(after)

    def from_stream(self, loader: DataLoader[Any], skipped: int) -> Iterator[ShardedBatch]:
        first = self.state.generators()
        stream: Iterator[Any] = iter(loader) if engine.rank() == 0 else iter(())
        for _ in islice(stream, skipped):
            pass
        for number in count(skipped):
            if self.takes_whole():
                yield from self.in_every_worker(self.caught_up(loader, stream, first, number), 0)
                return
            self.before_batch()
            sharded, _ = self.load_in_first(lambda: next(stream, END), loader.batch_size)
            if number == skipped and engine.size() > 1:  # Beginning the pass has drawn too.
                first_workers = self.send(None, None, to_bytes(self.state.generators()), 0)[1]
                self.state.set_generators(from_bytes(first_workers))
            if sum(sharded.shares) == 0:
                return
            yield sharded

    def caught_up(
        self, loader: DataLoader[Any], stream: Iterator[Any], first: Any, taken: int
    ) -> Iterator[Any]:
        """Returns the rest of a stream that only the first worker may have begun."""
        if (batch := next(stream, END)) is not END:
            return chain([batch], stream)
        now = self.state.generators()
        self.state.set_generators(first)
        stream = iter(loader)
        for _ in islice(stream, taken):
            pass
        self.state.set_generators(now)
        return stream

    def in_turns(self, loader: DataLoader[Any], keys: Iterator[Key]) -> Iterator[ShardedBatch]:
        draws: bool | None = None  # It is None until the first batch has shown it.
        while not self.takes_whole():
            turns = list(islice(keys, engine.size() if draws is False else 1))
            if not turns:
                return
            if draws is not False:
                self.before_batch()
                indices = turns[0][1]
                load = functools.partial(fetch, loader, indices)
                sharded, has_drawn = self.load_in_first(load, len(indices))
                draws = draws or has_drawn
                yield sharded
                continue
            own = self.load_ahead(loader, turns[engine.rank() :][:1])
            for owner, (_, indices) in enumerate(turns):
                self.before_batch()
                sharded, _ = self.send(own, len(indices), None, owner)
                if draws := sum(sharded.shares) == 0:
                    keys = chain(turns[owner:], keys)
                    break
                yield sharded
        yield from self.in_every_worker((fetch(loader, indices) for _, indices in keys), 0)

    def load_ahead(self, loader: DataLoader[Any], keys: list[Key]) -> Any:
        """Returns the batch, or None if it needs numbers that are not due yet."""
        before = self.state.generators()
        batch, drawn = self.drawing(lambda: fetch(loader, keys[0][1]) if keys else None)
        if drawn is None:
            return batch
        self.state.set_generators(before)
        return None

    def by_processes(
        self, loader: DataLoader[Any], keys: Iterator[Key], seed: int
    ) -> Iterator[ShardedBatch]:
        def start(own: Iterator[Key]) -> Iterator[Any]:
            return iter(
                like_loader(
                    loader,
                    SeededBatches(loader, seed),
                    batch_size=None,
                    sampler=own,
                    collate_fn=as_it_is,
                )
            )

        keys, ahead = tee(keys)
        rank, size = engine.rank(), engine.size()
        loaded = start(key for key in ahead if key[0] % size == rank)
        for number, indices in keys:
            if self.takes_whole():
                yield from self.in_every_worker(start(chain([(number, indices)], keys)), 0)
                return
            self.before_batch()
            own = next(loaded) if number % size == rank else None
            yield self.send(own, len(indices), None, number % size)[0]


def as_it_is(batch: Any) -> Any:
    return batch
