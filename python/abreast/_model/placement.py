"""Implements abreast.device() and abreast.device_of()."""

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from abreast._native import engine

PLACED = "_abreast_device"
RAN_ON = "_abreast_ran_on"


@contextmanager
def device(name: str) -> Iterator[None]:
    """Places on a device the PyTorch modules created, and Keras layers created or called, inside
    it.
    """
    name = engine.device_name(name)

    def placing(method: Any, overrules: bool) -> Any:
        @functools.wraps(method)
        def placed(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(self, *args, **kwargs)
            if overrules or PLACED not in vars(self):
                vars(self)[PLACED] = name
            return result

        return placed

    methods = [(torch.nn.Module, "__init__")]
    if keras := sys.modules.get("keras"):
        methods += [(keras.Layer, "__init__"), (keras.Operation, "symbolic_call")]
    with ExitStack() as stack:
        for owner, key in methods:
            # The innermost scope wins, so an outer scope's wrapper is bypassed.
            method = getattr(owner, key)
            method = method.__wrapped__ if hasattr(method, PLACED) else method
            wrapper = placing(method, overrules=key == "__init__")
            setattr(wrapper, PLACED, name)
            stack.enter_context(patch.object(owner, key, wrapper))
        yield


def device_of(layer: Any) -> str | None:
    """Returns where a layer is placed, or else where it last ran ("gpu:0,gpu:1" for replicas)."""
    found: str | None = vars(layer).get(PLACED) or vars(layer).get(RAN_ON)
    return found


def rules_for(layers: dict[str, Any]) -> list[tuple[str, str]]:
    return [(name, vars(layer)[PLACED]) for name, layer in layers.items() if PLACED in vars(layer)]


def record_devices(layers: dict[str, Any], report: dict[str, Any]) -> None:
    for name, layer in layers.items():
        devices = [device["name"] for device in report["devices"] if name in device["layers"]]
        vars(layer)[RAN_ON] = ",".join(dict.fromkeys(devices)) or None
