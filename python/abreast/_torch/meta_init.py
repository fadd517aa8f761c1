"""Initializes the tensors of a model that was built on the meta device."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from abreast._model.weights import Weight, empty_on_host
from abreast._utils import rng
from abreast.errors import InputError

Init = Callable[[nn.Module], object]
InitOrPath = Init | str | os.PathLike[str]


def is_lora_layer(module: nn.Module) -> bool:
    return hasattr(module, "reset_lora_parameters")


def reset_lora(layer: Any, lineage: list[nn.Module]) -> None:
    """PEFT moves new adapters to their base layer's device, and on meta they lose their values."""
    configs: Any = next((x.peft_config for x in lineage if hasattr(x, "peft_config")), {})
    for adapter in layer.r:
        way = configs[adapter].init_lora_weights
        if way not in (True, False, "gaussian"):
            raise InputError(
                f"init_lora_weights={way!r} cannot be applied to a model on the meta device",
                "build the model with its weights, or leave that option out",
            )
        layer.reset_lora_parameters(adapter, way)


def default_init(lineage: list[nn.Module]) -> Init:
    """Returns a function that runs the initialization of PyTorch, `transformers` and PEFT."""
    owners = [module for module in lineage if hasattr(module, "_init_weights")]

    def init(module: nn.Module) -> None:
        for name in ("reset_parameters", "_reset_parameters"):
            getattr(module, name, lambda: None)()
        if owners:
            owners[-1]._init_weights(module)  # type: ignore[operator]
        if is_lora_layer(module):
            reset_lora(module, lineage)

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
