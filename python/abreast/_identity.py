"""What a run computes, as named facts: a rerun goes on from a checkpoint only if they are the same.

A fact must not differ between two runs of one script. So an attribute counts only if some code
reads it, and first weights only where the script has fixed them.
"""

import enum
import functools
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from abreast import _samples, _trees, _values
from abreast._native import engine
from abreast._objects import Holder, Walk, is_users, name_of, names_in
from abreast._weights import Weights

Facts = dict[str, str]
MOST_ELEMENTS = 2**28  # of one array, that go into its fingerprint
DEVICE = re.compile(r"cpu|cuda(:\d+)?")
# These say how to compute, and not what.
IRRELEVANT = {"training", "__init__", "foreach", "fused", "capturable", "params", "state"}
OF_A_LOADER = ("dataset", "batch_sampler", "collate_fn", "batch_size")


@dataclass
class Details:
    """The engine's RunDetails."""

    code: Facts = field(default_factory=dict)
    optional: Facts = field(default_factory=dict)
    tuning: Facts = field(default_factory=dict)

    def move_to_tuning(self, is_tuning: Callable[[str], bool]) -> None:
        self.tuning |= {name: self.code.pop(name) for name in [*filter(is_tuning, self.code)]}

    def for_engine(self) -> engine.RunDetails:
        return engine.RunDetails(self.code, self.optional, self.tuning)


def fingerprint(parts: object) -> str:
    return engine.digest(repr(parts).encode())[:8]


