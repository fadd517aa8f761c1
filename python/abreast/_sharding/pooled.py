"""Lets a script copy and save pooled tensors, which are the weights that no device holds whole.

A whole copy is a temporary file that the workers map, so no process needs the memory for it. Making
one is a collective.
"""

import functools
import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from abreast._native import engine
from abreast._utils.instances import instances_of
from abreast.errors import InputError


class HostCopies:
    def __init__(self) -> None:
        self.weights: set[int] = set()  # These are the numbers of the model's pooled storages.
        self.kept: dict[int, Tensor] = {}  # These are whole storages, by their numbers.

    @property
    def are_needed(self) -> bool:
        return bool(self.weights)

    def is_of_weight(self, tensor: Tensor) -> bool:
        return engine.is_pooled(tensor) and engine.pooled_number(tensor) in self.weights

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Replaces the kept copies with those of any pooled tensors among these."""
        self.kept = {}
        for tensor in filter(engine.is_pooled, tensors):
            if (number := engine.pooled_number(tensor)) not in self.kept:
                self.kept[number] = engine.copy_storage_to_host(tensor)

    @contextmanager
    def keeping(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        outer = self.kept
        try:
            self.keep(tensors)
            yield
        finally:
            self.kept = outer

    def has(self, tensor: Tensor) -> bool:
        return engine.is_pooled(tensor) and engine.pooled_number(tensor) in self.kept

    def of(self, tensor: Tensor) -> Tensor:
        """Returns a CPU copy of a pooled tensor, and any other tensor as it is."""
        if not engine.is_pooled(tensor):
            return tensor
        copy = self.kept.get(engine.pooled_number(tensor))
        copy = engine.copy_storage_to_host(tensor) if copy is None else copy
        return engine.view_of_copy(tensor, copy).requires_grad_(tensor.requires_grad)


host_copies = HostCopies()


def pickled_tensors(value: Any, module: Any) -> list[Tensor]:
    found = []

    class Finder(module.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> int | None:
            if isinstance(part, Tensor):
                found.append(part)
            return 0 if isinstance(part, Tensor) or torch.is_storage(part) else None

    Finder(io.BytesIO()).dump(value)
    return found


def gathering_for_pickle(save: Callable[..., None]) -> Callable[..., None]:
    """Wraps torch.save, so that all workers gather the tensors before any one of them writes."""

    @functools.wraps(save)
    def call(obj: Any, *arguments: Any, **keywords: Any) -> None:
        module = keywords.get("pickle_module", pickle)
        with host_copies.keeping(pickled_tensors(obj, module) if host_copies.are_needed else ()):
            save(obj, *arguments, **keywords)

    return staticmethod(call)


def gathering_for_safetensors(save: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(save)
    def call(tensors: Mapping[str, Tensor], *arguments: Any, **keywords: Any) -> None:
        with host_copies.keeping(tensors.values()):
            save({name: host_copies.of(x) for name, x in tensors.items()}, *arguments, **keywords)

    return staticmethod(call)


def install() -> None:
    """Makes pickling and deepcopy() work on pooled tensors, which they would read as memory."""
    reduce, deepcopy = Tensor.__reduce_ex__, Tensor.__deepcopy__

    def reduce_whole(tensor: Tensor, protocol: int) -> Any:
        return reduce(host_copies.of(tensor), protocol)  # type: ignore[no-untyped-call]

    def copy_shards(tensor: Tensor, memo: dict[int, Any]) -> Any:
        if not engine.is_pooled(tensor) or not tensor.is_leaf:
            return deepcopy(tensor, memo)  # type: ignore[no-untyped-call]
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    Tensor.__reduce_ex__ = reduce_whole  # type: ignore[method-assign]
    Tensor.__deepcopy__ = copy_shards  # type: ignore[method-assign]


class Survivors:
    """Keeps the process's pooled tensors usable after the other workers have left."""

    def __init__(self, saved: Collection[Tensor], dropped: Collection[Tensor]) -> None:
        """Copies all but the `saved` weights and the `dropped` gradients. It is a collective."""
        self.tensors: dict[int, list[Tensor]] = defaultdict(list)
        for found in filter(engine.is_pooled, instances_of(Tensor)):
            self.tensors[engine.pooled_number(found)].append(found)
        self.saved = {engine.pooled_number(x): x for x in saved if engine.is_pooled(x)}
        spared = {*self.saved, *map(engine.pooled_number, filter(engine.is_pooled, dropped))}
        # Each worker collects its garbage in its own time, and so may have some that others lack.
        lists = engine.gather(torch.tensor([0, *self.tensors], device="cpu"))
        common = set.intersection(*(set(numbers.tolist()[1:]) for numbers in lists))
        self.copies: dict[int, Tensor] = {}
        with suppress(InputError):  # A full disk must not cost the trained model.
            for number in sorted(common - spared):
                self.copies[number] = engine.copy_storage_to_host(self.tensors[number][0])

    def move_to_copies(self) -> None:
        """Must be called after the saved weights have been loaded back."""
        wholes = self.copies | {number: x.detach().view(-1) for number, x in self.saved.items()}
        for number, whole in wholes.items():
            for tensor in filter(engine.is_pooled, self.tensors[number]):
                if not tensor.is_inference():
                    tensor.data = engine.view_of_copy(tensor, whole)
