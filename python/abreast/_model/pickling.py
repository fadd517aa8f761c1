"""Pickles a job's Python objects for its workers.

Arrays are stored beside the pickle, in one file that all workers map, so each worker has in memory
only the pages that it reads. Tensors that the script had on a GPU go to each worker's device.

The pickle includes what the objects' own pickling would omit: a tensor's hooks, an optimizer's
attributes, and the parts of a Keras layer that its config lacks.
"""

import importlib
import inspect
import mmap
import pickle
import sys
from collections import deque
from collections.abc import Collection
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

from abreast._model.weights import extras_of, set_extras
from abreast._state.object_graph import KERAS_FUNCTIONS, is_keras_kind, is_user_code
from abreast.errors import InputError

ALIGNMENT = 64
MIN_ARRAY_BYTES = 2**16
WORKER_DEVICE = "worker device"
SHELL = "shell"
NOT_FOR_WORKERS = ("optimizer", "history", "_compile_config", *KERAS_FUNCTIONS)


def is_pickled_empty(value: Any) -> bool:
    """Returns whether its attributes are pickled later, to keep pickle's recursion shallow."""
    keras = sys.modules.get("keras")
    if keras is None or not is_keras_kind(value, "KerasSaveable", "Node"):
        return False
    return keras.backend.backend() == "torch" or isinstance(value, keras.losses.Loss)


def is_imported_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value


