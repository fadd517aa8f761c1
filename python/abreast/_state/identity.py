"""Describes what a run computes, as named facts that a rerun must match in order to resume.

A fact must not differ between two runs of one script. So an attribute counts only if some code
reads it, and the initial weights count only if the script has seeded them.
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

from abreast._native import engine
from abreast._state import plain_values
from abreast._state.object_graph import ObjectGraph, Scope, is_user_code, name_of, names_in

Facts = dict[str, str]
MAX_ELEMENTS = 2**28  # At most this many elements of an array go into its fingerprint.
DEVICE = re.compile(r"cpu|cuda(:\d+)?")
# These affect how the result is computed, but not the result.
IRRELEVANT = {"training", "__init__", "foreach", "fused", "capturable", "params", "state"}
OF_A_LOADER = ("dataset", "batch_sampler", "collate_fn", "batch_size")


@dataclass
class RunDetails:
    """Mirrors the engine's RunDetails."""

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
    """Returns a plain value's contents, without the folders of any paths, since those may move."""
    if plain_values.is_container(value):
        items = [content(x) for x in (value.items() if isinstance(value, dict) else value)]
        return sorted(map(repr, items)) if isinstance(value, set) else items
    if isinstance(value, Tensor | np.ndarray) or plain_values.is_variable(value):
        return tuple(value.shape), plain_values.digest(value, MAX_ELEMENTS)
    if isinstance(value, str | PurePath):
        return "a device" if DEVICE.fullmatch(str(value)) else str(value).rpartition("/")[2]
    return value.item() if isinstance(value, np.generic) else value


def weighted_size(tensor: Tensor) -> float:
    """Returns a norm that depends on order and signs, with no cancellation to magnify rounding."""
    flat = tensor.detach().reshape(-1).double().nan_to_num(0, 1, -1)
    factors = 1 + (torch.arange(len(flat), device=flat.device).double() * 0.618).frac()
    return float((factors * torch.maximum(flat, -2 * flat)).sum())


def is_cache(table: Any, dataset: Any, read: Collection[str]) -> bool:
    """Returns whether a dataset's dictionary is a cache, rather than its options or its columns."""
    if not isinstance(table, dict) or any(key in read for key in table):
        return False
    lengths = {operator.length_hint(x) if getattr(x, "ndim", 1) else 0 for x in table.values()}
    return not all(isinstance(key, str) for key in table) or lengths != {
        operator.length_hint(dataset)
    }


def describe_value(value: Any, owner: Any, hidden: Collection[int]) -> str:
    if isinstance(value, Tensor) and isinstance(owner, nn.Module) and not value.is_meta:
        # It may have been computed on another kind of device, with other rounding.
        return f"a tensor of weighted size {weighted_size(value):.4g}"
    if plain_values.is_plain(value, hidden) and not plain_values.is_generator(value):
        text = repr(found := content(value))
        is_short = len(text) <= 40 and not hasattr(value, "shape")
        return (
            text if is_short or isinstance(value, np.generic) else f"content {fingerprint(found)}"
        )
    if isinstance(value, FunctionType) and is_user_code(value):
        return f"code {fingerprint(instructions(value.__code__, value.__doc__))}"
    if isinstance(value, enum.Enum | torch.dtype):
        return str(value)
    return str(getattr(value, "__name__", None) or type(value).__name__)


def describe(roots: Mapping[str, Any], hidden: Collection[int] = ()) -> Facts:
    read: set[str] = set()
    for _, value in ObjectGraph(roots, hidden).found.values():
        kind: type = type(value)
        read |= mentions(value) if isinstance(value, FunctionType) else mentions_of_class(kind)

    def follows(scope: Scope) -> Iterable[Any]:
        owner = scope.owner
        keys = [key for key in scope.entries if key not in IRRELEVANT]
        if isinstance(owner, DataLoader):
            return OF_A_LOADER
        is_group = isinstance(owner, dict) and "params" in owner
        if owner is None or is_group or isinstance(owner, list | type | FunctionType):
            return keys
        # A dictionary holds options if the code names its keys. Otherwise it is a table.
        if isinstance(owner, dict):
            return [key for key in keys if key in read] or keys
        if isinstance(owner, Dataset):
            keys = [key for key in keys if not is_cache(scope.entries[key], owner, read)]
        return [key for key in keys if key in read or isinstance(scope.entries[key], nn.Module)]

    walk = ObjectGraph({"": Scope.of(None, dict(roots))}, hidden, follows)
    facts = {}
    for path, scope, key, value in walk.entries():
        if isinstance(value, dict) and plain_values.is_plain(value, hidden):
            value = {name: x for name, x in value.items() if name in read} or value
        if id(value) not in hidden:
            facts[name_of(path, key)] = describe_value(value, scope.owner, hidden)
    return facts


def describe_weights(
    weights: Mapping[str, Any], never_drawn: Collection[str], are_fixed: bool
) -> Facts:
    """Fingerprints the initial weights. Without a seed, only those that are not random count."""

    def is_constant(value: Any) -> bool:
        flat = torch.as_tensor(plain_values.as_array(value)).reshape(-1)
        return len(flat) > 1 and bool(flat[0] == flat[-1]) and bool((flat == flat[0]).all())

    known = [x for name, x in weights.items() if name in never_drawn or is_constant(x)]
    groups = {"the first weights that are not random": known}
    if are_fixed:
        groups["the first weights"] = list(weights.values())
    return {
        f"the fingerprint of {name}": fingerprint(
            [plain_values.digest(x, MAX_ELEMENTS) for x in group]
        )
        for name, group in groups.items()
    }
