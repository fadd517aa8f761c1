"""Converts state to and from the bytes that checkpoints and messages hold."""

import io
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree


def to_bytes(state: Any) -> bytes:
    file = io.BytesIO()
    torch.save(pytree.tree_map_only(np.generic, lambda number: number.item(), state), file)
    return file.getvalue()


def from_bytes(data: bytes, device: str = "cpu") -> Any:
    """Loads state without running code. Tensors that were on a GPU go to `device`."""

    def location(storage: Any, origin: str) -> Any:
        return storage if "cpu" in (origin, device) else storage.to(device=torch.device(device))

    return torch.load(io.BytesIO(data), map_location=location, weights_only=True)
