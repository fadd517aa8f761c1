"""Describes a PyTorch module, so that a rerun can tell whether it is the same."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from abreast._model.weights import Weights
from abreast._state.identity import RunDetails, describe, describe_weights, fingerprint


def describe_module(model: nn.Module, others: Mapping[str, Any], is_seeded: bool) -> RunDetails:
    """Describes the module, and `others`, which are its loss, optimizer and so on, by name."""
    weights = Weights(model)
    tensors = {x.name: x.tensor for x in weights.stored + weights.constants if x.is_persistent}
    hidden = weights.ids() | set(map(id, tensors.values()))
    details = RunDetails(describe({"model": model, **others}, hidden))
    for name, parameter in tensors.items():
        if isinstance(parameter, nn.Parameter) and not parameter.requires_grad:
            details.code[f"model.{name}"] = "frozen"
        if hooks := list((parameter._backward_hooks or {}).values()):
            details.code |= describe({f"the hooks of model.{name}": hooks})
    for name, module in model.named_modules() if model.training else ():
        if not module.training:
            details.code[f"model.{name}.training"] = "False"
    names = {id(tensor): name for name, tensor in tensors.items()}
    for name, other in others.items():
        for index, group in enumerate(getattr(other, "param_groups", ())):
            members = fingerprint([names.get(id(tensor)) for tensor in group["params"]])
            details.code[f"{name}.param_groups[{index}].params"] = f"list {members}"
    if not any(tensor.is_meta for tensor in tensors.values()):
        norms = [name for name, module in model.named_modules() if "Norm" in type(module).__name__]
        details.optional = describe_weights(tensors, {f"{name}.bias" for name in norms}, is_seeded)
        # A GPU draws different random numbers.
        if any(tensor.is_cuda for tensor in tensors.values()):
            details.optional = {f"{key} on a GPU": x for key, x in details.optional.items()}
    return details
