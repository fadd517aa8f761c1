"""Wraps datasets, PyDatasets and iterables of batches as data sources for the engine."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch

from abreast._data import formats
from abreast._native import engine
from abreast._utils import nested, rng
from abreast.errors import InputError

Batch = tuple[list[torch.Tensor], list[torch.Tensor], list[torch.Tensor]]
COUNTING_SECONDS = 30
MAX_COUNTED = 10**6


@dataclass
class BatchSpec:
    """Records how the data nests a model's inputs and labels."""

    inputs: Any = nested.LEAF
    labels: Any = None
    input_names: Sequence[str] | None = None  # Only Keras models have these two.
    output_names: Sequence[str] | None = None

    def flatten(self, batch: Any) -> Batch:
        x, y, weights = nested.unpack(batch)
        x = nested.in_order(x, self.input_names)
        y, weights = (nested.in_order(tree, self.output_names) for tree in (y, weights))
        self.inputs, self.labels = nested.structure_of(x), nested.structure_of(y)
        inputs, labels, each = ([t.cpu() for t in nested.tensors(tree)] for tree in (x, y, weights))
        return inputs, labels, each

    def nest(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, Any, Any]:
        """Undoes flatten(). Several samples' weights are nested as the labels are."""
        ends = list(accumulate(len(nested.batch_leaves(x)) for x in (self.inputs, self.labels)))
        x = nested.unflatten(self.inputs, tensors[: ends[0]])
        y = nested.unflatten(self.labels, tensors[ends[0] : ends[1]])
        weights = tensors[ends[1] :]
        is_nested = len(weights) > 1
        return (
            x,
            y,
            nested.unflatten(self.labels, weights) if is_nested else next(iter(weights), None),
        )


class SeededDataset(torch.utils.data.Dataset[Any]):
    """Is indexed by (index, seed), so that augmentation is the same on whichever worker it runs."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, key: tuple[Any, int]) -> Any:
        rng.seed_all(key[1])
        return self.dataset[key[0]]


def by_sample(dataset: Any, batch_spec: BatchSpec) -> engine.Source:
    if len(dataset) == 0:
        raise InputError("the data set has no samples")
    seeded = SeededDataset(dataset)

    def fetch(indices: list[int], seeds: list[int]) -> Batch:
        if type(dataset) is torch.utils.data.TensorDataset:
            return batch_spec.flatten(dataset[torch.tensor(indices)])
        samples = [seeded[key] for key in zip(indices, seeds, strict=True)]
        return batch_spec.flatten(torch.utils.data.default_collate(samples))

    return engine.Source.by_sample(len(dataset), fetch)


class IndexedBatches:
    """Reads a Keras PyDataset, which returns whole batches by index."""

    def __init__(self, dataset: Any, shuffles: bool) -> None:
        self.dataset = dataset
        self.shuffles = shuffles
        self.count = len(dataset)
        self.epoch = -1
        self.order = np.arange(self.count)

    def __call__(self, epoch: int, index: int) -> Any:
        while self.epoch < epoch:
            rng.seed_all(rng.derive_seed(engine.seed(), "epoch", self.epoch))
            if self.epoch >= 0:
                self.dataset.on_epoch_end()
            self.dataset.on_epoch_begin()
            self.epoch += 1
            if self.shuffles:
                self.order = np.random.permutation(self.count)
        rng.seed_all(rng.derive_seed(engine.seed(), epoch, index))
        return self.dataset[int(self.order[index])]


@dataclass(frozen=True)
class EpochLength:
    """Says how many batches of an iterable make an epoch."""

    option: str  # This is the name of the keyword argument that sets the length.
    given: int | None = None
    limit: int | None = None  # The job takes at most this many batches.


class BatchStream:
    """Reads a function that returns an iterable of batches, or a restartable iterable."""

    def __init__(self, source: Any, length: EpochLength) -> None:
        self.source = source
        self.iterator: Iterator[Any] = iter(())
        self.position = (-1, 0)
        self.count = length.given or self.measure(length)
        self.is_cut = self.count in (length.given, length.limit)

    def make(self, epoch: int) -> Any:
        seed = rng.derive_seed(engine.seed(), "epoch", epoch)
        rng.seed_all(seed)
        if tensorflow := sys.modules.get("tensorflow"):
            tensorflow.random.set_seed(seed % 2**31)
        return self.source() if callable(self.source) else self.source

    def measure(self, length: EpochLength) -> int:
        batches = self.make(0)
        try:
            count = len(batches)
        except TypeError:
            count, deadline = 0, time.monotonic() + COUNTING_SECONDS
            for _ in islice(batches, length.limit):
                count += 1
                engine.tick()
                if length.limit is None and (count > MAX_COUNTED or time.monotonic() > deadline):
                    raise InputError(
                        f"the data has given {count:,} batches, and may never end",
                        f"say how many make an epoch, with {length.option}=",
                    ) from None
        if count == 0:
            raise InputError("the data has no batches")
        return count

    def __call__(self, epoch: int, index: int) -> Any:
        if self.position[0] != epoch or self.position[1] > index:
            self.iterator, self.position = iter(self.make(epoch)), (epoch, 0)
        found: list[Any] = []
        for taken in range(self.position[1], index + 1):
            # The data's random numbers must not depend on how many the model has drawn.
            rng.seed_all(rng.derive_seed(engine.seed(), epoch, taken))
            found = list(islice(self.iterator, 1))
            engine.tick()
        self.position = (epoch, index + 1)
        is_last = index + 1 == self.count and not self.is_cut
        if not found or (is_last and list(islice(self.iterator, 1))):
            raise InputError(
                f"epoch {epoch + 1} of the data has {'more' if found else 'fewer'} than "
                f"{self.count} batches",
                "every epoch must have as many; steps_per_epoch= cuts them to one length",
            )
        return found[0]


def open_source(
    source: Any, batch_spec: BatchSpec, shuffles: bool, length: EpochLength
) -> engine.Source:
    if formats.is_by_sample(source):
        return by_sample(source, batch_spec)
    batches = (
        IndexedBatches(source, shuffles)
        if formats.is_batched(source)
        else BatchStream(source, length)
    )
    return engine.Source.by_batch(batches.count, lambda *place: batch_spec.flatten(batches(*place)))
