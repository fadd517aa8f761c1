"""Trains a Keras or PyTorch model on all the GPUs, cores and machines that you have."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from abreast.errors import (
    DeviceError,
    Error,
    InputError,
    NotFiniteError,
    OutOfMemoryError,
    UserCodeError,
)

if TYPE_CHECKING:
    from abreast._distributed.collectives import (
        all_gather,
        all_reduce,
        barrier,
        broadcast,
        rank,
        size,
    )
    from abreast._distributed.launch import start
    from abreast._fit.api import evaluate, fit, plan, predict
    from abreast._loop.loop import Loop
    from abreast._model.placement import device, device_of
    from abreast._sharding.per_sample import per_sample
    from abreast._sharding.tensors import whole

__all__ = [
    "DeviceError",
    "Error",
    "InputError",
    "Loop",
    "NotFiniteError",
    "OutOfMemoryError",
    "UserCodeError",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "device",
    "device_of",
    "evaluate",
    "fit",
    "per_sample",
    "plan",
    "predict",
    "rank",
    "size",
    "start",
    "whole",
]

_MODULES = (
    "_sharding.per_sample",
    "_sharding.tensors",
    "_model.placement",
    "_distributed.launch",
    "_distributed.collectives",
    "_fit.api",
    "_loop.loop",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports a public name on first use, since the `abreast` command must not load PyTorch."""
        for module in _MODULES:
            found = name in __all__ and getattr(
                importlib.import_module(f"abreast.{module}"), name, 0
            )
            if found:
                return found
        raise AttributeError(f"module 'abreast' has no attribute '{name}'")


# Without these, TensorFlow and JAX reserve nearly all GPU memory when they first compute, even if
# only to create a Keras model's weights, and leave none for the workers.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

importlib.import_module("abreast._installation").check_torch()
if "ABREAST_FORK_SERVER" in os.environ:
    importlib.import_module("abreast._fit.worker").start_fork_server()
if "ABREAST_WORKER" in os.environ:
    importlib.import_module("abreast._distributed.launch").join()
