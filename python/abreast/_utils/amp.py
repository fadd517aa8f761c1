"""Supports a script's own torch.autocast and GradScaler."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

UNSCALED = "_abreast_unscaled"
PRECISIONS: dict[torch.dtype | None, str] = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def autocast_type(device_type: str) -> torch.dtype | None:
    """Returns the dtype of the enclosing torch.autocast, if there is one."""
    is_on = torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def precision_around(model: torch.nn.Module) -> str | None:
    """Returns the enclosing autocast as a precision option.

    A CPU autocast does not apply to a model on a GPU.
    """
    is_on_gpu = any(tensor.is_cuda for tensor in model.parameters())
    dtype = autocast_type("cuda") or (None if is_on_gpu else autocast_type("cpu"))
    return PRECISIONS.get(dtype)


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Autocasts to `dtype`, if any. The cache is off, since it would keep stale weights."""
    return torch.autocast(device.type, dtype, cache_enabled=False) if dtype else nullcontext()


def watch_scalers() -> None:
    """Makes GradScaler.scale() record the unscaled loss, which is what the history shows."""
    plain = GradScaler.scale

    @functools.wraps(plain)
    def scale(scaler: GradScaler, outputs: Any) -> Any:
        if isinstance(outputs, tuple):
            return tuple(scale(scaler, item) for item in outputs)
        scaled = plain(scaler, outputs)
        if isinstance(scaled, Tensor) and scaled is not outputs:
            vars(scaled)[UNSCALED] = outputs, scaler
        return scaled

    GradScaler.scale = scale  # type: ignore[assignment,method-assign]


def unscaled(loss: Any) -> tuple[Any, GradScaler | None]:
    """Returns a loss, or a (total, count) pair, as it was before scaling, and its scaler."""
    if isinstance(loss, tuple) and loss:
        parts, scalers = zip(*map(unscaled, loss), strict=True)
        return parts, scalers[0]
    found: tuple[Any, GradScaler | None] = getattr(loss, UNSCALED, (loss, None))
    return found
