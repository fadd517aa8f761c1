"""Passes data to a user's code in its original dtypes, unless that code fails on them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def default_cast(tensor: Tensor) -> Tensor:
    """Casts to the dtype that PyTorch's layers expect. Bytes are treated as pixels."""
    if tensor.is_floating_point() or tensor.dtype == torch.uint8:
        return tensor.float()
    return tensor if tensor.dtype == torch.bool else tensor.long()


def run_with_casts(
    run: Callable[[Sequence[Tensor]], Any], tensors: Sequence[Tensor]
) -> tuple[list[Tensor], Any]:
    """Calls `run`, casting as few tensors as possible. Returns the tensors used and the result."""
    try:
        return list(tensors), run(tensors)
    except RuntimeError:
        chosen = list(map(default_cast, tensors))
        converted = [i for i, tensor in enumerate(tensors) if tensor.dtype != chosen[i].dtype]
        if not converted:
            raise
    result = run(chosen)
    for index in converted if len(converted) > 1 else []:
        trial = [*chosen[:index], tensors[index], *chosen[index + 1 :]]
        try:
            chosen, result = trial, run(trial)
        except RuntimeError:
            continue
    return chosen, result


def describe_conversions(given: Sequence[Tensor], taken: Sequence[Tensor]) -> list[str]:
    return [
        f"{old.dtype} as {new.dtype}".replace("torch.", "")
        for old, new in zip(given, taken, strict=True)
        if old.dtype != new.dtype
    ]
