"""What callbacks change in a data set, such as a curriculum's level, for the workers' copies."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from abreast import _values
from abreast._objects import Holder, name_of
from abreast._state import Changes, Place, State, is_small

DATA: Place = "", "the data"  # among the changes of other objects, where these are


def stamp(value: Any) -> Any:
    """Its samples are too many to read at each hook."""
    if _values.is_plain(value) and is_small(value):
        return _values.mark(value)
    if isinstance(value, tuple):
        return [stamp(item) for item in value]
    is_counted = isinstance(value, Tensor) and not value.is_inference()
    return id(value), value._version if is_counted else 0


class DataState(State):
    """A generator does not count, since each worker draws from its own."""

    def stamps(self) -> Iterator[tuple[Place, Holder, Any, Any]]:
        for place, holder, value, _ in self.entries():
            if not _values.is_generator(value):
                yield place, holder, value, stamp(value)

    def begin(self) -> "DataState":
        self.first = {place: (id(value), found) for place, _, value, found in self.stamps()}
        return self

    def differing(self) -> Iterator[tuple[Place, Holder, Any]]:
        for place, holder, value, found in self.stamps():
            if self.first.get(place, (None, None))[1] != found:
                yield place, holder, value

    def changed(self) -> Iterator[tuple[Place, Holder, Any]]:
        return (entry for entry in self.differing() if _values.is_plain(entry[2]))

    def replaced(self) -> Iterator[str]:
        """New code, such as another transform. A file that a data set has opened is not that."""
        return (name_of(*place) for place, _, value in self.differing() if callable(value))


def taken_from(changes: Changes) -> Changes:
    """Leaves the other objects'."""
    found: Changes = changes.pop(DATA, (True, {}))[1]
    return found


def joined(changes: Changes, of_data: Changes) -> Changes:
    return changes | ({DATA: (True, of_data)} if of_data else {})
