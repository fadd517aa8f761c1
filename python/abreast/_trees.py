"""Batches as users nest them, and as the flat lists of tensors that the engine takes."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from abreast.errors import InputError

SLOT = ...  # a leaf's place in an outline


def fields_of(value: Any) -> dict[str, Any] | None:
    """The attributes of a batch of the user's own class, which is an object that holds arrays."""
    if hasattr(value, "__array__") or isinstance(value, type) or callable(value):
        return None
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        fields = dict(getattr(value, "__dict__", {}))
    holds_arrays = any(
        x is SLOT or hasattr(x, "__array__") or (dataclasses.is_dataclass(x) and fields_of(x))
        for x in leaves(fields)
    )
    return fields if holds_arrays else None


def parts_of(tree: Any) -> Iterable[Any] | None:
    """None for anything but a mapping, or a list or tuple of other things than numbers."""
    if isinstance(tree, Mapping):
        return tree.values()
    is_sequence = isinstance(tree, list | tuple) and not (tree and isinstance(tree[0], int | float))
    return tree if is_sequence else None


def with_parts(tree: Any, parts: list[Any]) -> Any:
    """Another of its class, with the same keys and attributes."""
    if isinstance(tree, list | tuple):
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    if not isinstance(tree, Mapping):
        rebuilt = copy.copy(tree)
        for name, part in zip(fields_of(tree) or {}, parts, strict=True):
            object.__setattr__(rebuilt, name, part)  # even if it is frozen
        return rebuilt
    entries = dict(zip(tree, parts, strict=True))
    if isinstance(tree, dict | UserDict):
        rebuilt = copy.copy(tree)
    elif isinstance(tree, MutableMapping) and all(tree[key] is tree[key] for key in tree):
        # Its shallow copy would share the dictionary inside it with the original.
        rebuilt = copy.deepcopy(tree, {id(part): part for part in tree.values()})
    else:  # it cannot be written to, or only stands for a file
        return entries
    for key, part in entries.items():
        rebuilt[key] = part
    return rebuilt


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if (parts := parts_of(tree)) is not None:
        return with_parts(tree, [map_leaves(function, part) for part in parts])
    return None if tree is None else function(tree)


def leaves(tree: Any) -> list[Any]:
    if (parts := parts_of(tree)) is not None:
        return [leaf for part in parts for leaf in leaves(part)]
    return [] if tree is None else [tree]


def map_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    """As map_leaves, but into objects of the user's own class too."""

    def visit(leaf: Any) -> Any:
        if (fields := fields_of(leaf)) is None:
            return function(leaf)
        return with_parts(leaf, [map_batch(function, part) for part in fields.values()])

    return map_leaves(visit, batch)


def batch_leaves(batch: Any) -> list[Any]:
    found: list[Any] = []
    for leaf in leaves(batch):
        fields = fields_of(leaf)
        found += [leaf] if fields is None else batch_leaves(fields)
    return found


def outline(batch: Any) -> Any:
    """Its nesting alone."""
    return map_batch(lambda _: SLOT, batch)


def filled(nesting: Any, values: Sequence[Any]) -> Any:
    remaining = iter(values)
    return map_batch(lambda _: next(remaining), nesting)


def as_tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise InputError(f"a batch may hold only numbers, and this has {value!r:.60}")
        value = torch.from_numpy(array if array.flags.writeable else array.copy())
    tensor: torch.Tensor = value
    return tensor


def tensors(tree: Any) -> list[torch.Tensor]:
    return [as_tensor(leaf) for leaf in batch_leaves(tree)]


def unpack(batch: Any) -> tuple[Any, Any, Any]:
    """Inputs, labels and sample weights, as Keras reads a batch."""
    if not isinstance(batch, tuple | list):
        return batch, None, None
    if not 1 <= len(batch) <= 3:
        raise InputError(f"a batch must be x, (x, y) or (x, y, weights), not {len(batch)} things")
    x, y, weights = (*batch, None, None)[:3]
    return x, y, weights


def in_order(tree: Any, names: Sequence[str] | None) -> Any:
    """A Keras model takes a dictionary's entries in its own order."""
    if not isinstance(tree, Mapping) or names is None:
        return tree
    if missing := [name for name in names if name not in tree]:
        raise InputError(f"the data has nothing for '{missing[0]}', but has {list(tree)}")
    return [tree[name] for name in names]
