"""A script's own variables and objects, in the checkpoints of its loop.

What has changed since the loop began is state, and is restored. What has not, and goes into the
data, the loss or the updates, is a setting, and a rerun must have the same.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from abreast import _identity, _script, _values
from abreast._iterators import Iterators
from abreast._native import engine
from abreast._objects import is_open, name_of
from abreast._optimizers import from_bytes, to_bytes
from abreast._script import Reference, TrainingLoop
from abreast._state import Changes, Place, State, cannot_restore, is_small
from abreast.errors import InputError


def gather_objects(value: Any) -> list[Any]:
    own = torch.frombuffer(bytearray(to_bytes(value)), dtype=torch.uint8)
    return [from_bytes(part.numpy().tobytes(), engine.device()) for part in engine.gather(own)]


def is_within(name: str, variable: str) -> bool:
    return name == variable or name.startswith((f"{variable}.", f"{variable}["))


def follow(value: Any, keys: Sequence[Any]) -> tuple[Reference, Any]:
    """The keys that lead on through dictionaries and attributes, and what they lead to.

    So `args.clip` is a setting, and the rest of `args`, such as the number of epochs, is not.
    """
    members = value if isinstance(value, dict) else vars(value) if is_open(value) else {}
    if not keys or keys[0] not in members:
        return (), value
    rest, found = follow(members[keys[0]], keys[1:])
    return (keys[0], *rest), found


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
        self.settings: dict[Reference, _identity.Facts] = {}  # each begins with its scope
        self.iterators = Iterators(self.state)
        self.lost: list[str] = []  # what stops the resume, should training go on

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
        used = list(loop.input_variables())
        changed = [name_of(*place) for place, _, _ in self.state.changed()]
        for title, holder in _script.scopes().items():
            for key, value in holder.entries.items() if title in self.first_scopes else ():
                # A function's argument may have another name, but equal numbers tell nothing.
                is_object = type(value) not in _values.SCALARS
                uses = [at[1:] for at, x in used if x is value and (is_object or key == at[0])]
                for keys, part in (follow(value, keys) for keys in uses):
                    setting = (title, key, *keys)
                    name = reduce(name_of, setting)
                    is_as_it_was = self.state.is_first((title, key), value) and not any(
                        is_within(other, name) or is_within(name, other) for other in changed
                    )
                    if is_as_it_was and setting not in self.settings:
                        self.settings[setting] = self.describe(name, part)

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
        for setting, facts in stored["settings"].items():
            title, key, *keys = setting
            if title in scopes and key in scopes[title].entries:
                _, part = follow(scopes[title].entries[key], keys)
                self.settings[setting] = own = self.describe(reduce(name_of, setting), part)
                before, now = before | facts, now | own
        return before, now

    def save(self, is_final: bool) -> dict[str, Any]:
        """All workers call it. Where their values differ, as sums over shares do, each is kept."""
        scopes = _script.scopes()
        if is_final:
            self.iterators.begin_pass([])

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
            "iterators": gather_objects(self.iterators.save()),
            "loops": self.loops,
            "settings": self.settings,
        }

    def restore(self, stored: Mapping[str, Any]) -> None:
        apart: list[Changes] = stored["apart"]
        missing = self.state.apply(stored["alike"] | apart[engine.rank() % len(apart)])
        if names := self.readable(missing):
            raise cannot_restore(names[0], "the script")
        for place, _, value, _ in self.state.entries():
            if _values.has_own_factory(value) and value.default_factory == _values.LostFactory():
                value.default_factory = _values.LostFactory(name_of(*place))

    def restore_iterators(self, stored: Mapping[str, Any], kind: str) -> None:
        """They cannot go back, so this waits until the script has run what it runs again."""
        if each := stored.get("iterators"):
            targets = each[engine.rank() % len(each)].pop(kind, {})
            self.lost += self.readable(self.iterators.advance(targets))

    def refuse_lost(self) -> None:
        if self.lost:
            raise InputError(
                f"{self.lost[0]} cannot be restored: the script had advanced this iterator, and "
                "it cannot be brought to the same place again",
                "work its values out from a counter, or take them from a list; "
                "or start afresh with overwrite=True",
            )

    def readable(self, places: Iterable[Place]) -> list[str]:
        """Their names, less those in a variable that has no value yet: to read that is an error."""
        bound = [
            name_of(title, name) for title, x in _script.scopes().items() for name in x.entries
        ]
        names = (name_of(*place) for place in places)
        return [name for name in names if any(is_within(name, x) for x in [*bound, *self.own])]

    def apart_names(self, stored: Mapping[str, Any]) -> list[str]:
        """Those of the script's first variables that were each worker's own, if the workers are
        not as many now."""
        if len(stored["apart"]) == engine.size():
            return []
        return [name_of(*place) for place in stored["apart"][0] if place in self.state.first]
