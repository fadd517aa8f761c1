"""Tracks what callbacks change in a dataset, such as a curriculum's level, for the workers."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from abreast._state import plain_values
from abreast._state.object_graph import Scope, name_of
from abreast._state.tracker import Changes, Location, StateTracker, is_small

# A dataset's changes are stored under this key, among those of other objects.
DATA: Location = "", "the data"


def quick_signature(value: Any) -> Any:
    """Returns a signature that does not read large arrays, which would be too slow at each hook."""
    if plain_values.is_plain(value) and is_small(value):
        return plain_values.signature(value)
    if isinstance(value, tuple):
        return [quick_signature(item) for item in value]
    is_counted = isinstance(value, Tensor) and not value.is_inference()
    return id(value), value._version if is_counted else 0


class DatasetTracker(StateTracker):
    """Tracks a dataset's attributes, except its RNGs, since each worker draws from its own."""

    def signatures(self) -> Iterator[tuple[Location, Scope, Any, Any]]:
        for location, scope, value, _ in self.entries():
            if not plain_values.is_generator(value):
                yield location, scope, value, quick_signature(value)

    def begin(self) -> "DatasetTracker":
        self.first = {
            location: (id(value), found) for location, _, value, found in self.signatures()
        }
        return self

    def differing(self) -> Iterator[tuple[Location, Scope, Any]]:
        for location, scope, value, found in self.signatures():
            if self.first.get(location, (None, None))[1] != found:
                yield location, scope, value

    def changed(self) -> Iterator[tuple[Location, Scope, Any]]:
        return (entry for entry in self.differing() if plain_values.is_plain(entry[2]))

    def replaced(self) -> Iterator[str]:
        """Yields the names of replaced callables, such as transforms, but not of newly opened
        files.
        """
        return (name_of(*location) for location, _, value in self.differing() if callable(value))


def pop_changes(changes: Changes) -> Changes:
    """Removes and returns the datasets' changes."""
    found: Changes = changes.pop(DATA, (True, {}))[1]
    return found


def with_changes(changes: Changes, datasets: Changes) -> Changes:
    return changes | ({DATA: (True, datasets)} if datasets else {})
