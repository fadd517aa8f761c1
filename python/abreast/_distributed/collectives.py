"""Collectives for the metrics of a custom loop. Every worker must make the same calls."""

import io
from typing import Any, Literal, TypeVar

import torch

from abreast._distributed import launch
from abreast._native import engine
from abreast.errors import InputError

Number = TypeVar("Number", int, float, torch.Tensor)


def rank() -> int:
    """Returns this worker's rank among those that are training, or 0 outside a custom loop."""
    return engine.rank() if launch.is_worker else 0


def size() -> int:
    return engine.size() if launch.is_worker else 1


class Gather(torch.autograd.Function):
    """A differentiable all-gather.

    Every worker's loss may depend on every part, so the gradient of a part is summed over workers.
    """

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.shape = tensor.shape
        return tuple(part.clone() for part in engine.gather(tensor))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        sizes = [gradient.numel() for gradient in gradients]
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
        gathered = engine.gather(flat)
        local = torch.stack([torch.split(each, sizes)[rank()] for each in gathered]).sum(0)
        return local.view(context.shape)


def all_gather(value: Number) -> list[Number]:
    """Returns every worker's value, in rank order.

    Tensors may differ in their first dimension, and gradients flow through them. Of a tensor that
    has the whole batch's rows, each worker's value is the rows that it holds.
    """
    if not launch.is_worker:
        return [value]
    if isinstance(value, torch.Tensor):
        if (axis := engine.sharded_axis(value)) is not None:
            sizes = engine.shard_sizes(value)
            return list(torch.split(engine.gather_differentiably(value), sizes, axis))
        value = engine.gather_differentiably(value)
        is_traced = value.requires_grad and torch.is_grad_enabled()
        return list(Gather.apply(value)) if is_traced else engine.gather(value)
    parts = engine.gather(torch.tensor(value, dtype=torch.float64))
    return [type(value)(part.item()) for part in parts]


def all_reduce(value: Number, op: Literal["sum", "min", "max"] = "sum") -> Number:
    """Reduces a value over all workers.

    There is no mean, because the workers' shares differ in size. Divide a sum by a summed count.
    """
    if op not in ("sum", "min", "max"):
        raise InputError(f"op must be 'sum', 'min' or 'max', not {op!r}")
    reduce = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}[op]
    if isinstance(value, torch.Tensor):
        if launch.is_worker and engine.sharded_axis(value) is not None:
            raise InputError(
                "all_reduce was given a tensor that is the whole batch's already",
                "use the tensor as it is",
            )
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


def broadcast_object(value: Any) -> Any:
    """Returns the first worker's value, which may be anything that can be pickled."""
    if size() == 1:
        return value
    parts = []
    if rank() == 0:
        torch.save(value, file := io.BytesIO())
        parts = [torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)] * size()
    message = engine.scatter(parts, 0)
    return torch.load(io.BytesIO(message.numpy().data), weights_only=False) if rank() else value


def barrier() -> None:
    all_gather(0)
