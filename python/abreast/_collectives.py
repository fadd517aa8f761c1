"""Plain collectives, for the metrics of a custom loop. Every worker must make the same calls."""

from typing import Literal, TypeVar

import torch

from abreast import _program
from abreast._native import engine
from abreast.errors import InputError

Number = TypeVar("Number", int, float, torch.Tensor)


def rank() -> int:
    """This worker's place among those that are training; 0 outside a custom loop's script."""
    return engine.rank() if _program.is_worker else 0


def size() -> int:
    return engine.size() if _program.is_worker else 1


def all_gather(value: Number) -> list[Number]:
    """Every worker's value, by rank. Tensors may differ in their first size."""
    if not _program.is_worker:
        return [value]
    if isinstance(value, torch.Tensor):
        return engine.gather(value)
    parts = engine.gather(torch.tensor(value, dtype=torch.float64))
    return [type(value)(part.item()) for part in parts]


def all_reduce(value: Number, op: Literal["sum", "min", "max"] = "sum") -> Number:
    """There is no mean, because the workers' shares differ: divide a sum by a summed count."""
    if op not in ("sum", "min", "max"):
        raise InputError(f"op must be 'sum', 'min' or 'max', not {op!r}")
    reduce = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}[op]
    if isinstance(value, torch.Tensor):
        return reduce(torch.stack(all_gather(value)), 0)  # type: ignore[no-any-return,operator]
    # One worker's 0 may be an int where another's sum is a float.
    rows = torch.stack(
        all_gather(torch.tensor([value, isinstance(value, int)], dtype=torch.float64))
    )
    result = float(reduce(rows[:, 0], 0))  # type: ignore[operator]
    return round(result) if rows[:, 1].all() else result  # type: ignore[return-value]


def broadcast(value: Number, root: int = 0) -> Number:
    if not 0 <= root < size():
        raise InputError(f"root must be from 0 to {size() - 1}, not {root}")
    return all_gather(value)[root]


def barrier() -> None:
    all_gather(0)
