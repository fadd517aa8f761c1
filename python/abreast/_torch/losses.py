"""Wraps losses and metrics that are Python functions."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._data import input_types
from abreast._native import engine
from abreast._torch.runner import ModuleRunner
from abreast._utils import nested
from abreast.errors import UserCodeError

# This is a value, its count, and whether it is a plain sum.
LossValue = tuple[Tensor, Tensor | None, bool]
SUM = 2  # This is autograd's code for reduction="sum".


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    return name.strip("<>")


def parse_loss(loss: Any) -> LossValue:
    if isinstance(loss, tuple) and len(loss) == 2 and isinstance(loss[0], Tensor):
        return loss[0].sum(), torch.as_tensor(loss[1], device=loss[0].device).sum(), False
    if not isinstance(loss, Tensor):
        raise UserCodeError(f"a loss must be a tensor, or (total, count), not {loss!r:.60}")
    return loss if loss.is_floating_point() else loss.float(), None, is_a_sum(loss)


def sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def terms(loss: Tensor) -> Iterator[str]:
    """Classifies each additive term of the loss as "sum", "scaled sum" or "other"."""
    waiting: list[tuple[Any, bool]] = [(loss.grad_fn, False)]
    seen: set[tuple[Any, bool]] = set()
    while waiting:
        node, is_scaled = waiting.pop()
        name = type(node).__name__
        kind = name.partition("Backward")[0]
        if kind in ("Add", "Sub", "Neg") or (kind == "Mul" and len(sources(node)) == 1):
            below = {(source, is_scaled or kind == "Mul") for source in sources(node)}
            waiting += below - seen
            seen |= below
        elif getattr(node, "_saved_reduction", None) == SUM or name == "SumBackward0":
            yield "scaled sum" if is_scaled else "sum"
        else:
            yield "other"


def is_a_sum(loss: Tensor) -> bool:
    found = list(terms(loss)) if loss.numel() == 1 else []
    if found == ["scaled sum"]:  # The factor may be one over the number of samples.
        warnings.warn(
            "a sum times a factor is taken for a mean; end the loss with .sum() if it is none",
            stacklevel=1,
        )
    return "sum" in found and "other" not in found


def refuse_parameters_in(loss: Tensor, model: ModuleRunner) -> None:
    """Raises an error if the loss reads a trainable parameter.

    The loss runs separately from the layers, and only the outputs' gradients are passed back to
    them.
    """
    waiting = [loss.grad_fn] if loss.grad_fn else []
    seen: set[Any] = set()
    while waiting:
        node = waiting.pop()
        if isinstance(leaf := getattr(node, "variable", None), torch.nn.Parameter):
            for weight, role in zip(model.weights.stored, model.roles, strict=True):
                if weight.tensor is leaf and role == engine.Role.trainable:
                    raise UserCodeError(
                        f"the loss reads the parameter {weight.name}, which it could not train",
                        "work that term out in forward(), and return it as one more output",
                    )
        waiting += set(sources(node)) - seen
        seen.update(sources(node))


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
) -> Callable[[list[Tensor], list[Tensor]], LossValue]:
    if isinstance(function, torch.nn.Module):
        function.to(model.device)

    def measure(outputs: list[Tensor], labels: list[Tensor]) -> LossValue:
        # Autograd is on in evaluation too, because a sum is recognized from the autograd graph.
        with torch.enable_grad(), model.autocast():
            leaves = [
                x if x.requires_grad else x.detach().requires_grad_(x.is_floating_point())
                for x in outputs
            ]
            output = model.outputs.nest(leaves)
            structure = nested.LEAF if model.batch_spec.labels is None else model.batch_spec.labels

            def run(labels: Sequence[Tensor]) -> LossValue:
                given = [nested.unflatten(structure, labels)] if labels else []
                return parse_loss(function(output, *given))

            measured: LossValue = input_types.run_with_casts(run, labels)[1]
        if is_trained_on:
            refuse_parameters_in(measured[0], model)
        return measured

    return measure
