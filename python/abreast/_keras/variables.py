"""Finds where Keras stores each variable in a file, which is the engine's name for it."""

from typing import Any

import keras
from keras.src.saving import saving_lib


class PathRecorder(saving_lib.H5IOStore):  # type: ignore[misc]
    def __init__(self) -> None:
        self.groups: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
        return self.groups.setdefault(path, {})


def paths_in(layer: Any) -> dict[int, str]:
    """Returns each variable's path in a weights file, keyed by the variable's id."""
    saving_lib._save_state(layer, recorder := PathRecorder(), None, "", set())
    return {
        id(variable): f"{group}/vars/{key}".lstrip("/")
        for group, entries in reversed(recorder.groups.items())
        for key, variable in entries.items()
        if isinstance(variable, keras.Variable)
    }
