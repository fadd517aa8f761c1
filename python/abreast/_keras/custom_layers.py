"""Runs custom Keras layers, losses and schedules in a worker, on Keras' torch back end."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import torch
from torch import Tensor

from abreast._keras.records import LIVE
from abreast._keras.stateful_metrics import StatefulMetric
from abreast._keras.variables import layers_within, lora_variables, paths_in
from abreast._model.weights import Weight, Weights
from abreast._native import engine
from abreast._state.tracker import StateTracker
from abreast._utils import rng
from abreast.errors import InputError

MaskedValue = tuple[int, int | None]  # These are the ids of a value and of its mask.
LowRankUpdate = tuple[int, int, int, float]  # These are a weight, its two factors, and their scale.


def reseed(layer: Any) -> None:
    """Seeds the layer from PyTorch's generator, whose seed follows the step."""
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
    paths = paths_in(layer)
    for variable in (x for x in layer.weights if id(x) not in paths):
        raise InputError(f"Keras does not save {variable.path} as it is, so it cannot be trained")
    return [paths[id(variable)] for variable in layer.weights]


def low_rank_updates(layer: Any, ids: list[int]) -> Iterator[LowRankUpdate]:
    """`ids` are those of the layer's weights."""
    known = dict(zip(map(id, getattr(layer, "weights", [])), ids, strict=True))
    for inner in filter(lora_variables, layers_within(layer)):
        weight, left, right = (known[id(x)] for x in lora_variables(inner))
        yield weight, left, right, inner.lora_alpha / inner.lora_rank


def role_of(weight: Weight) -> engine.Role:
    if weight.is_statistic:
        return engine.Role.statistic
    return engine.Role.frozen if weight.is_buffer else engine.Role.trainable


def in_engine_type(tensor: Tensor) -> Tensor:
    """Casts to float32, except for the dtypes that it would round."""
    return tensor if tensor.dtype in (torch.int32, torch.int64, torch.float64) else tensor.float()


def with_tensors(record: Any, tensors: Iterator[Tensor]) -> Any:
    """Rebuilds a call's arguments, taking the tensors in the order that the engine lists them."""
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
class LayerCall:
    """One call of a custom layer. Its node returns the outputs, their new masks, and its losses."""

    layer: Any
    arguments: Any
    masked: list[bool]  # This says which inputs have a mask.
    is_inference: bool

    def outputs(
        self, given: list[Tensor], training: bool
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        training = training and not self.is_inference
        masks = iter(given[len(self.masked) :])
        input_masks = [next(masks) != 0 if is_masked else None for is_masked in self.masked]
        inputs = list(map(with_mask, given, input_masks))
        if self.arguments:
            arguments = with_tensors(self.arguments, iter(inputs))
            result = call(self.layer, arguments["args"], arguments.get("kwargs", {}), training)
        else:
            result = call(self.layer, [inputs[0] if len(inputs) == 1 else inputs], {}, training)
        return keras.tree.flatten(result), input_masks

    def run(self, given: list[Tensor], training: bool) -> list[Tensor]:
        outputs, known = self.outputs(given, training)
        masks = [
            m for m in map(mask_of, outputs) if m is not None and all(m is not k for k in known)
        ]
        # Every sample carries the batch's penalty, of which the engine takes the mean.
        sums = [torch.as_tensor(loss).sum() for loss in getattr(self.layer, "losses", [])]
        penalty = [sum(sums[1:], sums[0]).expand(len(given[0]))] if sums else []
        return [*map(in_engine_type, outputs), *(tensor.float() for tensor in masks + penalty)]


class KerasCode:
    """Gives the engine access to custom layers and losses.

    With `is_trial` it runs in the user's process, and must leave the objects unchanged.
    """

    def __init__(self, live: list[Any], device: torch.device, is_trial: bool = False) -> None:
        self.before_running: Callable[[], None] = lambda: None
        self.live = live
        self.device = device
        self.is_trial = is_trial

    def for_engine(self) -> engine.CustomCode:
        def is_live(text: str) -> bool:
            return isinstance(record := json.loads(text), dict) and LIVE in record

        return engine.CustomCode(
            is_live, self.add_layer, self.criterion, self.stateful_metric, self.schedule
        )

    def add_layer(
        self,
        graph: engine.Graph,
        text: str,
        arguments: str,
        name: str,
        scope: str,
        trainable: bool,
        inputs: list[MaskedValue],
    ) -> tuple[list[MaskedValue], list[tuple[int, str]], list[int], list[LowRankUpdate]]:
        record = json.loads(text)
        layer = self.live[record[LIVE]]
        is_trainable = trainable and record["config"].get("trainable", True)
        if isinstance(layer, keras.Layer) and not (is_trainable or self.is_trial):
            layer.trainable = False
        masked = [mask is not None for _, mask in inputs]
        use = LayerCall(layer, arguments and json.loads(arguments), masked, self.is_trial)
        values = [value for value, _ in inputs] + [mask for _, mask in inputs if mask is not None]

        def examples() -> list[Tensor]:
            return [graph.made_up(value).to(self.device, copy=True) for value in values]

        weights = Weights(layer)
        weights.bind(
            [weight.tensor.detach().to(self.device, copy=True) for weight in weights.stored]
        )
        try:
            with torch.no_grad(), StateTracker(lambda: {"layer": layer}, weights.ids).preserved():
                outputs, known = use.outputs(examples(), training=True)
                shaped = use.run(examples(), training=True)
        finally:
            weights.bind([])
        if any(tensor.shape[:1] != (2,) for tensor in shaped):
            raise InputError(f"layer '{name}' must give tensors with the batch as their first axis")
        paths = stored_paths(layer) if weights.stored else []

        first_new = graph.parameter_count
        ids = [
            graph.add_parameter(f"{scope}/{path}", list(weight.shape), role_of(weight), False)
            for weight, path in zip(weights.stored, paths, strict=True)
        ]
        # From now on the engine owns their memory.
        for weight in [] if self.is_trial else weights.stored:
            weight.move(torch.zeros((), device=self.device).expand(weight.shape))

        def run(given: list[Tensor], training: bool) -> list[Tensor]:
            self.before_running()
            with rng.following_torch():
                return use.run(given, training)

        made = graph.add_node([name], "", weights.bind, run, values, ids, [], shaped)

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
        return (
            list(zip(made, masks, strict=False)),
            new,
            list(rest),
            list(low_rank_updates(layer, ids)),
        )

    def stateful_metric(self, text: str) -> tuple[str, bool, int, Any, Any] | None:
        made = self.live[json.loads(text)[LIVE]]
        if not isinstance(made, keras.metrics.Metric):
            return None
        metric = StatefulMetric(made, lambda: self.before_running())
        return made.name, metric.is_better_higher, metric.size, metric.advance, metric.result

    def schedule(self, text: str) -> Callable[[int], float]:
        made = self.live[json.loads(text)[LIVE]]
        takes_step = isinstance(made, keras.optimizers.schedules.LearningRateSchedule)

        def rate(step: int) -> float:
            self.before_running()
            with keras.device("cpu"):
                return float(made(keras.ops.convert_to_tensor(step)) if takes_step else made())

        return rate

    def criterion(self, text: str) -> Callable[[Tensor, Tensor], Tensor]:
        made = self.live[json.loads(text)[LIVE]]
        is_class = isinstance(made, keras.losses.Loss)

        def values(labels: Tensor, output: Tensor) -> Tensor:
            """Returns one loss for each position of the output."""
            self.before_running()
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
