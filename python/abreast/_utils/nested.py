"""Converts between users' nested batches and the flat lists of tensors that the engine takes.

PyTorch's pytree does the traversal. It opens only registered types, and registering a user's class
would change how their own code treats it, so each container is wrapped in a Node as it is reached.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from abreast.errors import InputError

LEAF = ...  # This marks the place of a leaf in a structure.
PartsOf = Callable[[Any], Iterable[Any] | None]


@dataclasses.dataclass
class Node:
    """A container, with its parts and the function that finds theirs. None is an empty one."""

    container: Any
    parts: Iterable[Any]
    parts_of: PartsOf


def wrap(value: Any, parts_of: PartsOf) -> Any:
    parts = () if value is None else parts_of(value)
    return value if parts is None else Node(value, parts, parts_of)


def is_leaf(value: Any) -> bool:
    return type(value) is not Node


pytree.register_pytree_node(
    Node,
    lambda node: ([wrap(part, node.parts_of) for part in node.parts], node.container),
    lambda parts, container: None if container is None else with_parts(container, list(parts)),
)


def fields_of(value: Any) -> dict[str, Any] | None:
    """Returns the attributes of an object that holds arrays, or None for any other value."""
    if hasattr(value, "__array__") or isinstance(value, type) or callable(value):
        return None
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        fields = dict(getattr(value, "__dict__", {}))
    holds_arrays = any(
        x is LEAF or hasattr(x, "__array__") or (dataclasses.is_dataclass(x) and fields_of(x))
        for x in leaves(fields)
    )
    return fields if holds_arrays else None


def container_parts(tree: Any) -> Iterable[Any] | None:
    """Returns the values of a mapping, or the items of a non-numeric list or tuple, or None."""
    if isinstance(tree, Mapping):
        return tree.values()
    is_sequence = isinstance(tree, list | tuple) and not (tree and isinstance(tree[0], int | float))
    return tree if is_sequence else None


def with_parts(tree: Any, parts: list[Any]) -> Any:
    """Returns a container of the same class, with the same keys and attributes, and new parts."""
    if isinstance(tree, list | tuple):
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    if not isinstance(tree, Mapping):
        rebuilt = copy.copy(tree)
        for name, part in zip(fields_of(tree) or {}, parts, strict=True):
            object.__setattr__(rebuilt, name, part)  # This works on a frozen dataclass too.
        return rebuilt
    entries = dict(zip(tree, parts, strict=True))
    if isinstance(tree, dict | UserDict):
        rebuilt = copy.copy(tree)
    elif isinstance(tree, MutableMapping) and all(tree[key] is tree[key] for key in tree):
        # A shallow copy would share its inner dictionary with the original.
        rebuilt = copy.deepcopy(tree, {id(part): part for part in tree.values()})
    else:  # It is read-only, or is a view of a file.
        return entries
    for key, part in entries.items():
        rebuilt[key] = part
    return rebuilt


def batch_parts(batch: Any) -> Iterable[Any] | None:
    """Returns the parts of a container, or the fields of an object that holds arrays, or None."""
    if (parts := container_parts(batch)) is not None:
        return parts
    return None if (fields := fields_of(batch)) is None else fields.values()


def leaves(tree: Any, parts_of: PartsOf = container_parts) -> list[Any]:
    return pytree.tree_leaves(wrap(tree, parts_of), is_leaf)


def batch_leaves(batch: Any) -> list[Any]:
    return leaves(batch, batch_parts)


def map_batch(function: Callable[[Any], Any], batch: Any, parts_of: PartsOf = batch_parts) -> Any:
    values, spec = pytree.tree_flatten(wrap(batch, parts_of), is_leaf)
    return pytree.tree_unflatten(list(map(function, values)), spec)


def structure_of(batch: Any) -> Any:
    """Returns the batch with LEAF in place of each leaf."""
    return map_batch(lambda _: LEAF, batch)


def unflatten(nesting: Any, values: Sequence[Any]) -> Any:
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
    """Splits a batch into inputs, labels and sample weights, as Keras does."""
    if not isinstance(batch, tuple | list):
        return batch, None, None
    if not 1 <= len(batch) <= 3:
        raise InputError(f"a batch must be x, (x, y) or (x, y, weights), not {len(batch)} things")
    x, y, weights = (*batch, None, None)[:3]
    return x, y, weights


def in_order(tree: Any, names: Sequence[str] | None) -> Any:
    """Lists a dictionary's values in the order of a Keras model's inputs or outputs."""
    if not isinstance(tree, Mapping) or names is None:
        return tree
    if missing := [name for name in names if name not in tree]:
        raise InputError(f"the data has nothing for '{missing[0]}', but has {list(tree)}")
    return [tree[name] for name in names]
