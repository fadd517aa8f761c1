"""Keras' custom layers and losses in a worker, on its torch back end."""

import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import keras
import torch
from torch import Tensor

from abreast._keras_records import is_code
from abreast._native import engine
from abreast._weights import Weights
from abreast.errors import InputError

Flow = tuple[int, int | None]  # a value, and its mask
plain_normalization = keras.layers.BatchNormalization.call


@functools.wraps(plain_normalization)
def shared_normalization(self: Any, inputs: Tensor, training: Any = None, mask: Any = None) -> Any:
    """Keras works its statistics out by itself, where the engine would not see them."""
    if not (training and self.trainable):
        return plain_normalization(self, inputs, training, mask)
    if mask is not None:
        raise InputError(
            f"'{self.name}' has a mask, and is inside a custom layer",
            "make it a layer of the model itself",
        )
    variables = (self.gamma, self.beta, self.moving_mean, self.moving_variance)
    gamma, beta, mean, variance = (None if v is None else v.value for v in variables)
    x = inputs.movedim(self.axis, 1)
    return engine.normalize_as_keras(
        x, gamma, beta, mean, variance, self.momentum, self.epsilon
    ).movedim(1, self.axis)


keras.layers.BatchNormalization.call = shared_normalization


def reseed(layer: Any) -> None:
    """From PyTorch's generator, or every replica would drop the same units."""
    for inner in layer._flatten_layers():
        for generator in inner._seed_generators:
            generator.state.assign(torch.randint(2**30, (2,)))


def call(layer: Any, args: list[Any], kwargs: dict[str, Any], training: bool) -> Any:
    if not isinstance(layer, keras.Layer):
        return layer(*args, **kwargs)
    if training:
        reseed(layer)
    return layer(*args, **kwargs | {"training": training})


