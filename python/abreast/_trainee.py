"""The user's model, as fit() sends it off and brings it back."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open

from abreast import _data_state, _trees, _values
from abreast._data_state import DataState
from abreast._identity import Details
from abreast._native import engine
from abreast._optimizers import from_bytes, to_bytes
from abreast._state import Changes, State
from abreast._worker import Cargo
from abreast.errors import InputError


def structure(kind: str, parts: object) -> str:
    return f"a {kind} with fingerprint {hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


def is_named(value: Any) -> bool:
    return all(isinstance(leaf, str) for leaf in _trees.leaves(value))


def checkpoint_file(out: Path, step: int) -> Path:
    return out / "checkpoints" / f"step-{step:09}" / "state.safetensors"


def stored_bytes(out: Path, name: str, step: int) -> bytes:
    """Empty unless there is a checkpoint of that step, with such a tensor."""
    if not (file := checkpoint_file(out, step)).exists():
        return b""
    with safe_open(file, "np") as stored:
        return stored.get_tensor(name).tobytes() if name in set(stored.keys()) else b""


def cannot_follow(name: str) -> InputError:
    return InputError(
        f"a callback changed {name}, which the workers cannot follow",
        "change that between two calls of fit(), or in a loop of your own",
    )


class Trainee:
    """This one is a Keras file, whose result stays in `out`."""

    takes_names = True  # for its inputs and outputs
    rate: float | None = None  # as callbacks see it, if the engine's optimizer is to follow

    def __init__(self, model: Any) -> None:
        self.model = model
        self.layers: dict[str, Any] = {}
        self.state = State(dict, self.ids)  # of the objects that the workers have too
        self.data_state = DataState(dict)

    def take_options(self, options: dict[str, Any], cargo: Cargo, has_loss: bool) -> None:
        """Takes out those that are objects."""
        for name in ("loss", "optimizer", "metrics"):
            if not is_named(options.get(name)):
                raise InputError(f"{name}= must be a name, since the model is a file")

    def send(self, request: engine.Request, cargo: Cargo, folder: Path, batch: Any) -> None:
        """`batch` has a few samples to check it on, or is None."""
        request.model = os.fspath(self.model)

    def describe(self, are_weights_fixed: bool) -> Details:
        return Details()

    def seed_state(self) -> tuple[int, str] | None:
        """If the script has seeded the generator of first weights: the seed, and how far it is."""
        return None

    def weights(self) -> list[Any]:
        """The arrays that the engine keeps, with those of the optimizer."""
        return []

    def ids(self) -> set[int]:
        """Of all that is the model's."""
        return {id(self.model), *map(id, self.weights())}

    def load_weights(self, file: Path) -> None:
        """From a worker's own file, which may change afterwards."""

    def save_weights(self, file: Path) -> None:
        """For the workers."""

    def load_objects(self, objects: bytes) -> None:
        if objects:
            changes = from_bytes(objects)
            self.data_state.restore(_data_state.taken_from(changes), "a callback")
            self.state.restore(changes, "the model")

    def load_draft(self, file: Path, objects: bytes = b"") -> None:
        self.load_weights(file)
        self.load_objects(objects)

    def load_result(self, out: Path, step: int | None) -> None:
        """With the optimizer's state and the objects' from the checkpoint of that step."""

    def for_callbacks(self) -> Any:
        raise InputError("callbacks need a model, and this is a file")

    def fixed_settings(self) -> dict[str, Any]:
        """Those that the plan and the engine's own layers are built on."""
        return {}

    def object_changes(self) -> Changes:
        return self.state.changes()

    @contextmanager
    def sending_changes(self, reply: engine.Reply, file: Path) -> Iterator[None]:
        def digests() -> list[str]:
            return list(map(_values.digest, self.weights()))

        weights, settings = digests(), self.fixed_settings()
        self.state.begin()
        self.data_state.begin()
        yield
        now = self.fixed_settings()
        replaced = *self.state.replaced(), *self.data_state.replaced()
        for name in (*(x for x in now if now[x] != settings.get(x)), *replaced):
            raise cannot_follow(name)
        if changes := _data_state.joined(self.object_changes(), self.data_state.changes()):
            reply.objects = to_bytes(changes)
        if digests() != weights:
            self.save_weights(file)
            reply.file_bytes = file.stat().st_size

    def built_in_optimizer(self) -> dict[str, Any]:
        """By name, if the user has an object that the engine's stands for."""
        return {}

    def forget_optimizer_changes(self) -> None:
        """As new workers begin."""

    def optimizer_changes(self) -> str:
        """JSON of those of its options that have changed since the last call; empty for none."""
        return ""
