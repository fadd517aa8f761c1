"""Writes a live Keras model as a folder that the engine reads.

Keras' config omits much. So a layer, loss or metric that has no exact equivalent in the engine is
sent to the workers as an object, and its record in the config holds that object's index.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import FunctionType
from typing import Any
from unittest.mock import patch

import keras
from keras.saving import serialize_keras_object

from abreast._keras.records import LIVE, is_code, is_model_record
from abreast._keras.variables import save_unsaved
from abreast._state.object_graph import MODULE_HOOKS
from abreast._utils.packages import package_of

SCORES = ("loss", "metrics", "weighted_metrics")


def plain_record(value: Any) -> dict[str, Any]:
    """Returns a minimal record for a loss, metric or schedule that Keras cannot serialize."""
    name = getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__)
    if name == "<lambda>":
        name = f"lambda_{value.__code__.co_firstlineno}"
    if not isinstance(value, keras.losses.Loss | keras.metrics.Metric):
        return {"module": "builtins", "class_name": "function", "config": name}
    config = {"name": name} | {
        key: vars(value)[key] for key in ("reduction",) if key in vars(value)
    }
    return {"module": type(value).__module__, "class_name": type(value).__name__, "config": config}


def can_serialize(value: Any) -> bool:
    try:
        json.dumps(serialize_keras_object(value))
    except Exception:  # A user's get_config() may raise anything.
        return False
    return True


def has_state_outside_config(layer: Any) -> bool:
    """Returns whether the config omits something, such as a hook or a partly frozen layer."""
    for inner in layer._flatten_layers() if isinstance(layer, keras.Layer) else []:
        values = [variable._value for variable in inner._trainable_variables]
        if (
            "call" in vars(inner)
            or any(vars(inner).get(hooks) for hooks in MODULE_HOOKS)
            or any(x.trainable != layer.trainable for x in inner._trainable_variables)
            or any(hasattr(x, "_backward_hooks") and x._backward_hooks for x in values)
        ):
            return True
    return False


def is_unusual_image_layer(layer: Any) -> bool:
    """Returns whether it is given more than images, or has an option that the engine's lacks."""
    if ".image_preprocessing." not in type(layer).__module__:
        return False
    ranks = {tuple(len(x.shape) for x in node.input_tensors) for node in layer._inbound_nodes}
    is_lanczos = getattr(layer, "interpolation", "").startswith("lanczos")
    return ranks != {(4,)} or is_lanczos or getattr(layer, "pad_to_aspect_ratio", False)


