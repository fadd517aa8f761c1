"""What a user's objects hold beside the weights: counters, integer buffers, an optimizer's options.

One process notes what has changed since some moment. Another, whose objects are as those were at
that moment, can then make the same changes.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from abreast import _values
from abreast._objects import Holder, Walk, has_state_dict, name_of
from abreast.errors import InputError

Place = tuple[str, Any]  # a holder's path, and a key
Changes = dict[Place, tuple[bool, Any]]  # whether it changed in place, and its encoded value
LARGE = 2**16  # elements


def is_small(value: Any) -> bool:
    if _values.is_container(value):
        return len(value) <= 256 and all(map(is_small, _values.some_items(value)))
    return _values.element_count(value) <= LARGE


class State:
    """`hidden` gives the ids of what is kept elsewhere, such as the weights."""

    def __init__(
        self,
        roots: Callable[[], Mapping[str, Any]],
        hidden: Callable[[], Collection[int]] = frozenset,
    ) -> None:
        self.roots = roots
        self.hidden = hidden
        self.first: dict[Place, tuple[int, Any]] = {}  # each id, and a plain value's mark

    def entries(self) -> Iterator[tuple[Place, Holder, Any, bool]]:
        """With whether each value is plain."""
        hidden = self.hidden()
        for path, holder, key, value in Walk(self.roots(), hidden).entries():
            if id(value) in hidden:
                continue
            is_plain = _values.is_plain(value, hidden)
            # The rest of a data set is its samples, or a cache of them.
            is_setting = type(value) in _values.SCALARS or _values.is_generator(value)
            yield (
                (path, key),
                holder,
                value,
                is_plain and (is_setting or not isinstance(holder.owner, Dataset)),
            )

    def begin(self) -> "State":
        """Changes count from now."""
        self.first = {
            place: (id(value), _values.mark(value) if is_plain else None)
            for place, _, value, is_plain in self.entries()
        }
        return self

    def changed(self) -> Iterator[tuple[Place, Holder, Any]]:
        for place, holder, value, is_plain in self.entries():
            if is_plain and self.first.get(place, (None, None))[1] != _values.mark(value):
                yield place, holder, value

    def replaced(self) -> Iterator[str]:
        """The names of those changes that cannot be made elsewhere, such as a new module."""
        for place, holder, value, is_plain in self.entries():
            is_made_anew = isinstance(holder.owner, dict) or has_state_dict(holder.owner)
            is_new = place in self.first and not self.is_first(place, value)
            if is_new and not (is_plain or is_made_anew or isinstance(value, tuple)):
                yield name_of(*place)

    def is_first(self, place: Place, value: Any) -> bool:
        return place in self.first and self.first[place][0] == id(value)

    def encode(self, entries: Iterable[tuple[Place, Holder, Any]]) -> Changes:
        changes = {}
        for place, holder, value in entries:
            is_same = self.is_first(place, value)
            try:
                changes[place] = is_same and not has_state_dict(holder.owner), _values.encode(value)
            except TypeError as error:
                raise InputError(f"{name_of(*place)} cannot be saved: {error}") from None
        return changes

    def changes(self) -> Changes:
        return self.encode(self.changed())

    def values(self, is_wanted: Callable[[Holder, Any], bool]) -> Changes:
        """Whether or not they have changed."""
        return {
            place: (True, _values.encode(value))
            for place, holder, value, is_plain in self.entries()
            if is_plain and is_wanted(holder, value)
        }

    def apply(self, changes: Changes) -> list[Place]:
        """Returns the places that are not there."""
        holders = Walk(self.roots(), self.hidden()).holders
        missing = []
        for (path, key), (is_in_place, data) in changes.items():
            holder = holders.get(path)
            old = holder.entries.get(key) if holder else None
            is_generator = isinstance(data, tuple) and data[0] == "generator"
            is_beyond = holder and isinstance(holder.owner, list) and key >= len(holder.owner)
            if holder is None or is_beyond or (is_generator and not _values.is_generator(old)):
                missing.append((path, key))
                continue
            new = _values.decode(data)
            if is_in_place or _values.can_only_be_overwritten(old):
                new = _values.overwrite(old, new)
            elif isinstance(old, Tensor) and isinstance(new, Tensor):
                new = new.to(old.device)
            holder.put(key, new)
        return missing

    def restore(self, changes: Changes, whose: str) -> None:
        if missing := self.apply(changes):
            raise cannot_restore(name_of(*missing[0]), whose)

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that puts all back as it is now, but for changes in large arrays."""
        keys = {
            path: set(x.entries) for path, x in Walk(self.roots(), self.hidden()).holders.items()
        }
        saved = {place: (holder, value) for place, holder, value, _ in self.entries()}
        copies = self.values(
            lambda _, value: type(value) not in _values.SCALARS and is_small(value)
        )

        def put_back() -> None:
            now = {place: (holder, value) for place, holder, value, _ in self.entries()}
            for (path, key), (holder, _) in now.items():
                if path in keys and key not in keys[path]:
                    holder.drop(key)
            for place, (holder, value) in saved.items():
                if place in copies:
                    value = _values.overwrite(value, _values.decode(copies[place][1]))
                if place not in now or now[place][1] is not value:
                    holder.put(place[1], value)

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
