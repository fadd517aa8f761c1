"""Losses and metrics that are Python functions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from abreast import _trees
from abreast._module import ModuleModel
from abreast.errors import UserCodeError

Measured = tuple[Tensor, Tensor | None, bool]  # a value, its count, and whether it is a plain sum
SUM = 2  # as autograd notes a reduction


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    return name.strip("<>")


def read_loss(loss: Any) -> Measured:
    if isinstance(loss, tuple) and len(loss) == 2 and isinstance(loss[0], Tensor):
        return loss[0].sum(), torch.as_tensor(loss[1], device=loss[0].device).sum(), False
    if not isinstance(loss, Tensor):
        raise UserCodeError(f"a loss must be a tensor, or (total, count), not {loss!r:.60}")
    maker = loss.grad_fn
    is_sum = (
        getattr(maker, "_saved_reduction", None) == SUM or type(maker).__name__ == "SumBackward0"
    )
    return loss if loss.is_floating_point() else loss.float(), None, is_sum


def own_loss(output: Any) -> Any:
    """That of a model which works it out itself, as those of `transformers` do."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if isinstance(loss, Tensor) and loss.dim() == 0:
        return loss
    raise UserCodeError("no loss was given, and the model returns none of its own", "give loss=")


def measuring(
    model: ModuleModel, function: Callable[..., Any]
) -> Callable[[list[Tensor], list[Tensor]], Measured]:
    if isinstance(function, torch.nn.Module):
        function.to(model.device)

    def measure(outputs: list[Tensor], labels: list[Tensor]) -> Measured:
        # Traced in evaluation too, because that is how a sum shows.
        with torch.enable_grad():
            leaves = [
                x if x.requires_grad else x.detach().requires_grad_(x.is_floating_point())
                for x in outputs
            ]
            output = model.outputs.nest(leaves)
            if not labels:
                return read_loss(function(output))
            nesting = model.nesting.labels
            return read_loss(
                function(output, _trees.filled("" if nesting is None else nesting, labels))
            )

    return measure
