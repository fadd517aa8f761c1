"""Checkpoints a script's own variables and objects.

A value that has changed since the loop began is state, and is restored. An unchanged value that
affects the data, the loss or the updates is a setting, and must be the same in a rerun.
"""

import functools
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from abreast._data import sampling
from abreast._native import engine
from abreast._script import introspection
from abreast._script.introspection import Reference, TrainingLoop
from abreast._script.iterators import Iterators, Position
from abreast._sharding.pooled import host_copies
from abreast._state import identity, plain_values
from abreast._state.object_graph import is_traversed, name_of
from abreast._state.serialization import from_bytes, to_bytes
from abreast._state.tracker import Changes, Location, StateTracker, cannot_restore, is_small
from abreast.errors import InputError


def gather_objects(value: Any) -> list[Any]:
    data = torch.frombuffer(bytearray(to_bytes(value)), dtype=torch.uint8)
    return [from_bytes(part.numpy().tobytes(), engine.device()) for part in engine.gather(data)]


def is_within(name: str, variable: str) -> bool:
    return name == variable or name.startswith((f"{variable}.", f"{variable}["))


def follow(value: Any, keys: Sequence[Any]) -> tuple[Reference, Any]:
    """Follows keys through dictionaries and attributes, and returns the keys used and the value.

    This makes `args.clip` a setting, but not the rest of `args`, such as the number of epochs.
    """
    members = value if isinstance(value, dict) else vars(value) if is_traversed(value) else {}
    if not keys or keys[0] not in members:
        return (), value
    rest, found = follow(members[keys[0]], keys[1:])
    return (keys[0], *rest), found