def instructions(code: CodeType, docstring: str | None = None) -> object:
    def constant(value: Any) -> object:
        if isinstance(value, CodeType):
            return instructions(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    constants = [constant(value) for value in code.co_consts]
    return code.co_code, code.co_names, [None if x == docstring else x for x in constants]


def mentions(function: Any) -> set[str]:
    code = getattr(getattr(function, "fget", function), "__code__", None)
    if not isinstance(code, CodeType) or code.co_name == "__init__":
        return set()
    return {*names_in(code), *(value for value in code.co_consts if isinstance(value, str))}


@functools.cache
def mentions_of_class(kind: type) -> frozenset[str]:
    bases = [base for base in kind.__mro__ if base is not nn.Module]
    return frozenset().union(*(mentions(x) for base in bases for x in vars(base).values()))


def content(value: Any) -> object:
    """All of a plain value, less the folders of any paths, which may have moved."""
    if _values.is_container(value):
        items = [content(x) for x in (value.items() if isinstance(value, dict) else value)]
        return sorted(map(repr, items)) if isinstance(value, set) else items
    if isinstance(value, Tensor | np.ndarray) or _values.is_variable(value):
        return tuple(value.shape), _values.digest(value, MOST_ELEMENTS)
    if isinstance(value, str | PurePath):
        return "a device" if DEVICE.fullmatch(str(value)) else str(value).rpartition("/")[2]
    return value.item() if isinstance(value, np.generic) else value


def weighted_size(tensor: Tensor) -> float:
    """It follows the values' order and signs, and no terms cancel to magnify their rounding."""
    flat = tensor.detach().reshape(-1).double().nan_to_num(0, 1, -1)
    factors = 1 + (torch.arange(len(flat), device=flat.device).double() * 0.618).frac()
    return float((factors * torch.maximum(flat, -2 * flat)).sum())


def is_cache(table: Any, dataset: Any, read: Collection[str]) -> bool:
    """A data set's other dictionaries have options that its code spells out, or columns."""
    if not isinstance(table, dict) or any(key in read for key in table):
        return False
    lengths = {operator.length_hint(x) if getattr(x, "ndim", 1) else 0 for x in table.values()}
    return not all(isinstance(key, str) for key in table) or lengths != {
        operator.length_hint(dataset)
    }


def describe_value(value: Any, owner: Any, hidden: Collection[int]) -> str:
    if isinstance(value, Tensor) and isinstance(owner, nn.Module) and not value.is_meta:
        # It may have been worked out on another kind of device.
        return f"a tensor of weighted size {weighted_size(value):.4g}"
    if _values.is_plain(value, hidden) and not _values.is_generator(value):
        text = repr(found := content(value))
        is_short = len(text) <= 40 and not hasattr(value, "shape")
        return (
            text if is_short or isinstance(value, np.generic) else f"content {fingerprint(found)}"
        )
    if isinstance(value, FunctionType) and is_users(value):
        return f"code {fingerprint(instructions(value.__code__, value.__doc__))}"
    if isinstance(value, enum.Enum | torch.dtype):
        return str(value)
    return str(getattr(value, "__name__", None) or type(value).__name__)


def describe(roots: Mapping[str, Any], hidden: Collection[int] = ()) -> Facts:
    read: set[str] = set()
    for _, value in Walk(roots, hidden).found.values():
        kind: type = type(value)
        read |= mentions(value) if isinstance(value, FunctionType) else mentions_of_class(kind)

    def follows(holder: Holder) -> Iterable[Any]:
        owner = holder.owner
        keys = [key for key in holder.entries if key not in IRRELEVANT]
        if isinstance(owner, DataLoader):
            return OF_A_LOADER
        is_group = isinstance(owner, dict) and "params" in owner
        if owner is None or is_group or isinstance(owner, list | type | FunctionType):
            return keys
        if isinstance(owner, dict):  # which is options if its keys are spelled out, or else a table
            return [key for key in keys if key in read] or keys
        if isinstance(owner, Dataset):
            keys = [key for key in keys if not is_cache(holder.entries[key], owner, read)]
        return [key for key in keys if key in read or isinstance(holder.entries[key], nn.Module)]

    walk = Walk({"": Holder.of(None, dict(roots))}, hidden, follows)
    facts = {}
    for path, holder, key, value in walk.entries():
        if isinstance(value, dict) and _values.is_plain(value, hidden):
            value = {name: x for name, x in value.items() if name in read} or value
        if id(value) not in hidden:
            facts[name_of(path, key)] = describe_value(value, holder.owner, hidden)
    return facts


def describe_data(source: Any, name: str) -> Facts:
    """By what it holds, and by some of its samples, unless those differ each time."""
    first, second = (
        [
            (tuple(x.shape), _values.digest(x))
            for x in _trees.batch_leaves(batch)
            if hasattr(x, "shape")
        ]
        for batch in (_samples.spread_over(source), _samples.spread_over(source))
    )
    samples = {f"a sample of {name}": f"content {fingerprint(first)}"} if first == second else {}
    return describe({name: source}) | samples


def describe_weights(
    weights: Mapping[str, Any], never_drawn: Collection[str], are_fixed: bool
) -> Facts:
    """Even with no seed, those that are constant or that no initializer draws are the script's."""

    def is_constant(value: Any) -> bool:
        flat = torch.as_tensor(_values.as_array(value)).reshape(-1)
        return len(flat) > 1 and bool(flat[0] == flat[-1]) and bool((flat == flat[0]).all())

    known = [x for name, x in weights.items() if name in never_drawn or is_constant(x)]
    groups = {"the first weights that are not random": known}
    if are_fixed:
        groups["the first weights"] = list(weights.values())
    return {
        f"the fingerprint of {name}": fingerprint([_values.digest(x, MOST_ELEMENTS) for x in group])
        for name, group in groups.items()
    }


def describe_module(model: nn.Module, others: Mapping[str, Any], is_seeded: bool) -> Details:
    """`others` are its loss, its optimizer and so on, by name."""
    weights = Weights(model)
    tensors = {x.name: x.tensor for x in weights.stored + weights.constants if x.is_persistent}
    hidden = weights.ids() | set(map(id, tensors.values()))
    details = Details(describe({"model": model, **others}, hidden))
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
        if any(tensor.is_cuda for tensor in tensors.values()):  # a GPU draws other numbers
            details.optional = {f"{key} on a GPU": x for key, x in details.optional.items()}
    return details
