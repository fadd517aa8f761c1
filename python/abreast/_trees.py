"""Batches as users nest them, and as the flat lists of tensors that the engine takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from abreast.errors import InputError


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if tree is None:
        return None
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple) and not (tree and isinstance(tree[0], int | float)):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def outline(tree: Any) -> Any:
    """Its nesting alone."""
    return map_leaves(lambda _: "", tree)


def filled(nesting: Any, values: Sequence[Any]) -> Any:
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), nesting)


def as_tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise InputError(f"a batch may hold only numbers, and this has {value!r:.60}")
        value = torch.from_numpy(array if array.flags.writeable else array.copy())
    tensor: torch.Tensor = value.float() if value.dtype == torch.float64 else value
    return tensor


def tensors(tree: Any) -> list[torch.Tensor]:
    return [as_tensor(leaf) for leaf in leaves(tree)]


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
