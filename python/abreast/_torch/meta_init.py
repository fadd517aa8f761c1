"""Initializes the tensors of a model that was built on the meta device."""

import os
from collections.abc import Callable

import torch
from torch import nn

from abreast._model.weights import Weight, empty_on_host
from abreast._utils import rng
from abreast.errors import InputError

Init = Callable[[nn.Module], object]
InitOrPath = Init | str | os.PathLike[str]


def default_init(lineage: list[nn.Module]) -> Init:
    """Returns a function that runs PyTorch's initialization, and then that of `transformers`."""
    owners = [module for module in lineage if hasattr(module, "_init_weights")]

    def init(module: nn.Module) -> None:
        for name in ("reset_parameters", "_reset_parameters"):
            getattr(module, name, lambda: None)()
        if owners:
            owners[-1]._init_weights(module)  # type: ignore[operator]

    return init


def initial_value(model: nn.Module, weight: Weight, seed: int, init: Init | None) -> torch.Tensor:
    """Initializes one tensor, by running its module's and ancestors' initializers with it alone
    real.

    The result depends only on the seed and the tensor's name, whichever worker computes it.
    """
    if weight.tensor.numel() == 0:
        return torch.empty_like(weight.tensor, device="cpu")
    path = weight.name.split(".")[:-1]
    lineage = [model.get_submodule(".".join(path[:length])) for length in range(len(path) + 1)]
    is_real = weight.dtype.is_floating_point
    unset = (
        torch.nan if is_real else torch.iinfo(weight.dtype).max if weight.dtype != torch.bool else 0
    )
    value = empty_on_host(weight.shape, weight.dtype).fill_(unset)
    holder, key = weight.slots[0]
    holder[key] = value if weight.is_buffer else nn.Parameter(value, weight.tensor.requires_grad)
    try:
        with rng.fork(), torch.no_grad():
            rng.seed_all(rng.derive_seed(seed, weight.name))
            for module in reversed(lineage):
                (init or default_init(lineage))(module)
        first: torch.Tensor = holder[key].detach()
    finally:
        holder[key] = weight.tensor
    if first.is_meta or (first.max().isnan() if is_real else (first == unset).all()):
        raise InputError(
            f"{weight.name} is on the meta device, and nothing gives it first values",
            f"give {type(lineage[-1]).__name__} a reset_parameters(), or pass init=, a function "
            "that sets up one module in place",
        )
    return first
