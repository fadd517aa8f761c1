"""Checks on a few samples that the engine trains a Keras model as Keras itself would."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import torch
from torch import Tensor

from abreast import _self_check, _trees, _values
from abreast._keras_code import KerasCode
from abreast._keras_variables import paths_in
from abreast._native import engine
from abreast._self_check import Observation
from abreast._sources import Nesting
from abreast._state import State


def on_host(array: Any) -> Tensor:
    array = _values.as_array(array)
    if isinstance(array, Tensor):
        return array.detach().to("cpu", torch.float32)
    return torch.from_numpy(np.array(keras.ops.cast(array, "float32")))


@dataclass
class KerasCheck:
    """The layers act as in inference, which draws nothing and needs no batch statistics."""

    model: Any
    batch: Any
    uses_own_loss: bool  # or else a squared error, against made-up labels
    trains: bool

    def observe(self, device: str | None = None) -> Observation:
        """Only on Keras' torch back end does it have gradients."""
        is_torch = keras.backend.backend() == "torch"
        weights = [variable._value for variable in self.model.weights] if is_torch else []
        learning = self.model.trainable_weights if is_torch and self.trains else []
        paths = paths_in(self.model)
        chosen = _self_check.affordable({paths.get(id(x), x.path): x._value for x in learning})
        with ExitStack() as stack:
            state = State(lambda: {"layers": self.model._flatten_layers()}, lambda: set(paths))
            stack.enter_context(state.preserved())
            stack.enter_context(_self_check.lent(weights, [], device))
            stack.enter_context(_self_check.plain_arithmetic(is_hurried=device is None))
            if device is not None:
                stack.enter_context(keras.device(device))
            loss = self.measure()
            seen = Observation(float(on_host(loss)), any(weight.is_cuda for weight in weights))
            if chosen and loss.requires_grad:
                loss.backward(inputs=[*chosen.values()])
            seen.gradients = {n: x.grad.cpu() for n, x in chosen.items() if x.grad is not None}
        return seen

    def measure(self) -> Any:
        x, y, sample_weight = _trees.map_leaves(
            lambda tensor: keras.ops.convert_to_tensor(tensor.numpy()), self.batch
        )
        output = self.model(x, training=False)
        outputs = keras.tree.flatten(output)
        self.labels = [_self_check.made_up(on_host(each)) for each in outputs]
        self.uses_own_loss = self.uses_own_loss and not self.is_clipped(outputs)
        if self.uses_own_loss:
            try:
                return self.model.compute_loss(x, y, output, sample_weight, training=False)
            except Exception:  # as for labels that name their classes
                self.uses_own_loss = False
        error = keras.losses.MeanSquaredError()
        terms = [
            error(labels.numpy(), each) for labels, each in zip(self.labels, outputs, strict=True)
        ]
        return sum(keras.ops.sum(keras.ops.cast(x, "float32")) for x in terms + self.model.losses)

    def is_clipped(self, outputs: list[Any]) -> bool:
        """Keras clips the probabilities of a cross-entropy, where the engine keeps their logits."""
        losses = _trees.leaves(self.model.loss)
        names = [getattr(x, "name", getattr(x, "__name__", str(x))) for x in losses]
        ranges = [torch.aminmax(on_host(each)) for each in outputs]
        is_extreme = any(a >= 0 and b <= 1 and min(a, 1 - b) < 1e-4 for a, b in ranges)
        return is_extreme and any("crossentropy" in x or x in ("bce", "ce") for x in names)

    def expected_updates(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the engine's gradients, since Adam would magnify the rounding in those near 0."""
        optimizer, paths = self.model.optimizer, paths_in(self.model)
        if not optimizer.built:
            optimizer.build(self.model.trainable_variables)
        variables = optimizer._trainable_variables
        if {paths.get(id(x)) for x in variables} != gradients.keys():
            return {}  # its state is for other weights, and so it starts afresh

        given = [
            keras.ops.convert_to_tensor(gradients[paths[id(x)]].numpy().copy()) for x in variables
        ]
        # TensorFlow's back end has no stateless_apply().
        with torch.no_grad(), ExitStack() as stack:
            for variable in (*optimizer.variables, *variables):
                stack.callback(variable.assign, keras.ops.copy(variable.value))
            optimizer.apply(given, variables)
            return {paths[id(x)]: on_host(x).clone() for x in variables}

    def difference(
        self,
        expected: Observation,
        folder: Path,
        live: list[Any],
        nesting: Nesting,
        undecayed: list[str] | None,
    ) -> str | None:
        """`undecayed` is None unless the model's own optimizer is to be compared."""
        inputs, labels, weights = nesting.flatten(self.batch)
        batch = (inputs, labels, weights) if self.uses_own_loss else (inputs, self.labels, [])
        paths = paths_in(self.model)
        variables = {paths.get(id(x), x.path): x for x in self.model.weights}
        with keras.device("cpu") if live else ExitStack():
            loss, gradients, updated = engine.keras_trial(
                str(folder),
                None if self.uses_own_loss else "mse",
                "sgd" if undecayed is None else None,
                undecayed or [],
                KerasCode(live, torch.device("cpu"), is_trial=True).for_engine() if live else None,
                batch,
            )
        learning = set(map(id, self.model.trainable_weights))
        for path, variable in variables.items() if self.trains else ():
            if (path in gradients) != (id(variable) in learning):
                return f"{variable.path} would {'' if path in gradients else 'not '}be trained"

        def named(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {f"{variables[path].path} ({path})": x for path, x in tensors.items()}

        if any(x.compute_dtype in ("float16", "bfloat16") for x in self.model._flatten_layers()):
            return _self_check.difference(Observation(loss), Observation(expected.loss), 0.1)
        ours = Observation(loss, False, named(gradients))
        theirs = Observation(expected.loss, expected.is_on_gpu, named(expected.gradients))
        if undecayed is not None:
            for seen, values in ((ours, updated), (theirs, self.expected_updates(gradients))):
                seen.updates = named(
                    {path: x - on_host(variables[path]) for path, x in values.items()}
                )
            theirs.resolution = max((float(x.norm()) for x in updated.values()), default=0) * 3e-7
        return _self_check.difference(ours, theirs)
