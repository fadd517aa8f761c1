"""A script's own variables and objects, in the checkpoints of its loop.

What has changed since the loop began is state, and is restored. What has not, and goes into the
data or the loss, is a setting, and a rerun must have the same.
"""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from abreast import _identity, _script, _values
from abreast._native import engine
from abreast._objects import name_of
from abreast._optimizers import from_bytes, to_bytes
from abreast._script import TrainingLoop
from abreast._state import Changes, Place, State, cannot_restore, is_small

Variable = tuple[str, str]  # its scope and its name


def gather_objects(value: Any) -> list[Any]:
    own = torch.frombuffer(bytearray(to_bytes(value)), dtype=torch.uint8)
    return [from_bytes(part.numpy().tobytes(), engine.device()) for part in engine.gather(own)]


def is_within(name: str, variable: str) -> bool:
    return name == variable or name.startswith((f"{variable}.", f"{variable}["))


class ScriptState:
    def __init__(self, own: Mapping[str, Any], hidden: Callable[[], Collection[int]]) -> None:
        """`own` are the loop's model and optimizers, whatever the script calls them."""
        self.own = own
        self.hidden = hidden
        self.state = State(lambda: {**own, **_script.scopes()}, hidden).begin()
        self.first_scopes = set(_script.scopes())
        self.generators = {
            place: value
            for place, _, value, _ in self.state.entries()
            if _values.is_generator(value)
        }
        self.loops: dict[str, str] = {}  # the module of each that has trained, by its digest
        self.settings: dict[Variable, _identity.Facts] = {}

    def generator_states(self) -> dict[Place, Any]:
        return {place: _values.encode(generator) for place, generator in self.generators.items()}

    def set_generator_states(self, states: Mapping[Place, Any]) -> None:
        for place in states.keys() & self.generators.keys():
            _values.overwrite(self.generators[place], _values.decode(states[place]))

    def describe(self, name: str, value: Any) -> _identity.Facts:
        if isinstance(value, DataLoader):
            return _identity.describe_data(value, name)
        return _identity.describe({name: value}, {*self.hidden(), *map(id, self.own.values())})

    def begin_pass(self) -> None:
        # A function that is called for each pass gets its arguments again in a rerun.
        for title, holder in _script.scopes().items():
            for name, value in holder.entries.items() if title not in self.first_scopes else ():
                is_plain = _values.is_plain(value, self.hidden())
                self.state.first[title, name] = id(value), _values.mark(value) if is_plain else None
        loop = TrainingLoop.current()
        if loop is not None and (digest := _script.digest_of(loop.statement)) not in self.loops:
            self.loops[digest] = loop.frame.f_globals.get("__name__", "")
            if engine.was_given("out"):
                self.note_settings(loop)

    def note_settings(self, loop: TrainingLoop) -> None:
        scope = loop.frame.f_globals | dict(loop.frame.f_locals)
        used = {name: scope[name] for name in loop.input_names() if name in scope}
        changed = [name_of(*place) for place, _, _ in self.state.changed()]
        for title, holder in _script.scopes().items():
            for key, value in holder.entries.items() if title in self.first_scopes else ():
                # A function's argument may have another name, but equal numbers tell nothing.
                is_object, name = type(value) not in _values.SCALARS, name_of(title, key)
                is_used = any(x is value and (is_object or key == n) for n, x in used.items())
                is_as_it_was = self.state.is_first((title, key), value) and not any(
                    is_within(other, name) for other in changed
                )
                if is_used and is_as_it_was and (title, key) not in self.settings:
                    self.settings[title, key] = self.describe(name, value)

    def facts(self, stored: Mapping[str, Any]) -> tuple[_identity.Facts, _identity.Facts]:
        """Those of a checkpoint, and this script's, which must not have been restored yet."""
        before: _identity.Facts = {}
        now: _identity.Facts = {}
        for digest, module in stored["loops"].items():
            path = getattr(sys.modules.get(module), "__file__", None)
            if path and digest in map(_script.digest_of, _script.loops_in(path)):
                self.loops[digest] = module
            elif path:
                before["the body of the training loop"] = f"code {digest}"
                now["the body of the training loop"] = "other code"
        scopes = _script.scopes()
        for (title, key), facts in stored["settings"].items():
            if title in scopes and key in scopes[title].entries:
                own = self.describe(name_of(title, key), scopes[title].entries[key])
                self.settings[title, key] = own
                before, now = before | facts, now | own
        return before, now

    def save(self) -> dict[str, Any]:
        """All workers call it. Where their values differ, as sums over shares do, each is kept."""
        scopes = _script.scopes()

        def is_kept(place: Place, value: Any) -> bool:
            """A large tensor in a new variable is a batch or an activation, soon replaced."""
            is_new = place[0] in scopes and place not in self.state.first
            return not (is_new and isinstance(value, Tensor) and not is_small(value))

        entries = [entry for entry in self.state.changed() if is_kept(entry[0], entry[2])]
        marks = gather_objects({place: _values.mark(value) for place, _, value in entries})
        alike = {
            place for place, mark in marks[0].items() if all(x.get(place) == mark for x in marks)
        }
        apart = self.state.encode(entry for entry in entries if entry[0] not in alike)
        return {
            "alike": self.state.encode(x for x in entries if x[0] in alike and engine.rank() == 0),
            "apart": gather_objects(apart),
            "loops": self.loops,
            "settings": self.settings,
        }

    def restore(self, stored: Mapping[str, Any]) -> None:
        apart: list[Changes] = stored["apart"]
        missing = self.state.apply(stored["alike"] | apart[engine.rank() % len(apart)])
        # A variable that has no value yet cannot be read in silence.
        bound = [
            name_of(title, name) for title, x in _script.scopes().items() for name in x.entries
        ]
        for name in (name_of(*place) for place in missing):
            if any(is_within(name, variable) for variable in [*bound, *self.own]):
                raise cannot_restore(name, "the script")

    def apart_names(self, stored: Mapping[str, Any]) -> list[str]:
        """Those of the script's first variables that were each worker's own, if the workers are
        not as many now."""
        if len(stored["apart"]) == engine.size():
            return []
        return [name_of(*place) for place in stored["apart"][0] if place in self.state.first]
