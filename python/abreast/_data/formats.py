"""Classifies the data given to fit(). Arrays are saved as files, and other data is pickled."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from abreast._utils import nested
from abreast.errors import InputError


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or isinstance(value, list | tuple)


def is_in_arrays(x: Any) -> bool:
    return all(is_path(leaf) or is_array(leaf) for leaf in nested.leaves(x))


def is_batched(source: Any) -> bool:
    """Returns whether this is a Keras PyDataset, which returns whole batches by index."""
    return any(kind.__name__ == "PyDataset" for kind in type(source).__mro__)


def is_by_sample(source: Any) -> bool:
    indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return (
        indexed
        and not is_batched(source)
        and not isinstance(source, torch.utils.data.IterableDataset)
    )


def is_stream(source: Any) -> bool:
    return source is not None and not is_by_sample(source) and not is_batched(source)


def has_small_numbers(leaf: Any) -> bool:
    """Returns whether float32 can hold all of its integers exactly. For a file it returns False."""
    if isinstance(leaf, torch.Tensor):
        return leaf.is_floating_point() or has_small_numbers(leaf.numpy(force=True))
    array = np.asarray(leaf)
    if array.dtype.kind not in "iu":
        return not is_path(leaf)
    return bool(array.min(initial=0) > -(2**24) and array.max(initial=0) < 2**24)


def check_source(source: Any) -> None:
    if type(source).__module__.startswith("tensorflow") or hasattr(source, "__next__"):
        raise InputError(
            f"a {type(source).__name__} cannot go to the workers, which each need their own",
            "give a function that makes it: fit(model, lambda: make_batches(), ...)",
        )
    if not (
        callable(source)
        or is_by_sample(source)
        or hasattr(source, "__iter__")
        or is_batched(source)
    ):
        raise InputError(f"a {type(source).__name__} is no kind of data that fit() takes")


def describe(source: Any) -> str:
    """Returns a description that distinguishes the data and is the same in every run."""
    name = getattr(source, "__name__", type(source).__name__)
    return f"{name} of {len(source):,}" if is_by_sample(source) else name


def as_files(tree: Any, folder: Path, name: str, by_name: bool) -> list[str] | None:
    """Saves any arrays in `folder`, and returns the paths as values for an option such as --x."""
    if tree is None:
        return None
    keys = list(tree) if by_name and isinstance(tree, Mapping) else None
    values = []
    for index, leaf in enumerate(nested.leaves(tree)):
        if not is_path(leaf):
            if isinstance(leaf, torch.Tensor):
                leaf = (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
            array = np.asarray(leaf)
            if array.dtype.kind not in "biuf":
                raise InputError(f"{name} must hold numbers, not {array.dtype}")
            leaf = folder / (f"{name}.npy" if index == 0 else f"{name}-{index}.npy")
            np.save(leaf, array)
        values.append((f"{keys[index]}=" if keys else "") + os.fspath(leaf))
    return values
