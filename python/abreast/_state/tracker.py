"""Tracks the state of a user's objects other than weights, such as counters and integer buffers.

One process records what has changed since begin(). Another process, whose objects are still in the
earlier state, can then apply the same changes.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import filterfalse
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from abreast._native import engine
from abreast._sharding.pooled import host_copies
from abreast._state import plain_values
from abreast._state.object_graph import ObjectGraph, Scope, has_state_dict, name_of
from abreast.errors import InputError

Location = tuple[str, Any]  # A location is a scope's path and a key.
# Each change says whether it was made in place, and has the encoded value.
Changes = dict[Location, tuple[bool, Any]]
LARGE = 2**16  # A value with more elements than this is not small.


def is_small(value: Any) -> bool:
    if plain_values.is_container(value):
        return len(value) <= 256 and all(map(is_small, plain_values.some_items(value)))
    return plain_values.element_count(value) <= LARGE


class StateTracker:
    """Tracks all that the roots reach, except objects, such as weights, with ids in `hidden`."""

    def __init__(
        self,
        roots: Callable[[], Mapping[str, Any]],
        hidden: Callable[[], Collection[int]] = frozenset,
    ) -> None:
        self.roots = roots
        self.hidden = hidden
        # This has each value's id at begin(), and its signature if it is plain.
        self.first: dict[Location, tuple[int, Any]] = {}

    def entries(self) -> Iterator[tuple[Location, Scope, Any, bool]]:
        """Yields each location with its scope, its value, and whether the value is plain."""
        hidden = self.hidden()
        for path, scope, key, value in ObjectGraph(self.roots(), hidden).entries():
            if id(value) in hidden:
                continue
            is_plain = plain_values.is_plain(value, hidden)
            # A dataset's other attributes are its samples, or a cache of them.
            is_setting = type(value) in plain_values.SCALARS or plain_values.is_generator(value)
            is_sample = isinstance(scope.owner, Dataset) and not is_setting
            yield (path, key), scope, value, is_plain and not is_sample

    def begin(self) -> "StateTracker":
        """Records the current state, against which changes are found."""
        self.first = {
            location: (id(value), plain_values.signature(value) if is_plain else None)
            for location, _, value, is_plain in self.entries()
        }
        return self

    def count_as_changed(self, owner: Any) -> None:
        """Makes changes() have all of its values. A change to a large array may go unseen."""
        for location, scope, value, _ in self.entries():
            if scope.owner is owner:
                self.first[location] = id(value), None

    def changed(self) -> Iterator[tuple[Location, Scope, Any]]:
        for location, scope, value, is_plain in self.entries():
            if is_plain and self.first.get(location, (None, None))[1] != plain_values.signature(
                value
            ):
                yield location, scope, value

    def gather(self, is_wanted: Callable[[Location, Any], bool] = lambda *_: True) -> None:
        """Makes the wanted sharded tensors whole, so that they can be saved. It is a collective.

        Pooled ones get host copies instead, which the caller must release.
        """
        if engine.size() == 1 and not host_copies.are_needed:
            return
        values = [value for location, _, value, _ in self.entries() if is_wanted(location, value)]
        # A view of a weight, as state_dict() gives, is saved with the weights.
        tensors = list(filterfalse(host_copies.is_of_weight, plain_values.sharded_tensors(values)))
        engine.make_whole_together(tensors, False)
        host_copies.keep(tensors)

    def replaced(self) -> Iterator[str]:
        """Yields the names of changes that another process cannot apply, such as a new module."""
        for location, scope, value, is_plain in self.entries():
            is_made_anew = isinstance(scope.owner, dict) or has_state_dict(scope.owner)
            is_new = location in self.first and not self.is_first(location, value)
            if is_new and not (is_plain or is_made_anew or isinstance(value, tuple)):
                yield name_of(*location)

    def is_first(self, location: Location, value: Any) -> bool:
        return location in self.first and self.first[location][0] == id(value)

    def encode(self, entries: Iterable[tuple[Location, Scope, Any]]) -> Changes:
        changes = {}
        for location, scope, value in entries:
            is_same = self.is_first(location, value)
            try:
                changes[location] = (
                    is_same and not has_state_dict(scope.owner),
                    plain_values.encode(value),
                )
            except TypeError as error:
                raise InputError(f"{name_of(*location)} cannot be saved: {error}") from None
        return changes

    def changes(self) -> Changes:
        return self.encode(self.changed())

    def values(self, is_wanted: Callable[[Scope, Any], bool]) -> Changes:
        """Encodes the wanted plain values, whether or not they have changed."""
        return {
            location: (True, plain_values.encode(value))
            for location, scope, value, is_plain in self.entries()
            if is_plain and is_wanted(scope, value)
        }

    def apply(self, changes: Changes) -> list[Location]:
        """Applies the changes, and returns the locations that do not exist."""
        scopes = ObjectGraph(self.roots(), self.hidden()).scopes
        missing = []
        for (path, key), (is_in_place, data) in changes.items():
            scope = scopes.get(path)
            old = scope.entries.get(key) if scope else None
            is_generator = isinstance(data, tuple) and data[0] == "generator"
            is_beyond = scope and isinstance(scope.owner, list) and key >= len(scope.owner)
            if scope is None or is_beyond or (is_generator and not plain_values.is_generator(old)):
                missing.append((path, key))
                continue
            new = plain_values.decode(data)
            if is_in_place or plain_values.can_only_be_overwritten(old):
                new = plain_values.overwrite(old, new)
            elif isinstance(old, Tensor) and isinstance(new, Tensor):
                new = new.to(old.device)
            scope.put(key, new)
        return missing

    def restore(self, changes: Changes, whose: str) -> None:
        if missing := self.apply(changes):
            raise cannot_restore(name_of(*missing[0]), whose)

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that restores the current state, except for the contents of large
        arrays.
        """
        keys = {
            path: set(x.entries)
            for path, x in ObjectGraph(self.roots(), self.hidden()).scopes.items()
        }
        saved = {location: (scope, value) for location, scope, value, _ in self.entries()}
        copies = self.values(
            lambda _, value: type(value) not in plain_values.SCALARS and is_small(value)
        )

        def put_back() -> None:
            now = {location: (scope, value) for location, scope, value, _ in self.entries()}
            for (path, key), (scope, _) in now.items():
                if path in keys and key not in keys[path]:
                    scope.drop(key)
            for location, (scope, value) in saved.items():
                if location in copies:
                    value = plain_values.overwrite(value, plain_values.decode(copies[location][1]))
                if location not in now or now[location][1] is not value:
                    scope.put(location[1], value)

        return put_back

    @contextmanager
    def preserved(self) -> Iterator[None]:
        put_back = self.snapshot()
        try:
            yield
        finally:
            put_back()


def cannot_restore(name: str, whose: str) -> InputError:
    return InputError(
        f"{name} cannot be restored: {whose} had made it during training, and it is not there now",
        "make the object before training begins and change it in place, as load_state_dict() does; "
        "or start afresh with overwrite=True",
    )