def stored_paths(layer: Any) -> list[str]:
    """Where Keras keeps each weight in a file, as a file of marked ones shows."""
    for index, variable in enumerate(layer.weights):
        variable.assign(torch.full(variable.shape, float(index)))
    paths = {}

    def note(path: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.size:
            paths[int(item[(0,) * item.ndim])] = path

    with tempfile.TemporaryDirectory() as folder:
        keras.saving.save_weights(layer, file := Path(folder) / "marked.weights.h5")
        with h5py.File(file) as stored:
            stored.visititems(note)
    return [paths[index] for index in range(len(layer.weights))]


def with_tensors(record: Any, tensors: Iterator[Tensor]) -> Any:
    """The arguments of a call, in the order in which the engine lists their tensors."""
    if isinstance(record, list):
        return [with_tensors(item, tensors) for item in record]
    if not isinstance(record, dict):
        return record
    if record.get("class_name") == "__keras_tensor__":
        tensor = next(tensors)
        cast = tensor.to(getattr(torch, record["config"]["dtype"]))
        return with_mask(cast, mask_of(tensor))
    if record.get("class_name") == "__tuple__":
        return tuple(with_tensors(record["config"]["value"], tensors))
    if "class_name" in record:
        return keras.saving.deserialize_keras_object(record)
    return {key: with_tensors(record[key], tensors) for key in sorted(record)}


def mask_of(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def with_mask(tensor: Tensor, mask: Tensor | None) -> Tensor:
    vars(tensor)["_keras_mask"] = mask
    return tensor


@dataclass
class Use:
    """One call of a custom layer. Its node gives the outputs, their new masks, and its losses."""

    layer: Any
    arguments: Any
    masked: list[bool]  # by input

    def outputs(
        self, given: list[Tensor], training: bool
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        masks = iter(given[len(self.masked) :])
        own = [next(masks) != 0 if is_masked else None for is_masked in self.masked]
        inputs = list(map(with_mask, given, own))
        if self.arguments:
            arguments = with_tensors(self.arguments, iter(inputs))
            result = call(self.layer, arguments["args"], arguments.get("kwargs", {}), training)
        else:
            result = call(self.layer, [inputs[0] if len(inputs) == 1 else inputs], {}, training)
        return keras.tree.flatten(result), own

    def run(self, given: list[Tensor], training: bool) -> list[Tensor]:
        outputs, known = self.outputs(given, training)
        masks = [
            m for m in map(mask_of, outputs) if m is not None and all(m is not k for k in known)
        ]
        # Each sample carries the mean, so the batch's is the mean of its parts' by their sizes.
        sums = [torch.as_tensor(loss).sum() for loss in getattr(self.layer, "losses", [])]
        penalty = [sum(sums[1:], sums[0]).expand(len(given[0]))] if sums else []
        return [tensor.float() for tensor in outputs + masks + penalty]


class KerasCode:
    def __init__(self, own: dict[str, Any]) -> None:
        self.own = own
        self.device = torch.device(engine.device())
        self.layers: dict[str, tuple[Any, list[str]]] = {}

    def for_engine(self) -> engine.CustomCode:
        return engine.CustomCode(
            lambda text: is_code(json.loads(text), self.own), self.add_layer, self.criterion
        )

    def make(self, record: dict[str, Any]) -> Any:
        if record["class_name"] == "Lambda":
            name, arguments = record["config"]["name"], record["config"].get("arguments")
            return keras.layers.Lambda(self.own[f"Lambda {name}"], arguments=arguments, name=name)
        record = {key: value for key, value in record.items() if key != "compile_config"}
        return keras.saving.deserialize_keras_object(record, custom_objects=self.own)

    def add_layer(
        self,
        graph: engine.Graph,
        text: str,
        arguments: str,
        name: str,
        scope: str,
        trainable: bool,
        inputs: list[Flow],
    ) -> tuple[list[Flow], list[tuple[int, str]], list[int]]:
        layer, paths = self.layers.get(scope) or (self.make(json.loads(text)), [])
        record = json.loads(text)["config"]
        if isinstance(layer, keras.Layer) and not (trainable and record.get("trainable", True)):
            layer.trainable = False
        use = Use(
            layer, arguments and json.loads(arguments), [mask is not None for _, mask in inputs]
        )
        values = [value for value, _ in inputs] + [mask for _, mask in inputs if mask is not None]

        def examples() -> list[Tensor]:
            return [graph.made_up(value).to(self.device, copy=True) for value in values]

        with torch.no_grad():
            outputs, known = use.outputs(examples(), training=True)
            shaped = use.run(examples(), training=True)
        if any(tensor.shape[:1] != (2,) for tensor in shaped):
            raise InputError(f"layer '{name}' must give tensors with the batch as their first axis")
        weights = Weights(layer)
        if weights.stored and not paths:
            paths = stored_paths(layer)
        self.layers[scope] = layer, paths

        first_new = graph.parameter_count
        ids = [
            graph.add_parameter(
                f"{scope}/{path}",
                list(weight.shape),
                engine.Role.statistic if weight.is_buffer else engine.Role.trainable,
            )
            for weight, path in zip(weights.stored, paths, strict=True)
        ]
        for weight in weights.stored:  # which are the engine's from now on
            weight.move(torch.zeros((), device=self.device).expand(weight.shape))
        made = graph.add_node([name], "", weights.bind, use.run, values, ids, [], shaped)

        rest = iter(made[len(outputs) :])
        passed = {id(mask): flow[1] for mask, flow in zip(known, inputs, strict=True)} | {
            id(None): None
        }
        masks = [passed[id(m)] if id(m) in passed else next(rest) for m in map(mask_of, outputs)]
        new = [
            (parameter, path)
            for parameter, path in zip(ids, paths, strict=True)
            if parameter >= first_new
        ]
        return list(zip(made, masks, strict=False)), new, list(rest)

    def criterion(self, text: str) -> Callable[[Tensor, Tensor], Tensor]:
        made = self.make(json.loads(text))
        if isinstance(made, keras.metrics.Metric):
            raise InputError(
                f"the metric '{made.name}' keeps a state of its own, which cannot be "
                "summed over devices",
                "give a function of y_true and y_pred, whose mean is reported",
            )
        is_class = isinstance(made, keras.losses.Loss)

        def values(labels: Tensor, output: Tensor) -> Tensor:
            """One for each position of the output."""
            if not is_class and labels.shape == output.shape[:-1] and output.shape[-1] == 1:
                labels = labels.unsqueeze(-1)
            found: Tensor = (made.call if is_class else made)(labels, output).float()
            rank = output.dim() - 1
            if found.dim() > rank:
                found = found.flatten(rank).mean(-1)
            return found.reshape(found.shape + (1,) * (rank - found.dim())).expand(
                output.shape[:-1]
            )

        return values
