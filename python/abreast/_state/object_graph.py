"""Walks everything reachable from some objects through attributes, closures and globals."""

import argparse
import dataclasses
import functools
import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from abreast._installation import PACKAGE_FOLDER
from abreast._state import plain_values

LIBRARIES = (
    "<frozen",
    f"{sysconfig.get_path('stdlib')}/",
    f"{Path(torch.__file__).parent}/",
    f"{PACKAGE_FOLDER}/",
)
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"} | {
    "_flat_weights",
    "_flat_weight_refs",
}
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
# Keras uses these attributes for its own bookkeeping.
KERAS_FUNCTIONS = ("train_function", "test_function", "predict_function")
KERAS_INTERNALS = {
    *("name", "built", "training", "history", "optimizer", "input_spec", "supports_jit"),
    *("stop_training", "stop_evaluating", "stop_predicting", *KERAS_FUNCTIONS),
}


@dataclasses.dataclass
class Scope:
    """A set of named values, such as an object's attributes, with functions that modify them."""

    owner: Any
    entries: dict[Any, Any]
    put: Callable[[Any, Any], object]
    drop: Callable[[Any], object] = lambda _: None

    @staticmethod
    def of(owner: Any, mapping: Any, keys: Iterable[Any] | None = None) -> "Scope":
        entries = {key: mapping[key] for key in (mapping if keys is None else keys)}
        return Scope(owner, entries, mapping.__setitem__, mapping.__delitem__)


@functools.cache
def is_user_file(path: str) -> bool:
    is_installed = "/site-packages/" in path or "/dist-packages/" in path
    return not is_installed and not path.startswith(LIBRARIES)


def is_user_module(name: str) -> bool:
    """Returns whether the module is the user's.

    A worker has not imported the module of a class that was pickled by value.
    """
    path = getattr(sys.modules.get(name), "__file__", None)
    return (
        name == "__main__" or name not in sys.modules or (path is not None and is_user_file(path))
    )


def is_user_code(value: Any) -> bool:
    """Returns whether a function, a class or a module is the user's rather than a library's."""
    if isinstance(value, FunctionType):
        # __module__ would mislead, because a wrapper copies it from the wrapped function.
        path = value.__code__.co_filename
        return is_user_file(path) and (path != "<string>" or value.__module__ == "__main__")
    return is_user_module(value.__name__ if isinstance(value, ModuleType) else value.__module__)


@functools.lru_cache(2**14)
def names_in(code: CodeType) -> frozenset[str]:
    """Returns the names of the globals and attributes that the code uses."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


def is_keras_kind(value: Any, *kinds: str) -> bool:
    return any(
        kind.__name__ in kinds and kind.__module__.startswith("keras.")
        for kind in type(value).__mro__
    )


def has_state_dict(value: Any) -> bool:
    """Returns whether a library's object should be saved by state_dict(), not by its attributes."""
    kind = type(value)
    can = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    is_walked = isinstance(value, nn.Module | torch.optim.Optimizer | DataLoader)
    return can and not is_user_code(kind) and not is_walked


def is_traversed(value: Any) -> bool:
    """Returns whether to walk an object's attributes. Files, loggers and the like are skipped."""
    kinds = (nn.Module, torch.optim.Optimizer, DataLoader, Dataset, Sampler)
    return hasattr(value, "__dict__") and (
        isinstance(value, (*kinds, argparse.Namespace, SimpleNamespace))
        or is_user_code(type(value))
        or dataclasses.is_dataclass(value)
        or type(value).__name__.endswith("Config")
        or type(value).__module__.startswith(("torchvision.transforms", "albumentations"))
        or is_keras_kind(value, "KerasSaveable", "Callback", "PyDataset")
    )


def optimizer_state(optimizer: torch.optim.Optimizer) -> Scope:
    def put(_: str, state: Any) -> None:
        """Loads the state in place, since a wrapping optimizer may share the groups and the
        dictionary.
        """
        groups, held = optimizer.param_groups, optimizer.state
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        held.clear()
        held.update(optimizer.state)
        optimizer.param_groups, optimizer.state = groups, held

    return Scope(optimizer, {"state": optimizer.state_dict()["state"]}, put)


def slots_of(value: Any) -> Scope:
    slots = inspect.getmembers(type(value), inspect.ismemberdescriptor)
    entries = {name: getattr(value, name) for name, _ in slots if hasattr(value, name)}
    put, drop = (functools.partial(x, value) for x in (object.__setattr__, object.__delattr__))
    return Scope(value, entries, put, drop)


