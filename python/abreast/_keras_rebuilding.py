"""Under TensorFlow or JAX a Keras layer cannot go to the workers as it is, since those run Keras on
PyTorch. There it is built again from its config, which must then hold all that it has."""

from dataclasses import dataclass
from typing import Any

import keras

from abreast import _identity
from abreast._keras_records import LIVE
from abreast.errors import InputError

OF_COMPILE = ("compiled", "loss", "steps_per_execution")  # which the engine takes from the model
HINT = "give it a get_config() that has that, or run the script with KERAS_BACKEND=torch"


@dataclass
class Rebuilt:
    record: dict[str, Any]
    own_code: dict[str, Any]
    function: Any  # of a Lambda, whose record lacks the names that it uses
    learning: list[bool]  # by layer inside it, and then by weight

    @staticmethod
    def of(value: Any, record: dict[str, Any], own_code: dict[str, Any]) -> Any:
        if not isinstance(value, keras.Operation):
            return value
        record = {key: x for key, x in record.items() if key not in ("compile_config", LIVE)}
        function = value.function if isinstance(value, keras.layers.Lambda) else None
        rebuilt = Rebuilt(record, own_code, function, [x.trainable for x in parts_of(value)])
        try:
            twin = rebuilt.make()
        except (TypeError, ValueError) as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise InputError(
                f"'{value.name}' cannot be built from its config: {reason}", HINT
            ) from None
        if isinstance(value, keras.Model):
            vars(twin).update({key: x for key, x in vars(value).items() if key in OF_COMPILE})
        ours, theirs = (
            _identity.describe({value.name: x}, set(map(id, getattr(x, "weights", []))))
            for x in (twin, value)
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
        made = keras.saving.deserialize_keras_object(self.record, custom_objects=self.own_code)
        for part, learns in zip(parts_of(made), self.learning, strict=False):
            part.trainable = learns
        return made


def parts_of(layer: Any) -> list[Any]:
    """Outermost first, as a layer passes its own setting on to those inside."""
    return [*layer._flatten_layers(), *layer.weights] if isinstance(layer, keras.Layer) else []