class ScriptState:
    def __init__(self, roots: Mapping[str, Any], hidden: Callable[[], Collection[int]]) -> None:
        """`roots` has the loop's model and optimizers, under names that do not depend on the
        script.
        """
        self.roots = roots
        self.hidden = hidden
        self.state = StateTracker(lambda: {**roots, **introspection.scopes()}, hidden).begin()
        self.first_scopes = set(introspection.scopes())
        self.generators = {
            location: value
            for location, _, value, _ in self.state.entries()
            if plain_values.is_generator(value)
        }
        # This maps the digest of each training loop that has run to its module.
        self.loops: dict[str, str] = {}
        self.settings: dict[Reference, identity.Facts] = {}  # Each reference begins with its scope.
        self.iterators = Iterators(self.state)
        # These could not be restored, which is an error if training continues.
        self.lost: list[str] = []
        # These are the values that differed between the workers, when they last compared them.
        self.per_worker: list[Changes] = []

    def generator_states(self) -> dict[Location, Any]:
        return {
            location: plain_values.encode(generator)
            for location, generator in self.generators.items()
        }

    def set_generator_states(self, states: Mapping[Location, Any]) -> None:
        for location in states.keys() & self.generators.keys():
            plain_values.overwrite(self.generators[location], plain_values.decode(states[location]))

    def describe(self, name: str, value: Any) -> identity.Facts:
        if isinstance(value, DataLoader):
            return sampling.describe_data(value, name)
        return identity.describe({name: value}, {*self.hidden(), *map(id, self.roots.values())})

    def begin_pass(self) -> None:
        # A function that is called for each pass gets its arguments again in a rerun, so they are
        # not state.
        for title, scope in introspection.scopes().items():
            for name, value in scope.entries.items() if title not in self.first_scopes else ():
                is_plain = plain_values.is_plain(value, self.hidden())
                self.state.first[title, name] = (
                    id(value),
                    plain_values.signature(value) if is_plain else None,
                )
        loop = TrainingLoop.current()
        if (
            loop is not None
            and (digest := introspection.digest_of(loop.statement)) not in self.loops
        ):
            self.loops[digest] = loop.frame.f_globals.get("__name__", "")
            if engine.was_given("out"):
                self.record_settings(loop)

    def record_settings(self, loop: TrainingLoop) -> None:
        used = list(loop.input_variables())
        changed = [name_of(*location) for location, _, _ in self.state.changed()]
        for title, scope in introspection.scopes().items():
            for key, value in scope.entries.items() if title in self.first_scopes else ():
                # An object is matched by identity, since an argument may rename it. A scalar must
                # match by name.
                is_object = type(value) not in plain_values.SCALARS
                uses = [at[1:] for at, x in used if x is value and (is_object or key == at[0])]
                for keys, part in (follow(value, keys) for keys in uses):
                    setting = (title, key, *keys)
                    name = functools.reduce(name_of, setting)
                    is_as_it_was = self.state.is_first((title, key), value) and not any(
                        is_within(other, name) or is_within(name, other) for other in changed
                    )
                    if is_as_it_was and setting not in self.settings:
                        self.settings[setting] = self.describe(name, part)

    def facts(self, stored: Mapping[str, Any]) -> tuple[identity.Facts, identity.Facts]:
        """Returns the checkpoint's settings and the script's.

        It must be called before restore().
        """
        before: identity.Facts = {}
        now: identity.Facts = {}
        for digest, module in stored["loops"].items():
            path = getattr(sys.modules.get(module), "__file__", None)
            if path and digest in map(introspection.digest_of, introspection.loops_in(path)):
                self.loops[digest] = module
            elif path:
                before["the body of the training loop"] = f"code {digest}"
                now["the body of the training loop"] = "other code"
        scopes = introspection.scopes()
        for setting, facts in stored["settings"].items():
            title, key, *keys = setting
            if title in scopes and key in scopes[title].entries:
                _, part = follow(scopes[title].entries[key], keys)
                self.settings[setting] = current = self.describe(
                    functools.reduce(name_of, setting), part
                )
                before, now = before | facts, now | current
        return before, now

    def save(self, is_final: bool) -> dict[str, Any]:
        """Returns the state, as a collective.

        Values that differ between workers, such as sums over validation shares, are saved for each
        worker.
        """
        with host_copies.keeping(()):
            return self.gather_state(is_final)

    def is_kept(self, scopes: Collection[str], location: Location, value: Any) -> bool:
        """Skips a large tensor in a new variable, which is only a batch or an activation."""
        is_new = location[0] in scopes and location not in self.state.first
        return not (is_new and isinstance(value, Tensor) and not is_small(value))

    def gather_state(self, is_final: bool) -> dict[str, Any]:
        if is_final:
            self.iterators.begin_pass([])
        is_kept = functools.partial(self.is_kept, introspection.scopes())
        self.state.gather(is_kept)
        entries = [entry for entry in self.state.changed() if is_kept(entry[0], entry[2])]
        signatures = gather_objects(
            {location: plain_values.signature(value) for location, _, value in entries}
        )
        shared = {
            location
            for location, signature in signatures[0].items()
            if all(x.get(location) == signature for x in signatures)
        }
        own = self.state.encode(entry for entry in entries if entry[0] not in shared)
        self.per_worker = gather_objects(own)
        return {
            "alike": self.state.encode(x for x in entries if x[0] in shared and engine.rank() == 0),
            "apart": self.per_worker,
            "iterators": gather_objects(self.iterators.save()),
            "loops": self.loops,
            "settings": self.settings,
        }

    def save_alone(self, position_of: Callable[[Any], Position]) -> dict[str, Any]:
        """Returns the same as save(), with no collective.

        Where the other workers are known to have values of their own, it has their last ones.
        """
        is_kept = functools.partial(self.is_kept, introspection.scopes())
        entries = [entry for entry in self.state.changed() if is_kept(entry[0], entry[2])]
        is_known = len(self.per_worker) == engine.size()
        apart = list(self.per_worker) if is_known else [{} for _ in range(engine.size())]
        differing = {location for values in apart for location in values}
        apart[engine.rank()] = self.state.encode(x for x in entries if x[0] in differing)
        return {
            "alike": self.state.encode(x for x in entries if x[0] not in differing),
            "apart": apart,
            "stale": sorted(name_of(*x) for x in differing if x in self.state.first),
            "iterators": [self.iterators.save(position_of)],
            "loops": self.loops,
            "settings": self.settings,
        }

    def restore(self, stored: Mapping[str, Any]) -> None:
        self.per_worker = per_worker = stored["apart"]
        missing = self.state.apply(stored["alike"] | per_worker[engine.rank() % len(per_worker)])
        if names := self.readable(missing):
            raise cannot_restore(names[0], "the script")
        for location, _, value, _ in self.state.entries():
            if (
                plain_values.has_user_factory(value)
                and value.default_factory == plain_values.LostFactory()
            ):
                value.default_factory = plain_values.LostFactory(name_of(*location))

    def restore_iterators(self, stored: Mapping[str, Any], kind: str) -> None:
        """Advances the iterators.

        They cannot be rewound, so this must follow any code that is replayed.
        """
        if each := stored.get("iterators"):
            targets = each[engine.rank() % len(each)].pop(kind, {})
            self.lost += self.readable(self.iterators.advance(targets))

    def check_iterators(self) -> None:
        if self.lost:
            raise InputError(
                f"{self.lost[0]} cannot be restored: the script had advanced this iterator, and "
                "it cannot be brought to the same place again",
                "work its values out from a counter, or take them from a list; "
                "or start afresh with overwrite=True",
            )

    def readable(self, locations: Iterable[Location]) -> list[str]:
        """Returns the locations' names, except within unbound variables, which cannot be read
        anyway.
        """
        bound = [
            name_of(title, name)
            for title, x in introspection.scopes().items()
            for name in x.entries
        ]
        names = (name_of(*location) for location in locations)
        return [name for name in names if any(is_within(name, x) for x in [*bound, *self.roots])]

    def per_worker_names(self, stored: Mapping[str, Any]) -> list[str]:
        """Returns the initial variables that differed between workers, if the world size has
        changed.
        """
        if len(stored["apart"]) == engine.size():
            return []
        return [
            name_of(*location) for location in stored["apart"][0] if location in self.state.first
        ]
