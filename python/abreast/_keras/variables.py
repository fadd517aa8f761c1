"""Finds where Keras stores each variable in a file, which is the engine's name for it.

Keras leaves out a stateful layer's states, and stores a weight with LoRA's factors added in. Those
variables travel in groups of their own, which Keras does not read.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

import h5py
import keras
from keras.src.saving import saving_lib


class PathRecorder(saving_lib.H5IOStore):  # type: ignore[misc]
    def __init__(self) -> None:
        self.groups: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
        return self.groups.setdefault(path, {})


def layers_within(layer: Any) -> list[Any]:
    return layer._flatten_layers() if isinstance(layer, keras.Layer) else []


def lora_variables(layer: Any) -> list[Any]:
    """Returns the layer's frozen weight and its two factors, if it has those."""
    if not getattr(layer, "lora_enabled", False):
        return []
    name = "kernel" if hasattr(layer, "lora_kernel_a") else "embeddings"
    return [getattr(layer, x) for x in (f"_{name}", f"lora_{name}_a", f"lora_{name}_b")]


def own_states(layer: Any) -> list[Any]:
    is_stateful = isinstance(layer, keras.layers.RNN) and layer.stateful
    return keras.tree.flatten(layer.states) if is_stateful else []


def states_in(model: Any) -> list[Any]:
    return [state for layer in layers_within(model) for state in own_states(layer)]


def own_unsaved(layer: Any) -> dict[str, Any]:
    """Returns the variables that Keras does not store as they are, by their keys in its group."""
    states = {f"state_{index}": state for index, state in enumerate(own_states(layer))}
    return states | dict(zip(("0", "lora_a", "lora_b"), lora_variables(layer), strict=False))


def unsaved_in(model: Any) -> list[Any]:
    return [x for layer in layers_within(model) for x in own_unsaved(layer).values()]


def paths_in(layer: Any) -> dict[int, str]:
    """Returns each variable's path in a weights file, keyed by the variable's id."""

    def save_all(owner: Any, store: dict[str, Any]) -> None:
        type(owner).save_own_variables(owner, store)
        store |= own_unsaved(owner)

    with ExitStack() as stack:
        for owner in filter(own_unsaved, layers_within(layer)):
            saver = functools.partial(save_all, owner)
            stack.enter_context(patch.dict(vars(owner), save_own_variables=saver))
        saving_lib._save_state(layer, recorder := PathRecorder(), None, "", set())
    return {
        id(variable): f"{group}/vars/{key}".lstrip("/")
        for group, entries in reversed(recorder.groups.items())
        for key, variable in entries.items()
        if isinstance(variable, keras.Variable)
    }


def save_unsaved(model: Any, file: Path) -> None:
    """Adds them to a weights file that Keras has written."""
    if variables := unsaved_in(model):
        paths = paths_in(model)
        with h5py.File(file, "a") as stored:
            for variable in variables:
                stored[f"given/{paths[id(variable)]}"] = variable.numpy()


def load_unsaved(model: Any, file: Path | IO[bytes]) -> None:
    """Takes those that a file of the engine's has."""
    if variables := unsaved_in(model):
        paths = paths_in(model)
        with h5py.File(file) as stored:
            for variable in variables:
                if (path := f"last/{paths[id(variable)]}") in stored:
                    variable.assign(stored[path][...])


@contextmanager
def preserved(variables: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for variable in variables:
            stack.callback(variable.assign, keras.ops.stop_gradient(keras.ops.copy(variable.value)))
        yield
