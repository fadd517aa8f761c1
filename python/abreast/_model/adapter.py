"""The interface through which fit() sends a model to the workers and gets the results back."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open

from abreast._model.payload import Payload
from abreast._native import engine
from abreast._state import dataset_tracker, plain_values
from abreast._state.dataset_tracker import DatasetTracker
from abreast._state.identity import RunDetails
from abreast._state.serialization import from_bytes, to_bytes
from abreast._state.tracker import Changes, StateTracker
from abreast._utils import nested
from abreast.errors import InputError


def describe_structure(kind: str, parts: object) -> str:
    return f"a {kind} with fingerprint {hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


def is_named(value: Any) -> bool:
    return all(isinstance(leaf, str) for leaf in nested.leaves(value))


def checkpoint_file(out: Path, step: int) -> Path:
    return out / "checkpoints" / f"step-{step:09}" / "state.safetensors"


def stored_bytes(out: Path, name: str, step: int) -> bytes:
    """Returns the bytes of a tensor in that step's checkpoint, or b"" if there is none."""
    if not (file := checkpoint_file(out, step)).exists():
        return b""
    with safe_open(file, "np") as stored:
        return stored.get_tensor(name).tobytes() if name in set(stored.keys()) else b""


def cannot_follow(name: str) -> InputError:
    return InputError(
        f"a callback changed {name}, which the workers cannot follow",
        "change that between two calls of fit(), or in a loop of your own",
    )


class ModelAdapter:
    """Adapts a model for fit().

    This base class handles a Keras file, whose result stays in `out`.
    """

    takes_names = True  # The model's inputs and outputs can be given by name.
    # This is the learning rate that callbacks see, if the engine's optimizer follows it.
    rate: float | None = None

    def __init__(self, model: Any) -> None:
        self.model = model
        self.layers: dict[str, Any] = {}
        # This tracks the objects that the workers have copies of.
        self.state = StateTracker(dict, self.ids)
        self.dataset_tracker = DatasetTracker(dict)
        self.callbacks: list[Any] = []  # These run before the user's.

    def extract_objects(self, options: dict[str, Any], payload: Payload, has_loss: bool) -> None:
        """Moves the options that are Python objects from `options` into the payload."""
        for name in ("loss", "optimizer", "metrics"):
            if not is_named(options.get(name)):
                raise InputError(f"{name}= must be a name, since the model is a file")

    def send(self, request: engine.Request, payload: Payload, folder: Path, batch: Any) -> None:
        """Adds the model to the request. `batch` has a few samples to check it on, or is None."""
        request.model = os.fspath(self.model)

    def describe(self, are_weights_fixed: bool) -> RunDetails:
        return RunDetails()

    def seed_state(self) -> tuple[int, str] | None:
        """Returns the seed and the state of the weights' RNG, if the script has seeded it."""
        return None

    def weights(self) -> list[Any]:
        """Returns the arrays that the engine owns, including the optimizer's state."""
        return []

    def states(self) -> list[Any]:
        """Returns those that stateful layers carry from batch to batch, even in inference."""
        return []

    def load_states(self, file: Path) -> None:
        """Loads the states that inference has ended with."""

    def ids(self) -> set[int]:
        """Returns the ids of all objects that belong to the model."""
        return {id(self.model), *map(id, self.weights())}

    def load_weights(self, file: Path) -> None:
        """Loads the weights from a worker's staging file, which may be overwritten afterwards."""

    def save_weights(self, file: Path) -> None:
        """Saves the weights for the workers to load."""

    def load_objects(self, objects: bytes) -> None:
        if objects:
            changes = from_bytes(objects)
            self.dataset_tracker.restore(dataset_tracker.pop_changes(changes), "a callback")
            self.state.restore(changes, "the model")

    def load_staged(self, file: Path, objects: bytes = b"") -> None:
        self.load_weights(file)
        self.load_objects(objects)

    def load_result(self, out: Path, step: int | None) -> None:
        """Loads the trained model, and the optimizer's and objects' state from that step's
        checkpoint.
        """
        if self.layers and step is not None:
            self.load_objects(stored_bytes(out, "own/objects", step))

    def for_callbacks(self) -> Any:
        raise InputError("callbacks need a model, and this is a file")

    def fixed_settings(self) -> dict[str, Any]:
        """Returns the settings that the plan and the built-in layers depend on, which must not
        change.
        """
        return {}

    def object_changes(self) -> Changes:
        return self.state.changes()

    @contextmanager
    def sending_changes(self, reply: engine.CallbackReply, file: Path) -> Iterator[None]:
        def digests() -> list[str]:
            return list(map(plain_values.digest, self.weights()))

        weights, settings = digests(), self.fixed_settings()
        self.state.begin()
        self.dataset_tracker.begin()
        yield
        now = self.fixed_settings()
        replaced = *self.state.replaced(), *self.dataset_tracker.replaced()
        for name in (*(x for x in now if now[x] != settings.get(x)), *replaced):
            raise cannot_follow(name)
        if changes := dataset_tracker.with_changes(
            self.object_changes(), self.dataset_tracker.changes()
        ):
            reply.objects = to_bytes(changes)
        if digests() != weights:
            self.save_weights(file)
            reply.file_bytes = file.stat().st_size

    def built_in_optimizer(self) -> dict[str, Any]:
        """Returns, by name, the user's optimizer object if the engine's built-in one mirrors it."""
        return {}

    def forget_optimizer_changes(self) -> None:
        """Resets the record of the options that were sent, because new workers have started."""

    def optimizer_changes(self) -> str:
        """Returns JSON of the optimizer's options that changed since the last call, if any did."""
        return ""
