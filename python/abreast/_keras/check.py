"""Checks on a few samples that the engine trains a Keras model as Keras itself would."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import torch
from torch import Tensor

from abreast._data.datasets import BatchSpec
from abreast._keras.custom_layers import KerasCode
from abreast._keras.variables import paths_in, preserved, states_in
from abreast._model import self_check
from abreast._model.self_check import CheckResult
from abreast._native import engine
from abreast._state import plain_values
from abreast._state.tracker import StateTracker
from abreast._utils import nested


def to_cpu(array: Any) -> Tensor:
    array = plain_values.as_array(array)
    if isinstance(array, Tensor):
        return array.detach().to("cpu", torch.float32)
    return torch.from_numpy(np.array(keras.ops.cast(array, "float32")))


@dataclass
class KerasCheck:
    """Runs the layers in inference mode, which is deterministic and needs no batch statistics."""

    model: Any
    batch: Any
    uses_user_loss: bool  # Otherwise the loss is a squared error against random labels.
    trains: bool

    def compute(self, device: str | None = None) -> CheckResult:
        """Computes the loss, and also the gradients if Keras is on its torch back end."""
        is_torch = keras.backend.backend() == "torch"
        weights = [variable._value for variable in self.model.weights] if is_torch else []
        trainable = self.model.trainable_weights if is_torch and self.trains else []
        paths = paths_in(self.model)
        chosen = self_check.smallest_weights(
            {paths.get(id(x), x.path): x._value for x in trainable}
        )
        with ExitStack() as stack:
            state = StateTracker(
                lambda: {"layers": self.model._flatten_layers()}, lambda: set(paths)
            )
            stack.enter_context(state.preserved())
            stack.enter_context(preserved(states_in(self.model)))
            stack.enter_context(self_check.borrowed(weights, [], device))
            stack.enter_context(self_check.reference_mode(has_deadline=device is None))
            if device is not None:
                stack.enter_context(keras.device(device))
            loss = self.measure()
            result = CheckResult(float(to_cpu(loss)), any(weight.is_cuda for weight in weights))
            if chosen and loss.requires_grad:
                loss.backward(inputs=[*chosen.values()])
            result.gradients = {n: x.grad.cpu() for n, x in chosen.items() if x.grad is not None}
        return result

    def measure(self) -> Any:
        x, y, sample_weight = nested.map_batch(
            lambda tensor: keras.ops.convert_to_tensor(tensor.numpy()),
            self.batch,
            nested.container_parts,
        )
        output = self.model(x, training=False)
        outputs = keras.tree.flatten(output)
        self.labels = [self_check.random_like(to_cpu(each)) for each in outputs]
        self.uses_user_loss = self.uses_user_loss and not self.is_clipped(outputs)
        if self.uses_user_loss:
            try:
                return self.model.compute_loss(x, y, output, sample_weight, training=False)
            except Exception:  # The labels may be class names, for example.
                self.uses_user_loss = False
        error = keras.losses.MeanSquaredError()
        terms = [
            error(labels.numpy(), each) for labels, each in zip(self.labels, outputs, strict=True)
        ]
        return sum(keras.ops.sum(keras.ops.cast(x, "float32")) for x in terms + self.model.losses)

    def is_clipped(self, outputs: list[Any]) -> bool:
        """Returns whether Keras would clip a cross-entropy's probabilities, which the engine does
        not.
        """
        losses = nested.leaves(self.model.loss)
        names = [getattr(x, "name", getattr(x, "__name__", str(x))) for x in losses]
        ranges = [torch.aminmax(to_cpu(each)) for each in outputs]
        is_extreme = any(a >= 0 and b <= 1 and min(a, 1 - b) < 1e-4 for a, b in ranges)
        return is_extreme and any("crossentropy" in x or x in ("bce", "ce") for x in names)

    def expected_updates(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """Steps Keras' optimizer on the engine's gradients, as Adam magnifies rounding near 0."""
        optimizer, paths = self.model.optimizer, paths_in(self.model)
        if not optimizer.built:
            optimizer.build(self.model.trainable_variables)
        variables = optimizer._trainable_variables
        if {paths.get(id(x)) for x in variables} != gradients.keys():
            return {}  # Its state belongs to other weights, so the engine starts afresh.

        given = [
            keras.ops.convert_to_tensor(gradients[paths[id(x)]].numpy().copy()) for x in variables
        ]
        # TensorFlow's back end has no stateless_apply().
        with torch.no_grad(), preserved([*optimizer.variables, *variables]):
            optimizer.apply(given, variables)
            return {paths[id(x)]: to_cpu(x).clone() for x in variables}

    def difference(
        self,
        expected: CheckResult,
        folder: Path,
        live: list[Any],
        batch_spec: BatchSpec,
        undecayed: list[str] | None,
    ) -> str | None:
        """Returns how the engine differs from Keras, if it does.

        `undecayed` is None unless the model's own optimizer is to be compared.
        """
        inputs, labels, weights = batch_spec.flatten(self.batch)
        batch = (inputs, labels, weights) if self.uses_user_loss else (inputs, self.labels, [])
        paths = paths_in(self.model)
        variables = {paths.get(id(x), x.path): x for x in self.model.weights}
        with keras.device("cpu") if live else ExitStack():
            loss, gradients, updated = engine.keras_trial(
                str(folder),
                None if self.uses_user_loss else "mse",
                "sgd" if undecayed is None else None,
                undecayed or [],
                KerasCode(live, torch.device("cpu"), is_trial=True).for_engine() if live else None,
                batch,
            )
        trainable = set(map(id, self.model.trainable_weights))
        for path, variable in variables.items() if self.trains else ():
            if (path in gradients) != (id(variable) in trainable):
                return f"{variable.path} would {'' if path in gradients else 'not '}be trained"

        def named(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {f"{variables[path].path} ({path})": x for path, x in tensors.items()}

        if any(x.compute_dtype in ("float16", "bfloat16") for x in self.model._flatten_layers()):
            return self_check.difference(CheckResult(loss), CheckResult(expected.loss), 0.1)
        ours = CheckResult(loss, False, named(gradients))
        theirs = CheckResult(expected.loss, expected.is_on_gpu, named(expected.gradients))
        if undecayed is not None:
            for result, values in ((ours, updated), (theirs, self.expected_updates(gradients))):
                result.updates = named(
                    {path: x - to_cpu(variables[path]) for path, x in values.items()}
                )
            theirs.resolution = max((float(x.norm()) for x in updated.values()), default=0) * 3e-7
        return self_check.difference(ours, theirs)
