"""Rebuilds Keras layers from their configs, for scripts that use TensorFlow or JAX.

The workers run Keras on PyTorch, so such layers cannot be pickled for them. A layer's config must
then hold all of its settings.
"""

from dataclasses import dataclass
from typing import Any

import keras

from abreast._keras.records import LIVE
from abreast._state import identity
from abreast.errors import InputError

OF_COMPILE = ("compiled", "loss", "steps_per_execution")  # The engine reads these from the model.
HINT = "give it a get_config() that has that, or run the script with KERAS_BACKEND=torch"


@dataclass
class LayerConfig:
    record: dict[str, Any]
    user_code: dict[str, Any]
    function: Any  # This is a Lambda's function, since its record lacks the globals that it uses.
    trainable: list[bool]  # This says whether each inner layer, and then each weight, is trainable.

    @staticmethod
    def of(value: Any, record: dict[str, Any], user_code: dict[str, Any]) -> Any:
        if isinstance(value, keras.metrics.Metric):
            raise InputError(
                f"the metric '{value.name}' keeps a state of its own, which must be on PyTorch",
                "run the script with KERAS_BACKEND=torch, or give a function of y_true and y_pred",
            )
        if not isinstance(value, keras.Operation):
            return value
        record = {key: x for key, x in record.items() if key not in ("compile_config", LIVE)}
        function = value.function if isinstance(value, keras.layers.Lambda) else None
        rebuilt = LayerConfig(record, user_code, function, [x.trainable for x in parts_of(value)])
        try:
            copy = rebuilt.make()
        except (TypeError, ValueError) as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise InputError(
                f"'{value.name}' cannot be built from its config: {reason}", HINT
            ) from None
        if isinstance(value, keras.Model):
            vars(copy).update({key: x for key, x in vars(value).items() if key in OF_COMPILE})
        ours, theirs = (
            identity.describe({value.name: x}, set(map(id, getattr(x, "weights", []))))
            for x in (copy, value)
        )
        for name in (name for name in theirs if ours.get(name, theirs[name]) != theirs[name]):
            raise InputError(
                f"{name} is {theirs[name]}, but its config makes it {ours[name]}", HINT
            )
        return rebuilt

    def make(self) -> Any:
        if self.function is not None:
            config = self.record["config"]
            return keras.layers.Lambda(
                self.function, arguments=config.get("arguments"), name=config["name"]
            )
        made = keras.saving.deserialize_keras_object(self.record, custom_objects=self.user_code)
        for part, is_trainable in zip(parts_of(made), self.trainable, strict=False):
            part.trainable = is_trainable
        return made


def parts_of(layer: Any) -> list[Any]:
    """Returns the inner layers and weights, outermost first, since setting `trainable` cascades."""
    return [*layer._flatten_layers(), *layer.weights] if isinstance(layer, keras.Layer) else []
