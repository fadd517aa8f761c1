"""The worker of fit(), evaluate(), predict() and plan(), where those have Python code to run."""

import functools
import json
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.data import TensorDataset

from abreast import _data_state, _files, _losses, _self_check, _shipping, _sources, _trees
from abreast._data_state import DataState
from abreast._module import ModuleModel
from abreast._native import engine
from abreast._optimizers import Optimizers, from_bytes, to_bytes
from abreast._sources import Length, Nesting
from abreast._state import Changes, State, is_small
from abreast._weights import Weights


@dataclass
class Cargo:
    """All that only a Python worker can take."""

    trains: bool = False
    module: torch.nn.Module | None = None
    init: Any = None
    optimizer: torch.optim.Optimizer | None = None
    schedulers: list[Any] = field(default_factory=list)  # that step when the optimizer has
    scores: list[Any] = field(default_factory=list)  # the loss, and then metrics
    keras_objects: list[Any] = field(default_factory=list)  # layers, losses and metrics
    data: Any = None
    validation: Any = None
    lengths: tuple[Length, Length] = Length("steps_per_epoch"), Length("validation_steps")
    has_small_numbers: bool = False  # float32 holds all whole numbers of the inputs
    nesting: Nesting = field(default_factory=Nesting)
    check: _self_check.Check | None = None
    expected: _self_check.Observation | str = ""
    # Those of modules and classes that a worker imports anew, as the script has set them.
    global_values: Changes = field(default_factory=dict)

    def is_empty(self) -> bool:
        return (
            self.module is None
            and not self.keras_objects
            and self.data is None
            and self.validation is None
        )

    def objects(self) -> dict[str, Any]:
        """Those whose state goes into checkpoints, and back to the user."""
        named = {
            "model": self.module,
            "optimizer": self.optimizer,
            "loss": next(iter(self.scores), None),
            "metrics": tuple(self.scores[1:]) or None,
            "schedulers": tuple(self.schedulers) or None,
            "keras": tuple(self.keras_objects) or None,
        }
        return {name: value for name, value in named.items() if value is not None}

    def weight_ids(self) -> set[int]:
        """Of what the engine keeps."""
        variables = [x for each in self.keras_objects for x in getattr(each, "weights", [])]
        own = set() if self.module is None else Weights(self.module).ids()
        return own | {*map(id, variables), id(getattr(self.optimizer, "state", self))}

    def globals(self) -> State:
        roots = self.objects() | {"data": self.data, "validation": self.validation}
        return State(lambda: roots, self.weight_ids)

    def data_state(self) -> DataState:
        roots = {"data": self.data, "validation": self.validation}
        return DataState(lambda: roots, lambda: set(map(id, self.objects().values())))

    def engine_tensors(self) -> list[Any]:
        """A worker may need only some of these, and have no room for all."""
        stored = [] if self.module is None else Weights(self.module).stored
        states = _trees.leaves(list(self.optimizer.state.values())) if self.optimizer else []
        plain = [data for data in (self.data, self.validation) if type(data) is TensorDataset]
        parameters = [weight.tensor for weight in stored if not weight.is_buffer]
        model = getattr(self.check, "model", None)
        layers = [*self.keras_objects, *([model] if self.module is None else [])]
        parameters += [x._value for layer in layers for x in getattr(layer, "weights", [])]
        return [*parameters, *states, *(x for data in plain for x in data.tensors)]

    def send(self, folder: Path) -> list[str]:
        """Returns the workers' command."""
        kinds = FunctionType | ModuleType | type
        self.global_values = self.globals().values(
            lambda holder, value: isinstance(holder.owner, kinds) and is_small(value)
        )
        _shipping.pack(self, folder, set(map(id, self.engine_tensors())))
        (folder / "path.json").write_text(json.dumps([os.fspath(entry) for entry in sys.path]))
        return [sys.executable, "-c", "from abreast._worker import main; main()", str(folder)]


