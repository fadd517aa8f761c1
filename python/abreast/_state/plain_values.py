"""Fingerprints, encodes and restores plain values: numbers, tensors, RNGs and their containers."""

import io
import math
import pickle
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from abreast._native import engine
from abreast._sharding.pooled import host_copies
from abreast.errors import InputError

SCALARS = (type(None), bool, int, float, complex, str, bytes)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
CONTAINERS = (list, tuple, set, deque, dict, OrderedDict, defaultdict, Counter)
PATHS = (PosixPath, PurePosixPath)
FACTORIES: dict[str, Any] = {x.__name__: x for x in (bool, int, float, str, *CONTAINERS)}
MAX_ITEMS = 10_000  # At most this many items of a container are inspected.
MAX_ELEMENTS = 2**20  # At most this many elements of an array are read to detect a change.


@dataclass
class LostFactory:
    """Replaces the factory function of a restored defaultdict, since a checkpoint holds no code."""

    name: str = "a defaultdict"

    def __call__(self) -> NoReturn:
        raise InputError(
            f"{self.name} cannot be restored: it was made during training, with a function for its "
            "default values",
            "make it before training begins, or give it a type such as float or list",
        )


def has_user_factory(value: Any) -> bool:
    return isinstance(value, defaultdict) and value.default_factory not in FACTORIES.values()


def is_variable(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("keras"), "Variable", ()))


def is_library_iterator(value: Any) -> bool:
    """Returns whether this is a library's iterator.

    A user's iterator is saved by its attributes, and a file is not saved.
    """
    modules = ("builtins", "itertools", "torch.utils.data.dataloader")
    return type(value).__module__ in modules and isinstance(value, Iterator)


def is_container(value: Any) -> bool:
    is_tracked = type(value).__module__ == "keras.src.utils.tracking"
    return type(value) in CONTAINERS or (is_tracked and isinstance(value, CONTAINERS))


