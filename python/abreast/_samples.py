"""A few samples of a job's data, read in the user's own process, which is left as it was."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from abreast import _data, _random, _trees
from abreast._state import State

FEW = 4


def read(source: Any, positions: Sequence[float]) -> list[Any]:
    """Samples or batches at these fractions of its length. A stream gives its first batch."""
    collate = default_collate
    if isinstance(source, DataLoader) and _data.is_by_sample(source.dataset):
        source, collate = source.dataset, source.collate_fn if source.batch_sampler else collate
    with _random.set_aside(), State(lambda: {"data": source}).preserved():
        _random.seed_all(0)
        if not (_data.is_by_sample(source) or _data.is_batched(source)):
            return [next(iter(source() if callable(source) else source))]
        indices = dict.fromkeys(int(position * len(source)) for position in positions)
        items = [source[index] for index in indices]
        return items if _data.is_batched(source) else [collate(items)]


def spread_over(source: Any) -> list[Any]:
    """Nothing if it cannot be read here: if that is a fault, the workers will show it."""
    count = 2 if _data.is_batched(source) else 16
    try:
        return read(source, [index / count for index in range(count)])
    except Exception:
        return []


def first_batch(source: Any, arrays: tuple[Any, Any, Any]) -> Any:
    """Of the source, or else of the inputs, labels and weights. None if there is none to be had."""

    def first_rows(leaf: Any) -> torch.Tensor:
        rows = (np.load(leaf, mmap_mode="r") if _data.is_path(leaf) else leaf)[:FEW]
        is_tensor = isinstance(rows, torch.Tensor)
        return rows.detach().cpu().clone() if is_tensor else _trees.as_tensor(np.array(rows))

    try:
        if source is not None:
            arrays = _trees.unpack(
                read(source, [0] if _data.is_batched(source) else [0, 0.25, 0.5, 0.75])[0]
            )
        return None if arrays[0] is None else _trees.map_batch(first_rows, arrays)
    except Exception:  # as for paths of other files than .npy
        return None