class ObjectGraph:
    """Finds the scopes that the roots reach, under paths that are the same in every process.

    Objects whose ids are in `hidden` are skipped. `follows` selects which of a scope's keys to
    visit.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        hidden: Collection[int] = (),
        follows: Callable[[Scope], Iterable[Any]] = lambda scope: scope.entries,
    ) -> None:
        self.hidden = hidden
        self.follows = follows
        self.scopes: dict[str, Scope] = {}
        # This maps each object's id to its path and itself.
        self.found: dict[int, tuple[str, Any]] = {}
        self.waiting = deque(roots.items())
        while self.waiting:
            path, value = self.waiting.popleft()
            if id(value) not in self.found and id(value) not in hidden:
                self.found[id(value)] = path, value
                self.visit(path, value)

    def entries(self) -> Iterator[tuple[str, Scope, Any, Any]]:
        for path, scope in self.scopes.items():
            for key, value in scope.entries.items():
                yield path, scope, key, value

    def add(self, path: str, scope: Scope) -> None:
        while path in self.scopes:  # Two classes or functions may share a name.
            path += "'"
        scope.entries = {key: scope.entries[key] for key in self.follows(scope)}
        self.scopes[path] = scope
        for key, value in scope.entries.items():
            if not plain_values.is_plain(value, self.hidden):
                self.waiting.append((name_of(path, key), value))

    def add_parts(self, path: str, parts: Iterable[Any]) -> None:
        self.add(path, Scope(None, dict(enumerate(parts)), lambda *_: None))

    def visit(self, path: str, value: Any) -> None:
        if isinstance(value, Scope):
            self.add(path, value)
        elif isinstance(value, FunctionType):
            self.visit_function(path, value)
        elif isinstance(value, MethodType):
            self.add_parts(path, (value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            self.add_parts(path, (value.func, value.args, value.keywords))
        elif isinstance(value, staticmethod | classmethod | property):
            self.waiting.append(
                (path, value.fget if isinstance(value, property) else value.__func__)
            )
        elif isinstance(value, type):
            self.visit_class(value)
        elif isinstance(value, torch.Tensor | ModuleType):
            pass
        elif plain_values.is_container(value):
            self.visit_container(path, value)
        elif has_state_dict(value):
            state = {"state": value.state_dict()}
            self.add(path, Scope(value, state, lambda _, new: value.load_state_dict(new)))
        elif is_traversed(value):
            self.visit_object(path, value)
        elif getattr(type(value), "__slots__", None) and is_user_code(type(value)):
            self.add(path, slots_of(value))
            self.waiting.append(("", type(value)))

    def visit_container(self, path: str, value: Any) -> None:
        if len(value) > plain_values.MAX_ITEMS:
            return
        if isinstance(value, dict):
            self.add(path, Scope.of(value, value, [k for k in value if isinstance(k, str | int)]))
        elif isinstance(value, list):
            self.add(path, Scope(value, dict(enumerate(value)), value.__setitem__))
        elif not isinstance(value, set):
            self.add_parts(path, value)

    def visit_class(self, kind: type) -> None:
        if not is_user_code(kind):
            return
        entries = {
            key: value
            for key, value in vars(kind).items()
            if not key.startswith(("__", "_abc_")) or isinstance(value, FunctionType)
        }
        self.add(kind.__name__, Scope(kind, entries, functools.partial(setattr, kind)))
        self.waiting += (("", base) for base in kind.__bases__)

    def visit_function(self, path: str, function: FunctionType) -> None:
        if wrapped := getattr(function, "__wrapped__", None):
            self.waiting.append((path, wrapped))
        if not is_user_code(function):
            return
        code, module_globals = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        names = sorted(names_in(code))
        entries = {
            name: module_globals[name]
            for name in names
            if name in module_globals and name[:2] != "__"
        }
        for name, cell in cells.items():
            with suppress(ValueError):  # An empty cell raises it.
                entries[name] = cell.cell_contents
        if function.__defaults__ or function.__kwdefaults__:
            entries["(defaults)"] = function.__defaults__, function.__kwdefaults__

        def put(name: str, value: Any) -> None:
            if name in cells:
                cells[name].cell_contents = value
            elif name.isidentifier():
                module_globals[name] = value

        self.add(path, Scope(function, entries, put))
        for name, module in entries.items():
            if isinstance(module, ModuleType) and is_user_code(module):
                used = [key for key in names if key in vars(module) and key[:2] != "__"]
                self.add(name_of(path, name), Scope.of(module, vars(module), used))

    def visit_object(self, path: str, value: Any) -> None:
        attributes = vars(value)
        keys = [key for key in attributes if not key.startswith("_abreast")]
        hooks: Iterable[str] = ()
        if is_keras_kind(value, "KerasSaveable"):
            keys = [k for k in keys if k[0] != "_" and k not in KERAS_INTERNALS]
            keys += [key for key in ("_trainable", "_fn_kwargs") if key in attributes]
        elif isinstance(value, nn.Module):
            keys = [key for key in keys if key not in MODULE_INTERNALS]
            hooks = MODULE_HOOKS
            for kind in ("modules", "parameters", "buffers"):
                if members := attributes[f"_{kind}"]:
                    self.add(f"{path}:{kind}", Scope.of(value, members))
        elif isinstance(value, torch.optim.Optimizer):
            unwanted = ("state", "step", "defaults", "_opt_called", "_zero_grad_profile_name")
            keys = [key for key in keys if key not in unwanted and not key.endswith("_hooks")]
            if isinstance(step := attributes.get("step"), FunctionType) and is_user_code(step):
                keys.append("step")
            hooks = OPTIMIZER_HOOKS
            if id(value.state) not in self.hidden:
                self.add(f"{path}:state", optimizer_state(value))
        self.add(path, Scope.of(value, attributes, keys))
        if functions := [hook for name in hooks for hook in attributes.get(name, {}).values()]:
            self.add_parts(f"{path}.hooks", functions)
        self.waiting.append(("", type(value)))


def name_of(path: str, key: Any) -> str:
    """Returns the name of a location as a user would write it."""
    owner = path.partition(":")[0]
    return f"{owner}[{key}]" if isinstance(key, int) else f"{owner}.{key}".lstrip(".")