def some_items(container: Any) -> list[Any]:
    items = container.items() if isinstance(container, dict) else container
    return list(islice(items, 0, None, len(container) // MAX_ITEMS + 1))


def is_plain(value: Any, hidden: Collection[int] = (), depth: int = 0) -> bool:
    """Returns whether encode() can store the value.

    Objects whose ids are in `hidden` are not plain.
    """
    if type(value) in SCALARS or type(value) in PATHS or isinstance(value, np.number | np.bool_):
        return True
    if id(value) in hidden:
        return False
    if isinstance(value, Tensor):
        is_at_hand = engine.is_whole(value) or host_copies.has(value)
        return value.layout == torch.strided and not value.is_meta and is_at_hand
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and not isinstance(value, np.memmap)
    if is_container(value):
        return depth < 8 and all(is_plain(x, hidden, depth + 1) for x in some_items(value))
    return is_variable(value) or (depth == 0 and is_generator(value))


def sharded_tensors(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """Yields the tensors in a value of which this worker has only a part."""
    if isinstance(value, Tensor) and not engine.is_whole(value):
        yield value
    elif is_container(value) and depth <= 8:
        for item in value.values() if isinstance(value, dict) else value:
            yield from () if type(item) in SCALARS else sharded_tensors(item, depth + 1)


def is_generator(value: Any) -> bool:
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


def element_count(value: Any) -> int:
    return math.prod(getattr(value, "shape", ()))


def can_only_be_overwritten(value: Any) -> bool:
    """Returns whether the value must be updated in place, because a copy cannot replace it."""
    is_weight = is_variable(value) or isinstance(value, torch.nn.Parameter)
    return is_weight or is_generator(value) or has_user_factory(value)


def as_array(value: Any) -> Any:
    """Returns a Keras variable as a tensor or an array, and a pooled tensor's copy."""
    if not is_variable(value):
        return host_copies.of(value) if isinstance(value, Tensor) else value
    return value.value if isinstance(value.value, Tensor) else value.numpy()


def digest(array: Any, limit: int = sys.maxsize) -> str:
    """Returns a checksum of every element, or of about `limit` evenly spaced elements."""
    array = as_array(array)
    stride = element_count(array) // limit + 1
    if isinstance(array, Tensor):
        flat = (
            array.detach().reshape(-1)[::stride].cpu().clone(memory_format=torch.contiguous_format)
        )
        return engine.digest(flat.view(torch.uint8).numpy())
    return engine.digest(np.ascontiguousarray(np.reshape(array, -1)[::stride]))


def signature(value: Any) -> Any:
    """Returns a small summary that changes whenever the value does."""
    if is_generator(value):
        return signature(encode(value))
    if is_container(value):
        signatures = [signature(item) for item in some_items(value)]
        return len(value), engine.digest(repr(signatures).encode())
    if isinstance(value, Tensor | np.ndarray) or is_variable(value):
        is_sampled = isinstance(value, Tensor) and value.numel() > MAX_ELEMENTS
        writes = value._version if is_sampled and not value.is_inference() else 0
        return tuple(value.shape), digest(value, MAX_ELEMENTS), writes
    return repr(value)


def encode(value: Any) -> Any:
    """Returns a copy that `torch.load` can read with weights_only=True."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor):
        if engine.is_pooled(value):
            return "pooled", as_array(value).detach(), value.is_cuda
        return value.detach().clone()
    if isinstance(value, np.ndarray) or is_variable(value):
        return "array", torch.from_numpy(np.array(value.numpy() if is_variable(value) else value))
    if is_generator(value):
        return "generator", encode(generator_state(value))
    if type(value) in PATHS:
        return "Path" if isinstance(value, Path) else "PurePath", str(value)
    if isinstance(value, dict):
        items = [encode(item) for item in value.items()]
        if isinstance(value, defaultdict) and (factory := value.default_factory):
            return "defaultdict", items, None if has_user_factory(value) else factory.__name__
        return type(value).__name__ if type(value) in (OrderedDict, Counter) else "dict", items
    if isinstance(value, deque):
        return "deque", [encode(item) for item in value], value.maxlen
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind.__name__, [encode(item) for item in value]
    raise TypeError(f"a {type(value).__name__} is no plain value")


def decode(data: Any) -> Any:
    if not isinstance(data, tuple):
        return data.clone() if isinstance(data, Tensor) else data
    kind, content, *rest = data
    if kind == "array":
        return content.numpy().copy()
    if kind == "pooled":
        return content.cuda() if rest[0] and torch.cuda.is_available() else content
    if kind == "generator":
        return decode(content)
    if kind in ("Path", "PurePath"):
        return Path(content) if kind == "Path" else PurePosixPath(content)
    items = [decode(item) for item in content]
    if kind == "defaultdict":
        return defaultdict(FACTORIES.get(rest[0], LostFactory()), items)
    return Counter(dict(items)) if kind == "Counter" else FACTORIES[kind](items, *rest)


def generator_bytes(states: Any) -> bytes:
    """Returns bytes by which two records of generators' states can be compared quickly."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True
    pickler.dispatch_table = {Tensor: lambda x: (bytes, (x.numpy().tobytes(),))}
    pickler.dump(states)
    return file.getvalue()


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def overwrite(old: Any, new: Any) -> Any:
    """Writes the decoded value into `old` in place if possible, so that all references see it.

    Returns the object to use from now on.
    """
    if is_generator(old):
        set_generator_state(old, new)
    elif is_variable(old):
        old.assign(new)
    elif isinstance(old, Tensor) and isinstance(new, Tensor):
        if (old.shape, old.dtype) != (new.shape, new.dtype) or old.grad_fn is not None:
            return new.to(old.device)
        # A plain tensor may not be writable.
        if engine.is_pooled(old) or not torch.equal(old, new.to(old.device)):
            old.data.copy_(new)
    elif isinstance(old, np.ndarray) and np.shape(new) == old.shape and old.flags.writeable:
        old[...] = new
    elif isinstance(old, dict) and isinstance(new, dict):
        entries = {key: overwrite(old.get(key), item) for key, item in new.items()}
        old.clear()
        for key, item in entries.items():
            old[key] = item
    elif isinstance(old, list) and isinstance(new, list):
        old[:] = list(map(overwrite, old, new)) if len(old) == len(new) else new
    elif isinstance(old, set | deque) and isinstance(new, type(old)):
        old.clear()
        (old.update if isinstance(old, set) else old.extend)(new)
    else:
        return new
    return old
