"""A Keras model, as fit() sends it off and brings its weights back."""

import json
import tempfile
import warnings
import zipfile
from pathlib import Path
from types import FunctionType
from typing import Any
from unittest.mock import patch

import keras

from abreast import _placement, _trees
from abreast._keras_records import PORTING, home_of, is_code, records_in, refuse_tensorflow
from abreast._native import engine
from abreast._trainee import Trainee, is_named, structure
from abreast._worker import Cargo
from abreast.errors import InputError

COMPILED = ("optimizer", "loss", "loss_weights", "metrics", "weighted_metrics")


def is_graph(layer: Any) -> bool:
    return isinstance(layer, keras.Sequential) or type(layer).__name__ == "Functional"


def layers_in(model: Any, prefix: str = "") -> dict[str, Any]:
    """Under the names that the engine gives them."""
    if not is_graph(model):
        return {model.name: model}
    found: dict[str, Any] = {}
    for layer in getattr(model, "operations", model.layers):
        if is_graph(layer):
            found |= layers_in(layer, f"{prefix}{layer.name}/")
        elif not isinstance(layer, keras.layers.InputLayer):
            found[prefix + layer.name] = layer
    return found


def with_a_name(function: Any) -> Any:
    """Keras would store a lambda as bytecode, without the names that it uses."""
    if getattr(function, "__name__", "") != "<lambda>":
        return function
    name = f"lambda_{function.__code__.co_firstlineno}"
    return FunctionType(
        function.__code__, function.__globals__, name, function.__defaults__, function.__closure__
    )


def port_names(ports: Any) -> list[str] | None:
    if isinstance(ports, dict):
        return sorted(ports)
    return (
        None
        if ports is None
        else [port._keras_history.operation.name for port in keras.tree.flatten(ports)]
    )


class KerasTrainee(Trainee):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if not model.built:
            raise InputError(
                f"{model.name} has no weights yet", "give it a keras.Input, or call it once"
            )
        for method in ("train_step", "test_step", "compute_loss"):
            if home_of(getattr(type(model), method)) != "keras":
                refuse_tensorflow(getattr(type(model), method), f"{type(model).__name__}.{method}")
                raise InputError(
                    f"{type(model).__name__} has its own {method}, which fit() would not call",
                    "write it as a custom loop, with abreast.Loop",
                )
        self.layers = layers_in(model)
        self.keeps_optimizer = True

    def compiled_with(self) -> dict[str, Any]:
        arguments = self.model._compile_config.config if self.model.compiled else {}
        return {name: arguments.get(name) for name in COMPILED if name in arguments}

    def take_options(self, options: dict[str, Any], cargo: Cargo, has_loss: bool) -> None:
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
        arguments = self.compiled_with() | objects
        scores = _trees.leaves(
            [arguments.get(name) for name in ("loss", "metrics", "weighted_metrics")]
        )
        if objects or any(with_a_name(score) is not score for score in scores):
            self.model.compile(
                **{
                    name: keras.tree.map_structure(with_a_name, value)
                    for name, value in arguments.items()
                }
            )
        self.keeps_optimizer = all(
            options.get(name) is None for name in ("optimizer", "schedule", "freeze")
        )
        if is_graph(self.model):
            functional = getattr(self.model, "_functional", None) or self.model
            cargo.nesting.input_names = port_names(functional.input)
            cargo.nesting.output_names = port_names(functional.output)

    def own_code(self) -> dict[str, Any]:
        """The user's classes and functions, under the names that Keras stores."""
        found: dict[str, Any] = {}
        holders = [
            *self.model._flatten_layers(),
            *self.layers.values(),
            *_trees.leaves(self.compiled_with()),
        ]
        for holder in holders:
            title = f"'{holder.name}' ({type(holder).__name__})" if hasattr(holder, "name") else ""
            for value in [holder, *getattr(holder, "__dict__", {}).values()]:
                code = value if isinstance(value, FunctionType) else type(value)
                is_storable = isinstance(value, FunctionType) or hasattr(value, "get_config")
                if is_storable and home_of(code) == "tensorflow":
                    raise InputError(f"{title} uses TensorFlow's {code.__name__}", PORTING)
                if is_storable and home_of(code) != "keras" and not hasattr(code, "__wrapped__"):
                    refuse_tensorflow(code, title or code.__name__)
                    found |= {code.__name__: code, keras.saving.get_registered_name(code): code}
            if isinstance(holder, keras.layers.Lambda):
                found[f"Lambda {holder.name}"] = holder.function
        return found

    def send(self, request: engine.Request, cargo: Cargo, folder: Path) -> None:
        cargo.keras_code = self.own_code()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lambda")
            self.model.save(folder / "model", zipped=False)
        config = json.loads((folder / "model" / "config.json").read_text())
        cargo.needs_keras = any(is_code(record, cargo.keras_code) for record in records_in(config))
        request.model = str(folder / "model")
        request.own.model_name = self.model.name
        kinds = [type(layer).__name__ for layer in self.layers.values()]
        shapes = [tuple(weight.shape) for weight in self.model.weights]
        request.own.facts |= {"the model": structure("Keras model", (kinds, shapes))}
        for layer, device in reversed(_placement.rules_for(self.layers)):
            request.place_first(layer, device)

    def load(self, file: Path, with_optimizer: bool) -> None:
        optimizer = getattr(self.model, "optimizer", None)
        if optimizer is not None and with_optimizer and self.keeps_optimizer:
            if not optimizer.built:
                optimizer.build(self.model.trainable_variables)
            self.model.load_weights(file)
            return
        with patch.dict(vars(self.model), optimizer=None):
            self.model.load_weights(file)

    def load_draft(self, file: Path) -> None:
        import h5py

        with h5py.File(file) as stored:
            suffix = ".h5" if "model_weights" in stored else ".weights.h5"
        with tempfile.TemporaryDirectory() as folder:
            (link := Path(folder) / f"draft{suffix}").symlink_to(file)
            self.load(link, with_optimizer=True)

    def load_result(self, out: Path, with_optimizer: bool) -> None:
        files = [file for file in (out / "model.keras", out / "model.h5") if file.exists()]
        file = max(files, key=lambda file: file.stat().st_mtime_ns)
        self.load(file, with_optimizer=zipfile.is_zipfile(file))

    def for_callbacks(self) -> Any:
        return self.model