def object_state(
    state: State,
    of_data: DataState,
    always: Callable[[], set[int]] = set,
    before: Callable[[], None] = lambda: None,
) -> engine.ObjectState:
    """`always` are the ids of buffers that each run of a script may draw anew."""
    received: Changes = {}  # for the data, since what a worker changes there is its own

    def save() -> bytes:
        before()
        kept = always()
        buffers = state.values(lambda _, value: id(value) in kept and is_small(value))
        return to_bytes(_data_state.joined(buffers | state.changes(), received))

    def load(data: bytes) -> None:
        before()
        changes = from_bytes(data, engine.device())
        new = _data_state.taken_from(changes)
        of_data.restore(new, "a callback")
        received.update(new)
        state.restore(changes, "the model")

    state.begin()
    return engine.ObjectState(save, load)


def run_keras(cargo: Cargo, data: engine.Source | None, validation: engine.Source | None) -> None:
    if not cargo.keras_objects:
        objects = object_state(State(dict), cargo.data_state())
        engine.run_job(None, None, data, validation, [], None, 0, objects)
    from abreast._keras_code import KerasCode, share_normalization
    from abreast._keras_rebuilding import Rebuilt

    share_normalization()
    cargo.keras_objects = [x.make() if isinstance(x, Rebuilt) else x for x in cargo.keras_objects]
    code, state = (
        KerasCode(cargo.keras_objects, torch.device(engine.device())),
        State(cargo.objects, cargo.weight_ids),
    )
    undo_planning = functools.cache(state.snapshot())  # which then runs once
    code.before_running = lambda: undo_planning() if engine.steps() > 0 else None
    objects = object_state(state, cargo.data_state(), before=undo_planning)
    engine.run_job(None, code.for_engine(), data, validation, [], None, 0, objects)


def run_module(
    cargo: Cargo,
    module: torch.nn.Module,
    data: engine.Source | None,
    validation: engine.Source | None,
) -> None:
    if engine.trains() and not module.training:
        module.train()
    model = ModuleModel(module, cargo.nesting, cargo.init)
    model.companions = cargo.objects()
    scores = [
        (_losses.name_of(score), _losses.measuring(model, score, index == 0 and engine.trains()))
        for index, score in enumerate(cargo.scores)
    ]
    objects = object_state(
        State(cargo.objects, model.hidden),
        cargo.data_state(),
        lambda: {id(x.current) for x in model.weights.constants if x.is_persistent},
    )
    if cargo.optimizer is None:
        engine.run_job(
            lambda x: model.describe(x, None), None, data, validation, scores, None, 0, objects
        )
    own = Optimizers([cargo.optimizer], model.weights)
    own.after_step = lambda: [scheduler.step() for scheduler in cargo.schedulers]
    warnings.filterwarnings("ignore", ".*`optimizer.step..`")  # a scheduler's wrapper stayed behind
    model.after_adopting, model.settings = own.follow_weights, own.settings
    optimizer = own.for_engine(lambda: model.gradients)
    engine.run_job(
        lambda x: model.describe(x, own.ids),
        None,
        data,
        validation,
        scores,
        optimizer,
        own.rate,
        objects,
    )


def run(cargo: Cargo) -> None:
    cargo.globals().apply(cargo.global_values)
    if cargo.check and engine.rank() == 0:
        _self_check.verify(cargo.check, cargo.expected)
    data, validation = (
        None if source is None else _sources.open_source(source, cargo.nesting, shuffles, length)
        for source, shuffles, length in [
            (cargo.data, engine.trains() and engine.shuffles(), cargo.lengths[0]),
            (cargo.validation, False, cargo.lengths[1]),
        ]
    )
    if cargo.module is None:
        run_keras(cargo, data, validation)
    else:
        run_module(cargo, cargo.module, data, validation)


def main() -> None:
    _files.writer.is_on = False  # no script runs here, and each worker has samples of its own
    folder = Path(sys.argv[1])
    sys.path[:] = json.loads((folder / "path.json").read_text())
    os.environ["KERAS_BACKEND"] = "torch"
    run(_shipping.unpack(folder, torch.device(engine.device())))
