"""Wraps losses and metrics that are Python functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._data import input_types
from abreast._native import engine
from abreast._torch.runner import ModuleRunner
from abreast._utils import nested, rng
from abreast.errors import UserCodeError

# This is a value, and its count if it is a total.
LossValue = tuple[Tensor, Tensor | None]
Parameters = list[tuple[int, Tensor]]


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    return name.strip("<>")


def parse_loss(loss: Any) -> LossValue:
    if isinstance(loss, tuple) and len(loss) == 2 and isinstance(loss[0], Tensor):
        return loss[0], torch.as_tensor(loss[1], device=loss[0].device)
    if not isinstance(loss, Tensor):
        raise UserCodeError(f"a loss must be a tensor, or (total, count), not {loss!r:.60}")
    return loss if loss.is_floating_point() else loss.float(), None


def parameters_in(loss: Tensor, model: ModuleRunner) -> Parameters:
    """Returns the model's trainable parameters that the loss has read, with their ids."""
    leaves: set[int] = set()
    waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen: set[Any] = {None}
    while waiting:
        node = waiting.pop()
        leaves.add(id(getattr(node, "variable", None)))
        sources = {source for source, _ in node.next_functions} - seen
        seen |= sources
        waiting += sources
    found = []
    for index, (weight, role) in enumerate(zip(model.weights.stored, model.roles, strict=True)):
        if id(weight.tensor) not in leaves or role != engine.Role.trainable:
            continue
        if weight.tensor.shape != weight.shape or engine.is_pooled(weight.tensor):
            raise UserCodeError(
                f"the loss reads the parameter {weight.name}, which the plan has put on other "
                "devices than the loss",
                "work that term out in forward(), and return it as one more output",
            )
        found.append((index, weight.tensor))
    return found


def own_loss(output: Any) -> Any:
    """Returns the loss of a model that computes its own, as those of `transformers` do.

    Checkpoints record this function's name, so it must not change.
    """
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if isinstance(loss, Tensor) and loss.dim() == 0:
        return loss
    raise UserCodeError("no loss was given, and the model returns none of its own", "give loss=")


def wrap_loss(
    model: ModuleRunner, function: Callable[..., Any], is_trained_on: bool = True
) -> Callable[[list[Tensor], list[Tensor]], tuple[Tensor, Tensor | None, Parameters]]:
    if isinstance(function, torch.nn.Module):
        function.to(model.device)

    def measure(
        outputs: list[Tensor], labels: list[Tensor]
    ) -> tuple[Tensor, Tensor | None, Parameters]:
        with model.in_step(outputs), rng.following_torch(), model.weights_at_hand():
            output = model.outputs.nest(outputs)
            structure = nested.LEAF if model.batch_spec.labels is None else model.batch_spec.labels

            def run(labels: Sequence[Tensor]) -> LossValue:
                given = [nested.unflatten(structure, labels)] if labels else []
                return parse_loss(function(output, *given))

            value, count = input_types.run_with_casts(run, labels)[1]
        return value, count, parameters_in(value, model) if is_trained_on else []

    return measure
