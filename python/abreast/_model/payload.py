"""The Python objects that fit() sends to its workers."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.data import TensorDataset

from abreast._data.datasets import BatchSpec, EpochLength
from abreast._model import pickling, self_check
from abreast._model.weights import Weights
from abreast._native import engine
from abreast._sharding.pooled import host_copies
from abreast._state import dataset_tracker
from abreast._state.dataset_tracker import DatasetTracker
from abreast._state.serialization import from_bytes, to_bytes
from abreast._state.tracker import Changes, StateTracker, is_small
from abreast._state.undo_log import UndoLog


@dataclass
class Payload:
    """Holds the parts of a job that need a Python worker."""

    trains: bool = False
    module: torch.nn.Module | None = None
    init: Any = None
    optimizer: torch.optim.Optimizer | None = None
    schedulers: list[Any] = field(default_factory=list)  # These step after each optimizer step.
    scores: list[Any] = field(default_factory=list)  # The loss comes first, and then the metrics.
    keras_objects: list[Any] = field(default_factory=list)  # These are layers, losses and metrics.
    own_step: Any = None  # It is set if the module is a Keras model that takes its own steps.
    data: Any = None
    validation: Any = None
    lengths: tuple[EpochLength, ...] = ()  # These are of the data and the validation data.
    has_small_numbers: bool = False  # It is True if float32 holds all integer inputs exactly.
    batch_spec: BatchSpec = field(default_factory=BatchSpec)
    check: self_check.Check | None = None
    expected: self_check.CheckResult | str = ""
    # These are the script's values for the globals of modules and classes that a worker imports.
    global_values: Changes = field(default_factory=dict)

    def is_empty(self) -> bool:
        return (
            self.module is None
            and not self.keras_objects
            and self.data is None
            and self.validation is None
        )

    def objects(self) -> dict[str, Any]:
        """Returns the objects whose state is checkpointed and sent back to the user."""
        named = {
            "model": self.module,
            "optimizer": self.optimizer,
            "loss": next(iter(self.scores), None),
            "metrics": tuple(self.scores[1:]) or None,
            "schedulers": tuple(self.schedulers) or None,
            "keras": tuple(self.keras_objects) or None,
            "variables": self.own_step and self.own_step.variables,
        }
        return {name: value for name, value in named.items() if value is not None}

    def weight_ids(self) -> set[int]:
        """Returns the ids of the objects whose memory the engine owns."""
        variables = [x for each in self.keras_objects for x in getattr(each, "weights", [])]
        tensors = set() if self.module is None else Weights(self.module).ids()
        return tensors | {*map(id, variables), id(getattr(self.optimizer, "state", self))}

    def globals(self) -> StateTracker:
        roots = self.objects() | {"data": self.data, "validation": self.validation}
        return StateTracker(lambda: roots, self.weight_ids)

    def dataset_tracker(self) -> DatasetTracker:
        roots = {"data": self.data, "validation": self.validation}
        return DatasetTracker(lambda: roots, lambda: set(map(id, self.objects().values())))

    def engine_tensors(self) -> list[Any]:
        """Returns the tensors that the engine places, since a worker may not have room for them
        all.
        """
        stored = [] if self.module is None else Weights(self.module).stored
        states = pytree.tree_leaves([*self.optimizer.state.values()]) if self.optimizer else []
        plain = [data for data in (self.data, self.validation) if type(data) is TensorDataset]
        parameters = [weight.tensor for weight in stored if not weight.is_buffer]
        model = getattr(self.check, "model", None)
        layers = [*self.keras_objects, *([model] if self.module is None else [])]
        parameters += [x._value for layer in layers for x in getattr(layer, "weights", [])]
        return [*parameters, *states, *(x for data in plain for x in data.tensors)]

    def write(self, folder: Path) -> None:
        kinds = FunctionType | ModuleType | type
        self.global_values = self.globals().values(
            lambda scope, value: isinstance(scope.owner, kinds) and is_small(value)
        )
        pickling.pack(self, folder, set(map(id, self.engine_tensors())))
        (folder / "path.json").write_text(json.dumps([os.fspath(entry) for entry in sys.path]))


def object_state(
    state: StateTracker,
    datasets: DatasetTracker,
    always: Callable[[], set[int]] = set,
    before: Callable[[], None] = lambda: None,
) -> engine.ObjectState:
    """Lets the engine save and load the state of the user's objects.

    `always` returns the ids of buffers that are saved even if unchanged, because each run of a
    script may initialize them randomly.
    """
    # Only callbacks' changes to the data are saved, because a worker's own changes are local to it.
    received: Changes = {}

    def save() -> bytes:
        before()
        kept = always()
        buffers = state.values(lambda _, value: id(value) in kept and is_small(value))
        changes = buffers | state.changes()
        host_copies.keep(())
        return to_bytes(dataset_tracker.with_changes(changes, received))

    def load(data: bytes) -> None:
        before()
        changes = from_bytes(data, engine.device())
        new = dataset_tracker.pop_changes(changes)
        datasets.restore(new, "a callback")
        received.update(new)
        state.restore(changes, "the model")

    def rewind() -> None:
        undo.roll_back()
        undo.check(state)

    state.begin()
    undo = UndoLog()
    rewinder = undo.for_engine(lambda: undo.record([*state.roots().values()]), rewind)
    return engine.ObjectState(save, load, state.gather, rewinder)