def own_schedule(optimizer: Any) -> Any:
    """Returns the optimizer's learning rate if that is the user's code, or else None."""
    rate = getattr(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate", None)
    return rate if callable(rate) and package_of(type(rate)) != "keras" else None


@contextmanager
def without_own_schedule(optimizer: Any) -> Iterator[None]:
    """Lets Keras describe the optimizer, though such a schedule may have no config."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    is_own = own_schedule(inner) is not None
    with patch.dict(vars(inner), _learning_rate=None) if is_own else nullcontext():
        yield


def output_types(layer: Any) -> set[str]:
    return {x.dtype for node in layer._inbound_nodes for x in node.output_tensors}


class ModelArchive:
    """Writes the folder.

    A layer that outputs one of `exact_types`, which float32 would round, is sent as an object.
    """

    def __init__(self, model: Any, user_code: dict[str, Any], exact_types: set[str]) -> None:
        self.model = model
        self.user_code = user_code
        self.exact_types = exact_types
        self.live: list[Any] = []
        self.records: list[dict[str, Any]] = []  # There is one for each object in `live`.
        self.built_in: list[Any] = []  # The engine implements these layers itself.
        self.config: dict[str, Any] = {}

    def send_live(self, value: Any, record: dict[str, Any]) -> None:
        if all(value is not known for known in self.live):
            self.live.append(value)
            self.records.append(record)
        record[LIVE] = next(index for index, known in enumerate(self.live) if known is value)

    def score_record(self, score: Any, is_general: bool) -> Any:
        if isinstance(score, str) and is_general and score not in ("ce", "crossentropy"):
            score = keras.losses.get(score)
        if score is None or isinstance(score, str):
            return score
        is_lambda = getattr(score, "__name__", "") == "<lambda>"
        is_whole = not is_lambda and can_serialize(score)
        record: dict[str, Any] = serialize_keras_object(score) if is_whole else plain_record(score)
        arguments = getattr(score, "_fn_kwargs", {})
        is_plain = all(isinstance(x, str | int | float | None) for x in arguments.values())
        is_from_keras = (
            package_of(score if isinstance(score, FunctionType) else type(score)) == "keras"
        )
        is_built_in = is_from_keras and package_of(getattr(score, "fn", keras)) == "keras"
        if is_general or not (is_built_in and is_plain) or "call" in getattr(score, "__dict__", {}):
            self.send_live(score, record)
        elif isinstance(score, keras.losses.Huber):  # Its config omits delta.
            record["config"] |= arguments
        return record

    def optimizer_record(self, optimizer: Any) -> Any:
        with without_own_schedule(optimizer):
            record = serialize_keras_object(optimizer)
        if (schedule := own_schedule(optimizer)) is not None:
            is_whole = not isinstance(schedule, FunctionType) and can_serialize(schedule)
            rate = serialize_keras_object(schedule) if is_whole else plain_record(schedule)
            self.send_live(schedule, rate)
            record["config"].get("inner_optimizer", record)["config"]["learning_rate"] = rate
        return record

    def compile_config(self, is_general: bool) -> dict[str, Any]:
        def records(value: Any, is_loss: bool) -> Any:
            if isinstance(value, dict):
                return {key: records(item, is_loss) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [records(item, is_loss) for item in value]
            return self.score_record(value, is_general and is_loss)

        def record(key: str, value: Any) -> Any:
            if key == "optimizer":
                return self.optimizer_record(value)
            return records(value, key == "loss") if key in SCORES else serialize_keras_object(value)

        return {key: record(key, value) for key, value in self.model._compile_config.config.items()}

    def visit(self, layer: Any, record: dict[str, Any], is_general: bool) -> None:
        if is_model_record(record):
            parts = [x for x in record["config"]["layers"] if x["class_name"] != "InputLayer"]
            inner = layer.layers  # A Sequential's records may have no names.
            if not isinstance(layer, keras.Sequential):
                named = {x.name: x for x in layer.operations}
                inner = [named[part["name"]] for part in parts]
            for each, part in zip(inner, parts, strict=True):
                part["name"] = each.name
                self.visit(each, part, is_general)
        elif (
            is_general
            or is_code(record, self.user_code)
            or has_state_outside_config(layer)
            or is_unusual_image_layer(layer)
            or output_types(layer) & self.exact_types
        ):
            self.send_live(layer, record)
        else:
            self.built_in.append(layer)
        # Keras trains a weight that is marked trainable, even inside a frozen layer.
        if layer is not self.model and any(x.trainable for x in getattr(layer, "weights", [])):
            record["config"]["trainable"] = True

    def write(self, folder: Path, is_general: bool) -> None:
        """Writes the model. With `is_general`, every layer and loss is sent as an object."""
        self.live, self.records, self.built_in = [], [], []
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lambda")

            def override(owner: Any, method: str, result: dict[str, Any]) -> None:
                vars(owner)[method] = lambda: result
                stack.callback(vars(owner).pop, method)

            if self.model.compiled:
                override(self.model, "get_compile_config", self.compile_config(is_general))
            for layer in self.model._flatten_layers()[::-1]:
                is_doubtful = package_of(type(layer)) != "keras" or isinstance(
                    layer, keras.layers.Lambda
                )
                if is_doubtful and not can_serialize(layer):
                    override(
                        layer, "get_config", {"name": layer.name, "trainable": layer.trainable}
                    )
            self.model.save(folder, zipped=False)
        save_unsaved(self.model, folder / "model.weights.h5")
        self.config = json.loads((folder / "config.json").read_text())
        self.visit(self.model, self.config, is_general)
        (folder / "config.json").write_text(json.dumps(self.config))
