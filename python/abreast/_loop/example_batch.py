"""Converts a loop's example batch to tensors and plain values that a checkpoint can hold.

After a restart, the loop is planned with this batch before the script supplies one. The model may
depend on the batch's class, so the class is stored by name. Loading it imports nothing and calls no
constructor.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from torch.utils import _pytree as pytree

from abreast._utils import nested
from abreast.errors import InputError

CLASS = "abreast class"


def to_plain(batch: Any) -> Any:
    if isinstance(batch, Mapping):  # A model takes a mapping as keyword arguments.
        return {key: to_plain(part) for key, part in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(map(to_plain, batch))
    parts = tuple(batch) if isinstance(batch, tuple) else nested.fields_of(batch)
    if parts is None:
        return batch
    return {CLASS: (type(batch).__module__, type(batch).__qualname__), "parts": to_plain(parts)}


def from_plain(stored: Any) -> Any:
    def is_object(part: Any) -> bool:
        return isinstance(part, dict) and CLASS in part

    return pytree.tree_map(lambda x: rebuild(x) if is_object(x) else x, stored, is_leaf=is_object)


def rebuild(stored: dict[str, Any]) -> Any:
    kind, parts = find_class(*stored[CLASS]), from_plain(stored["parts"])
    if isinstance(parts, tuple):
        return tuple.__new__(kind, parts)
    batch = object.__new__(kind)
    for name, part in parts.items():
        object.__setattr__(batch, name, part)
    return batch


def find_class(module: str, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        raise InputError(
            f"the checkpoint's batches are of the class {module}.{name}, which cannot be found",
            "define it at the top level of a module, and import that before the loop",
        ) from None
