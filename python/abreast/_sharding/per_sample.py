"""Defines abreast.per_sample."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree as pytree

from abreast._native import engine
from abreast._sharding.compilation import compilation
from abreast.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])
Axes = int | Sequence[int | None]


def per_sample(function: Function, in_dims: Axes = 0) -> Function:
    """Declares that a function or module treats the samples of a batch apart.

    Each worker then calls it on plain tensors that hold its own samples, so it may be compiled or
    read memory directly. As in torch.vmap, `in_dims` gives the axis of the samples in the tensors
    of each positional argument, or None for one that all samples share. The results must have the
    samples as their first axis. A module is changed in place, and returned.
    """
    if not isinstance(function, nn.Module):
        return cast(
            Function, functools.update_wrapper(PerSample(function, in_dims), function, updated=())
        )
    function.forward = PerSample(function.forward, in_dims, function)
    return function


class PerSample:
    def __init__(
        self, function: Callable[..., Any], in_dims: Axes, module: nn.Module | None = None
    ) -> None:
        self.function = function
        self.in_dims = in_dims
        self.module = module

    def axes_of(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[int | None]:
        """Returns an axis for each leaf of the arguments."""
        given = [self.in_dims] * len(arguments) if isinstance(self.in_dims, int) else self.in_dims
        if len(given) != len(arguments):
            raise InputError(f"in_dims has {len(given)} entries, for {len(arguments)} arguments")
        return [
            axis % leaf.dim() if axis is not None and torch.is_tensor(leaf) and leaf.dim() else None
            for argument, axis in zip((*arguments, keywords), (*given, 0), strict=True)
            for leaf in pytree.tree_leaves(argument)
        ]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        compilation.is_declared = True
        leaves, structure = pytree.tree_flatten((arguments, keywords))
        places = [index for index, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        axes = self.axes_of(arguments, keywords)
        parameters = dict(self.module.named_parameters()) if self.module else {}
        tensors = [*(leaves[place] for place in places), *parameters.values()]
        if not any(map(engine.is_sharded, tensors)):
            with compilation.suspended(False), engine.UndividedScope():
                return self.function(*arguments, **keywords)
        results: list[Any] = []

        def on_rows(tensors: list[Tensor]) -> list[Tensor]:
            for place, tensor in zip(places, tensors, strict=False):
                leaves[place] = tensor
            own, named = pytree.tree_unflatten(leaves, structure)
            weights = dict(zip(parameters, tensors[len(places) :], strict=True))
            with (
                _reparametrize_module(self.module or nn.Module(), weights, tie_weights=True),
                compilation.suspended(False),
            ):
                results[:] = pytree.tree_flatten(self.function(*own, **named))
            return list(filter(torch.is_tensor, results[0]))

        made = iter(
            engine.call_per_sample(
                on_rows,
                tensors,
                [*(axes[place] for place in places), *[None] * len(parameters)],
            )
        )
        return pytree.tree_unflatten(
            [next(made) if torch.is_tensor(x) else x for x in results[0]], results[1]
        )
