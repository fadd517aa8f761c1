"""Python's kinds of data set, as a worker reads them."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from abreast import _data, _random, _trees
from abreast._native import engine
from abreast.errors import InputError

Batch = tuple[list[torch.Tensor], list[torch.Tensor], list[torch.Tensor]]
COUNTING_SECONDS = 30
MOST_COUNTED = 10**6


@dataclass
class Nesting:
    """How the data nests a model's inputs and labels."""

    inputs: Any = _trees.SLOT
    labels: Any = None
    input_names: Sequence[str] | None = None  # these two are a Keras model's
    output_names: Sequence[str] | None = None

    def flatten(self, batch: Any) -> Batch:
        x, y, weights = _trees.unpack(batch)
        x = _trees.in_order(x, self.input_names)
        y, weights = (_trees.in_order(tree, self.output_names) for tree in (y, weights))
        self.inputs, self.labels = _trees.outline(x), _trees.outline(y)
        inputs, labels, each = ([t.cpu() for t in _trees.tensors(tree)] for tree in (x, y, weights))
        return inputs, labels, each


class Seeded(torch.utils.data.Dataset[Any]):
    """Takes (index, seed), so that augmentation does not depend on which worker does it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, key: tuple[Any, int]) -> Any:
        _random.seed_all(key[1])
        return self.dataset[key[0]]


def by_sample(dataset: Any, nesting: Nesting) -> engine.Source:
    if len(dataset) == 0:
        raise InputError("the data set has no samples")
    seeded = Seeded(dataset)

    def fetch(indices: list[int], seeds: list[int]) -> Batch:
        if type(dataset) is torch.utils.data.TensorDataset:
            return nesting.flatten(dataset[torch.tensor(indices)])
        samples = [seeded[key] for key in zip(indices, seeds, strict=True)]
        return nesting.flatten(torch.utils.data.default_collate(samples))

    return engine.Source.by_sample(len(dataset), fetch)


class IndexedBatches:
    """A Keras PyDataset."""

    def __init__(self, dataset: Any, shuffles: bool) -> None:
        self.dataset = dataset
        self.shuffles = shuffles
        self.count = len(dataset)
        self.epoch = -1
        self.order = np.arange(self.count)

    def __call__(self, epoch: int, index: int) -> Any:
        while self.epoch < epoch:
            _random.seed_all(_random.mixed(engine.seed(), "epoch", self.epoch))
            if self.epoch >= 0:
                self.dataset.on_epoch_end()
            self.dataset.on_epoch_begin()
            self.epoch += 1
            if self.shuffles:
                self.order = np.random.permutation(self.count)
        _random.seed_all(_random.mixed(engine.seed(), epoch, index))
        return self.dataset[int(self.order[index])]


@dataclass(frozen=True)
class Length:
    """Of an iterable of batches."""

    option: str  # that gives it
    given: int | None = None
    most: int | None = None  # that the job will take


class Stream:
    """A function that returns an iterable of batches, or one that can be iterated again."""

    def __init__(self, source: Any, length: Length) -> None:
        self.source = source
        self.iterator: Iterator[Any] = iter(())
        self.position = (-1, 0)
        self.count = length.given or self.measure(length)
        self.is_cut = self.count in (length.given, length.most)

    def make(self, epoch: int) -> Any:
        seed = _random.mixed(engine.seed(), "epoch", epoch)
        _random.seed_all(seed)
        if tensorflow := sys.modules.get("tensorflow"):
            tensorflow.random.set_seed(seed % 2**31)
        return self.source() if callable(self.source) else self.source

    def measure(self, length: Length) -> int:
        batches = self.make(0)
        try:
            count = len(batches)
        except TypeError:
            count, deadline = 0, time.monotonic() + COUNTING_SECONDS
            for _ in islice(batches, length.most):
                count += 1
                engine.tick()
                if length.most is None and (count > MOST_COUNTED or time.monotonic() > deadline):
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
            # What a generator draws must not depend on what the model has.
            _random.seed_all(_random.mixed(engine.seed(), epoch, taken))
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


def open_source(source: Any, nesting: Nesting, shuffles: bool, length: Length) -> engine.Source:
    if _data.is_by_sample(source):
        return by_sample(source, nesting)
    batches = (
        IndexedBatches(source, shuffles) if _data.is_batched(source) else Stream(source, length)
    )
    return engine.Source.by_batch(batches.count, lambda *place: nesting.flatten(batches(*place)))