def tracked(kind: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """Rebuilds a tracked container of Keras, which refuses new items once its layer is built."""
    container = kind(items)
    vars(container).update(attributes)
    return container


def empty(kind: type, is_functional: bool) -> Any:
    """Keras changes the bases of a model's class once that is given inputs and outputs."""
    if is_functional and "Functional" not in (base.__name__ for base in kind.__mro__):
        sys.modules["keras"].src.models.model.inject_functional_model_class(kind)
    return object.__new__(kind)


def bare_optimizer(kind: type, hooked: list[type]) -> Any:
    """Creates an empty optimizer. PyTorch adds hooks to a class's step() only on instantiation."""
    for base in hooked:
        object.__new__(base)._patch_step_function()
    return object.__new__(kind)


class PayloadPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], arrays: IO[bytes], for_host: Collection[int]) -> None:
        super().__init__(file)
        self.for_host = for_host
        self.arrays = arrays
        # Holding each object keeps its id from being reused.
        self.known: dict[int, tuple[Any, Any]] = {}
        # These objects' attributes are still to be pickled.
        self.later: deque[tuple[Any, dict[str, Any]]] = deque()

    def write(self, array: np.ndarray) -> int:
        self.arrays.write(bytes(ALIGNMENT - self.arrays.tell() % ALIGNMENT))
        offset = self.arrays.tell()
        array.tofile(self.arrays)
        return offset

    def describe(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject or value.nbytes < MIN_ARRAY_BYTES:
                return None
            return self.write(value), value.dtype, value.shape
        if value.is_meta or value.layout != torch.strided:
            return None
        flat = value.detach().cpu().contiguous().as_strided([value.numel()], [1])
        raw = flat.view(torch.uint8).numpy()
        kind = type(value), value.requires_grad, value.is_cuda and id(value) not in self.for_host
        return self.write(raw), value.dtype, tuple(value.shape), *kind

    def reducer_override(self, value: Any) -> Any:
        # PyTorch refuses to pickle a parametrized module, since pickle cannot name its class.
        # cloudpickle can.
        if isinstance(value, torch.nn.Module) and is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        kind = type(value)
        # Modules such as torch.backends.cudnn have classes of their own, which cloudpickle refuses.
        if kind is not ModuleType and is_imported_module(value):
            return importlib.import_module, (value.__name__,)
        if getattr(kind, "__getstate__", None) is torch.optim.Optimizer.__getstate__:
            hooked = [x for x in kind.__mro__ if hasattr(vars(x).get("step"), "hooked")]
            return bare_optimizer, (kind, hooked), vars(value)
        if (
            kind is FunctionType
            and hasattr(value, "_wrapped_by_lr_sched")
            and not is_user_code(value)
        ):
            # A scheduler's wrapper of step() only serves its warnings, and its weak reference
            # cannot be pickled.
            optimizer = inspect.getclosurevars(value).nonlocals["opt_ref"]()
            return MethodType, (value.__wrapped__, optimizer)
        if is_keras_kind(value, "DynamicBackend"):  # Its __getattr__ never ends while it is empty.
            return kind, ()
        if kind.__module__ == "keras.src.utils.tracking" and isinstance(value, list | dict | set):
            items = dict(value) if isinstance(value, dict) else list(value)
            return tracked, (kind, items, vars(value))
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return WORKER_DEVICE if value.type == "cuda" else None
        if id(value) in self.known:
            return self.known[id(value)][1]
        if isinstance(value, torch.Tensor) or type(value) in (np.ndarray, np.memmap):
            is_plain = type(value) in (np.ndarray, np.memmap, torch.Tensor, torch.nn.Parameter)
            self.known[id(value)] = value, self.describe(value) if is_plain else None
            if type(value) in (torch.Tensor, torch.nn.Parameter) and (extras := extras_of(value)):
                self.later.append((value, extras))
        elif hasattr(type(value), "__weakref__") and is_pickled_empty(value):
            self.known[id(value)] = (
                value,
                (f"{SHELL} {len(self.known)}", type(value), is_keras_kind(value, "Functional")),
            )
            unwanted = NOT_FOR_WORKERS if is_keras_kind(value, "Trainer") else ()
            self.later.append((value, vars(value) | dict.fromkeys(unwanted)))
        else:
            return None
        return self.known[id(value)][1]

    def dump_all(self, value: Any) -> None:
        self.dump(value)
        while self.later:
            self.dump(self.later.popleft())
        self.dump(None)


class PayloadUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], arrays: mmap.mmap, device: torch.device) -> None:
        super().__init__(file)
        self.device = device
        self.arrays = arrays
        self.known: dict[int | str, Any] = {}

    def build(self, offset: int, dtype: Any, shape: tuple[int, ...], *kind: Any) -> Any:
        count = int(np.prod(shape))
        if not kind:
            return np.frombuffer(self.arrays, dtype, count, offset).reshape(shape)
        tensor_class, requires_grad, follows_device = kind
        tensor = (
            torch.frombuffer(self.arrays, dtype=dtype, count=count, offset=offset).view(shape)
            if count
            else torch.empty(shape, dtype=dtype)
        )
        tensor = tensor.to(self.device) if follows_device else tensor
        return (
            torch.nn.Parameter(tensor, requires_grad)
            if tensor_class is torch.nn.Parameter
            else tensor
        )

    def persistent_load(self, description: Any) -> Any:
        if description == WORKER_DEVICE:
            return self.device
        if description[0] not in self.known:
            is_shell = isinstance(description[0], str)
            made = empty(*description[1:]) if is_shell else self.build(*description)
            self.known[description[0]] = made
        return self.known[description[0]]

    def load_all(self) -> Any:
        value = self.load()
        for owner, attributes in iter(self.load, None):
            if isinstance(owner, torch.Tensor):
                set_extras(owner, attributes)
            else:
                vars(owner).update(attributes)
        return value


def pack(value: Any, folder: Path, for_host: Collection[int]) -> None:
    """Pickles into `folder`.

    The tensors with ids in `for_host` stay on the CPU for the engine to place.
    """
    with (folder / "job").open("wb") as file, (folder / "arrays").open("wb") as arrays:
        arrays.write(bytes(1))  # An empty file cannot be mapped.
        try:
            PayloadPickler(file, arrays, for_host).dump_all(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"the model, data, loss and optimizer must go to the workers, but: {error}",
                "open files, locks and tf.data pipelines cannot be serialised. Make them inside "
                "a function, and give that; or use abreast.Loop, which serialises nothing",
            ) from error


def unpack(folder: Path, device: torch.device) -> Any:
    with (folder / "job").open("rb") as file, (folder / "arrays").open("rb") as arrays:
        mapped = mmap.mmap(arrays.fileno(), 0, access=mmap.ACCESS_COPY)
        return PayloadUnpickler(file, mapped, device).load_all()
