"""Finds the parts of a Keras model that the engine does not implement."""

import inspect
from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any

from torch.utils import _pytree as pytree

from abreast._native import engine
from abreast._state.object_graph import names_in
from abreast._utils.packages import package_of
from abreast.errors import InputError

# This key of a record holds the index of the object that is sent to the workers for it.
LIVE = "abreast_object"
PORTING = "write it with keras.ops instead; docs/python.md ports a layer and a GradientTape loop"


def is_record(value: Any) -> bool:
    return isinstance(value, dict) and "class_name" in value


def records_in(value: Any) -> Iterator[dict[str, Any]]:
    for record in filter(is_record, pytree.tree_leaves(value, is_record)):
        yield record
        yield from records_in([*record.values()])


def is_model_record(record: dict[str, Any]) -> bool:
    return record["class_name"] in ("Sequential", "Functional") and "layers" in record["config"]


def is_code(record: Any, user_names: Collection[str]) -> bool:
    """Returns whether the record needs Python.

    `user_names` are the user's classes and functions.
    """
    if not isinstance(record, dict):
        return False
    for part in records_in({key: record.get(key) for key in ("module", "class_name", "config")}):
        kind, module = part["class_name"], part.get("module") or ""
        if kind == "function" and isinstance(part["config"], str):
            if part["config"] in user_names:
                return True
        elif kind in user_names and module.partition(".")[0] != "keras":
            return True
        elif module.startswith(("keras.layers", "keras.src.layers", "keras.src.ops")):
            name = f"ops.{kind}" if module.startswith("keras.src.ops") else kind
            if kind != "InputLayer" and not engine.is_built_in(name):
                return True
    return False


def calls_tensorflow(function: Any, seen: set[int]) -> bool:
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType) or id(function) in seen:
        return False
    seen.add(id(function))
    names = names_in(function.__code__)
    used = [function.__globals__.get(name) for name in names]
    used += inspect.getclosurevars(function).nonlocals.values()
    neighbours = [
        value for value in used if callable(value) and package_of(value) == package_of(function)
    ]
    return (
        "tensorflow" in names
        or any(package_of(value) == "tensorflow" for value in used)
        or any(calls_tensorflow(value, seen) for value in neighbours)
    )


def refuse_tensorflow(code: Any, title: str) -> None:
    """Raises an error if the code calls TensorFlow when it runs.

    Its construction may use tf.keras.
    """
    functions = [code]
    if isinstance(code, type):
        # A back end adds base classes of its own.
        libraries = ("keras", "tensorflow", "torch", "builtins")
        kinds = [kind for kind in code.__mro__ if package_of(kind) not in libraries]
        making = ("__init__", "build", "get_config", "from_config")
        functions = [f for kind in kinds for name, f in vars(kind).items() if name not in making]
    if any(calls_tensorflow(function, set()) for function in functions if callable(function)):
        raise InputError(f"{title} calls TensorFlow itself, and Abreast runs on PyTorch", PORTING)
