"""Lets Python's own ways of reading a tensor work on one that lies on several workers."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from abreast._installation import PACKAGE_FOLDER
from abreast._native import engine
from abreast._sharding import pooled
from abreast._utils.instances import instances_of

# These read a tensor's memory without going through an operator.
READERS = ("__dlpack__", "apply_", "const_data_ptr", "data_ptr", "map2_", "map_", "numpy", "tolist")
# These take a tensor's type from its dispatch keys, and do not know ours.
MAKERS = ("new", "new_tensor")
FRAMEWORKS = (f"{PACKAGE_FOLDER}/", f"{Path(torch.__file__).parent}/")


def whole(tensor: Tensor) -> Tensor:
    """Returns a plain tensor with all the rows of a batch, for code that reads memory directly.

    Gradients flow through it. Every worker must make the same calls.
    """
    return engine.gather_differentiably(tensor)


def readable(value: Any, operation: str) -> Any:
    if not isinstance(value, Tensor) or engine.is_whole(value):
        return value
    if engine.is_pooled(value):
        return engine.lend(value)
    engine.whole(value, operation)
    return value


def gathering(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def read(tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
        return method(*(readable(x, method.__name__) for x in (tensor, *arguments)), **keywords)

    return read


def identifying(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps untyped_storage(), which libraries call on every weight to find those that are tied."""

    @functools.wraps(method)
    def storage_of(tensor: Tensor) -> Any:
        if not engine.is_pooled(tensor):
            return method(readable(tensor, method.__name__))
        storage = method(tensor)
        storage.data_ptr = functools.partial(engine.storage_address, storage._cdata)
        return storage

    return storage_of


def from_plain(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def make(tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
        return method(
            tensor.new_empty(0) if engine.is_sharded(tensor) else tensor, *arguments, **keywords
        )

    return make


def running_line() -> str:
    """Returns the innermost line that is neither PyTorch's nor Abreast's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(FRAMEWORKS):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


def install() -> None:
    """Prepares a worker's process."""
    for names, wrap in (
        (READERS, gathering),
        (["untyped_storage"], identifying),
        (MAKERS, from_plain),
    ):
        for name in filter(functools.partial(hasattr, Tensor), names):
            setattr(Tensor, name, wrap(getattr(Tensor, name)))
    pooled.install()
    engine.set_source_locator(running_line)


def gather_all() -> None:
    """Makes the process's tensors whole before some workers leave. It is a collective."""
    if engine.size() > 1:
        tensors = instances_of(Tensor)
        engine.make_whole_together([x for x in tensors if not engine.is_whole(x)], True)
