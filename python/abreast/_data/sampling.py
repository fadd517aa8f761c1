"""Reads a few samples of a job's data in the user's process, without changing any state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from abreast._data import formats
from abreast._state import plain_values
from abreast._state.identity import Facts, describe, fingerprint
from abreast._state.tracker import StateTracker
from abreast._utils import nested, rng

CHECK_SAMPLES = 4


def read(source: Any, positions: Sequence[float]) -> list[Any]:
    """Returns samples or batches at these fractions of the length, or a stream's first batch."""
    collate = default_collate
    if isinstance(source, DataLoader) and formats.is_by_sample(source.dataset):
        source, collate = source.dataset, source.collate_fn if source.batch_sampler else collate
    with rng.fork(), StateTracker(lambda: {"data": source}).preserved():
        rng.seed_all(0)
        if not (formats.is_by_sample(source) or formats.is_batched(source)):
            return [next(iter(source() if callable(source) else source))]
        indices = dict.fromkeys(int(position * len(source)) for position in positions)
        items = [source[index] for index in indices]
        return items if formats.is_batched(source) else [collate(items)]


def spread_samples(source: Any) -> list[Any]:
    """Returns evenly spaced samples, or none if reading fails.

    The workers report any real error.
    """
    count = 2 if formats.is_batched(source) else 16
    try:
        return read(source, [index / count for index in range(count)])
    except Exception:
        return []


def first_batch(source: Any, arrays: tuple[Any, Any, Any]) -> Any:
    """Returns a few samples of `source`, or else of `arrays`.

    Returns None if they cannot be read.
    """

    def first_rows(leaf: Any) -> torch.Tensor:
        rows = (np.load(leaf, mmap_mode="r") if formats.is_path(leaf) else leaf)[:CHECK_SAMPLES]
        is_tensor = isinstance(rows, torch.Tensor)
        return rows.detach().cpu().clone() if is_tensor else nested.as_tensor(np.array(rows))

    try:
        if source is not None:
            arrays = nested.unpack(
                read(source, [0] if formats.is_batched(source) else [0, 0.25, 0.5, 0.75])[0]
            )
        return None if arrays[0] is None else nested.map_batch(first_rows, arrays)
    except Exception:  # Files other than .npy end up here, for example.
        return None


def describe_data(source: Any, name: str) -> Facts:
    """Describes the data by its attributes, and by some samples if those are deterministic."""
    first, second = (
        [
            (tuple(x.shape), plain_values.digest(x))
            for x in nested.batch_leaves(batch)
            if hasattr(x, "shape")
        ]
        for batch in (spread_samples(source), spread_samples(source))
    )
    samples = {f"a sample of {name}": f"content {fingerprint(first)}"} if first == second else {}
    return describe({name: source}) | samples
