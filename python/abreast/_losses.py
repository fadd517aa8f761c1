"""Losses and metrics that are Python functions."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _input_types, _trees
from abreast._module import ModuleModel
from abreast._native import engine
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
    return loss if loss.is_floating_point() else loss.float(), None, is_a_sum(loss)


def sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def terms(loss: Tensor) -> Iterator[str]:
    """What was added up to make it: each a "sum", a "scaled sum", or something "other"."""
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
    if found == ["scaled sum"]:  # whose factor may be one over the number of samples
        warnings.warn(
            "a sum times a factor is taken for a mean; end the loss with .sum() if it is none",
            stacklevel=1,
        )
    return "sum" in found and "other" not in found


def refuse_parameters_in(loss: Tensor, model: ModuleModel) -> None:
    """The loss runs apart from the layers, and only the outputs' gradients go back to them."""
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
    """That of a model which works it out itself, as those of `transformers` do."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if isinstance(loss, Tensor) and loss.dim() == 0:
        return loss
    raise UserCodeError("no loss was given, and the model returns none of its own", "give loss=")


def measuring(
    model: ModuleModel, function: Callable[..., Any], is_trained_on: bool = True
) -> Callable[[list[Tensor], list[Tensor]], Measured]:
    if isinstance(function, torch.nn.Module):
        function.to(model.device)

    def measure(outputs: list[Tensor], labels: list[Tensor]) -> Measured:
        # Traced in evaluation too, because that is how a sum shows.
        with torch.enable_grad(), model.autocast():
            leaves = [
                x if x.requires_grad else x.detach().requires_grad_(x.is_floating_point())
                for x in outputs
            ]
            output = model.outputs.nest(leaves)
            nesting = _trees.SLOT if model.nesting.labels is None else model.nesting.labels

            def run(labels: Sequence[Tensor]) -> Measured:
                given = [_trees.filled(nesting, labels)] if labels else []
                return read_loss(function(output, *given))

            measured: Measured = _input_types.in_types_that_work(run, labels)[1]
        if is_trained_on:
            refuse_parameters_in(measured[0], model)
        return measured

    return measure
