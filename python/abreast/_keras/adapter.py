"""Sends a Keras model to the workers of fit(), and loads the results back into it."""

import json
import shutil
import sys
import tempfile
import zipfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import FunctionType
from typing import Any
from unittest.mock import patch

import h5py
import keras
import torch

from abreast._keras.archive import ModelArchive, own_schedule, without_own_schedule
from abreast._keras.check import KerasCheck
from abreast._keras.identity import describe_keras, seed_state
from abreast._keras.rebuild import LayerConfig
from abreast._keras.records import PORTING, refuse_tensorflow
from abreast._keras.variables import load_unsaved, paths_in, save_unsaved, states_in
from abreast._model import placement, self_check
from abreast._model.adapter import ModelAdapter, describe_structure, is_named
from abreast._model.payload import Payload
from abreast._native import engine
from abreast._state import identity, plain_values
from abreast._state.tracker import StateTracker
from abreast._utils import nested
from abreast._utils.packages import package_of
from abreast.errors import InputError

COMPILED = ("optimizer", "loss", "loss_weights", "metrics", "weighted_metrics")


def is_graph(layer: Any) -> bool:
    return isinstance(layer, keras.Sequential) or type(layer).__name__ == "Functional"


def layers_in(model: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the model's layers, under the names that the engine gives them."""
    if not is_graph(model):
        return {model.name: model}
    found: dict[str, Any] = {}
    for layer in getattr(model, "operations", model.layers):
        if is_graph(layer):
            found |= layers_in(layer, f"{prefix}{layer.name}/")
        elif not isinstance(layer, keras.layers.InputLayer):
            found[prefix + layer.name] = layer
    return found


def port_names(ports: Any) -> list[str] | None:
    if isinstance(ports, dict):
        return sorted(ports)
    return (
        None
        if ports is None
        else [port._keras_history.operation.name for port in keras.tree.flatten(ports)]
    )


class KerasAdapter(ModelAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if not model.built:
            raise InputError(
                f"{model.name} has no weights yet", "give it a keras.Input, or call it once"
            )
        self.layers = layers_in(model)
        self.keeps_optimizer = self.keeps_state = self.keeps_loss = True
        self.archive: ModelArchive
        self.first_options: dict[str, Any] = {}  # These are the optimizer's options.
        self.known_options: dict[str, Any] = {}

    @property
    def optimizer(self) -> Any:
        """Returns the Keras optimizer that the engine's optimizer mirrors, if there is one."""
        optimizer = getattr(self.model, "optimizer", None) if self.keeps_optimizer else None
        return getattr(optimizer, "inner_optimizer", optimizer)

    @property
    def rate(self) -> float | None:
        optimizer = getattr(self.model, "optimizer", None)
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        has_rate = optimizer is not None and not callable(getattr(inner, "_learning_rate", 0))
        return float(optimizer.learning_rate) if optimizer is not None and has_rate else None

    @rate.setter
    def rate(self, rate: float | None) -> None:
        if rate is not None and self.rate is not None:
            self.model.optimizer.learning_rate = rate

    def compiled_with(self) -> dict[str, Any]:
        arguments = self.model._compile_config.config if self.model.compiled else {}
        return {name: arguments.get(name) for name in COMPILED if name in arguments}

    def extract_objects(self, options: dict[str, Any], payload: Payload, has_loss: bool) -> None:
        names = [
            name for name in ("optimizer", "loss", "metrics") if not is_named(options.get(name))
        ]
        objects = {name: options.pop(name) for name in names}
        if not isinstance(
            objects.get("optimizer", keras.optimizers.Optimizer), type | keras.optimizers.Optimizer
        ):
            raise InputError(
                "a Keras model takes a Keras optimizer", "a torch.optim one works in abreast.Loop"
            )
        if objects:
            self.model.compile(**self.compiled_with() | objects)

        def are_absent(*names: str) -> bool:
            return all(options.get(name) is None for name in names)

        self.keeps_optimizer = are_absent("optimizer")
        self.keeps_state = are_absent("optimizer", "schedule", "freeze")
        self.keeps_loss = has_loss and are_absent("loss") and bool(self.compiled_with().get("loss"))
        self.state = StateTracker(payload.objects, lambda: set(map(id, self.model.weights)))
        if is_graph(self.model):
            functional = getattr(self.model, "_functional", None) or self.model
            payload.batch_spec.input_names = port_names(functional.input)
            payload.batch_spec.output_names = port_names(functional.output)

    def user_code(self) -> dict[str, Any]:
        """Returns the user's classes and functions, under the names that Keras stores."""
        found: dict[str, Any] = {}
        holders = [
            *self.model._flatten_layers(),
            *self.layers.values(),
            *nested.leaves(self.compiled_with()),
            own_schedule(self.optimizer),
        ]
        for holder in holders:
            title = f"'{holder.name}' ({type(holder).__name__})" if hasattr(holder, "name") else ""
            for value in [holder, *getattr(holder, "__dict__", {}).values()]:
                code = value if isinstance(value, FunctionType) else type(value)
                is_storable = isinstance(value, FunctionType) or hasattr(value, "get_config")
                if is_storable and package_of(code) == "tensorflow":
                    raise InputError(f"{title} uses TensorFlow's {code.__name__}", PORTING)
                if is_storable and package_of(code) != "keras" and not hasattr(code, "__wrapped__"):
                    refuse_tensorflow(code, title or code.__name__)
                    found |= {code.__name__: code, keras.saving.get_registered_name(code): code}
        return found

    def undecayed(self) -> list[str]:
        if self.optimizer is None or not self.optimizer.weight_decay:
            return []
        spared = [
            x for x in self.model.trainable_weights if not self.optimizer._use_weight_decay(x)
        ]
        paths = paths_in(self.model) if spared else {}
        return [paths[id(variable)] for variable in spared]

    def send(self, request: engine.Request, payload: Payload, folder: Path, batch: Any) -> None:
        is_schedule_free = type(self.optimizer).__name__ == "ScheduleFreeAdamW"
        if is_schedule_free and payload.trains and keras.backend.backend() == "jax":
            raise InputError(
                "Keras' ScheduleFreeAdamW updates differently on JAX, and Abreast follows PyTorch",
                "run the script with KERAS_BACKEND=torch, or use another optimizer",
            )
        exact_types = {"float64"} | (set() if payload.has_small_numbers else {"int32", "int64"})
        self.archive = ModelArchive(self.model, self.user_code(), exact_types)
        self.archive.write(folder / "model", is_general=False)
        request.model, request.undecayed = str(folder / "model"), self.undecayed()
        self.first_options = self.optimizer_options()
        if batch is not None:
            self.check(payload, folder / "model", batch)
        payload.keras_objects = self.archive.live
        if keras.backend.backend() != "torch":
            pairs = zip(self.archive.live, self.archive.records, strict=True)
            payload.keras_objects = [
                LayerConfig.of(x, record, self.archive.user_code) for x, record in pairs
            ]
        request.user.model_name = self.model.name
        kinds = [type(layer).__name__ for layer in self.layers.values()]
        shapes = [tuple(weight.shape) for weight in self.model.weights]
        request.user.facts |= {"the model": describe_structure("Keras model", (kinds, shapes))}
        for layer, device in reversed(placement.rules_for(self.layers)):
            request.place_first(layer, device)

    def check(self, payload: Payload, folder: Path, batch: Any) -> None:
        """Compares the engine with Keras on a few samples.

        If the built-in layers disagree, it falls back to Keras' own layers, and if those disagree
        too, it raises an error.
        """
        is_torch = keras.backend.backend() == "torch"
        if self.archive.live and not is_torch:  # Such layers run only in the workers.
            return
        if states := states_in(self.model):  # They fix the size of a batch.
            rows = torch.arange(states[0].shape[0], device="cpu")
            batch = nested.map_batch(lambda tensor: tensor[rows % len(tensor)], batch)
        check = KerasCheck(self.model, batch, self.keeps_loss, payload.trains)
        expected = self_check.try_compute(check)
        if isinstance(expected, str):
            print(f"note: {expected}", file=sys.stderr)
            return

        def difference() -> str | None:
            has_optimizer = payload.trains and self.optimizer is not None
            return check.difference(
                expected,
                folder,
                self.archive.live,
                payload.batch_spec,
                self.undecayed() if has_optimizer else None,
            )

        try:
            found = difference()
        except InputError:  # The job reports this better, or has options that resolve it.
            return
        if found and is_torch and not found.startswith("the update"):
            print(
                f"note: with the engine's own layers and losses, {found}; Keras' will run instead",
                file=sys.stderr,
            )
            shutil.rmtree(folder)
            self.archive.write(folder, is_general=True)
            found = difference()
        if found:
            raise InputError(
                f"the engine would not train {self.model.name} as Keras does: {found}",
                "a loss may read only its labels and the outputs, and an optimizer must be Keras' "
                "own. A loop of your own, with abreast.Loop, runs any Keras model as it is",
            )
        if self.archive.live:
            payload.check, payload.expected = check, expected

    def describe(self, are_weights_fixed: bool) -> identity.RunDetails:
        return describe_keras(self.archive, self.optimizer, self.undecayed(), are_weights_fixed)

    def seed_state(self) -> tuple[int, str] | None:
        return seed_state()

    def weights(self) -> list[Any]:
        """Leaves out the learning rate, which is sent separately."""
        has_state = self.keeps_state and self.optimizer is not None
        state = self.model.optimizer.variables if has_state else []
        return [
            *self.model.weights,
            *self.states(),
            *(x for x in state if x.name != "learning_rate"),
        ]

    def states(self) -> list[Any]:
        return states_in(self.model)

    def load_states(self, file: Path) -> None:
        load_unsaved(self.model, file)

    def ids(self) -> set[int]:
        return super().ids() | set(map(id, self.model._flatten_layers()))

    def fixed_settings(self) -> dict[str, Any]:
        built_in = StateTracker(
            lambda: {x.name: x for x in self.archive.built_in}, self.state.hidden
        )
        settings = {
            f"{path}.{key}": plain_values.signature(value) if is_plain else id(value)
            for (path, key), _, value, is_plain in built_in.entries()
            if not isinstance(value, dict | list | tuple)
        }
        trainable = {f"whether {x.path} learns": x.trainable for x in self.model.weights}
        compiled = id(getattr(self.model, "_compile_loss", None)), id(self.optimizer)
        return trainable | settings | {"what the model is compiled with": compiled}

    def built_in_optimizer(self) -> dict[str, Any]:
        return {} if self.optimizer is None else {"optimizer": self.optimizer}

    def optimizer_options(self) -> dict[str, Any]:
        with without_own_schedule(self.optimizer):
            config = {} if self.optimizer is None else self.optimizer.get_config()
        return {key: value for key, value in config.items() if key != "learning_rate"}

    def forget_optimizer_changes(self) -> None:
        self.known_options = self.first_options

    def optimizer_changes(self) -> str:
        known, self.known_options = self.known_options, self.optimizer_options()
        changes = {key: x for key, x in self.known_options.items() if x != known[key]}
        return json.dumps(changes, default=float) if changes else ""

    def optimizer_in_file(self, is_there: bool) -> AbstractContextManager[Any]:
        optimizer = getattr(self.model, "optimizer", None)
        if optimizer is None or not (is_there and self.keeps_state):
            return patch.dict(vars(self.model), optimizer=None)
        if not optimizer.built:
            optimizer.build(self.model.trainable_variables)
        return nullcontext()

    def load_weights(self, file: Path) -> None:
        with h5py.File(file) as stored:
            suffix = ".h5" if "model_weights" in stored else ".weights.h5"
        with tempfile.TemporaryDirectory() as folder, self.optimizer_in_file(True):
            (link := Path(folder) / f"staged{suffix}").symlink_to(file)
            self.model.load_weights(link)
        load_unsaved(self.model, file)

    def save_weights(self, file: Path) -> None:
        with tempfile.TemporaryDirectory() as folder, self.optimizer_in_file(True):
            self.model.save_weights(saved := Path(folder) / "changed.weights.h5")
            save_unsaved(self.model, saved)
            shutil.copyfile(saved, file)

    def load_result(self, out: Path, step: int | None) -> None:
        files = [file for file in (out / "model.keras", out / "model.h5") if file.exists()]
        file = max(files, key=lambda file: file.stat().st_mtime_ns)
        with self.optimizer_in_file(is_archive := zipfile.is_zipfile(file)):
            self.model.load_weights(file)
        with (zipfile.Path(file, "model.weights.h5") if is_archive else file).open("rb") as weights:
            load_unsaved(self.model, weights)
        super().load_result(out, step)

    def for_callbacks(self) -> Any:
        return self.model
