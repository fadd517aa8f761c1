"""Takes the user's objects back to the end of the last step, after a fault in the next.

The engine notes cheaply at every step what the objects hold. That may miss some of them, so before
anything is saved, each value that training has changed is checked against the note.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from abreast._native import engine
from abreast._state import plain_values
from abreast._state.object_graph import Scope, has_state_dict, is_traversed, name_of
from abreast._state.tracker import StateTracker
from abreast.errors import UserCodeError


def kind_of(value: Any) -> engine.ObjectKind:
    """Returns how to treat all objects of this one's type."""
    if isinstance(value, set | deque):
        return engine.ObjectKind.collection
    if type(value) is np.ndarray:
        return engine.ObjectKind.array
    if plain_values.is_library_iterator(value):
        return engine.ObjectKind.iterator
    has_state = is_traversed(value) or has_state_dict(value) or plain_values.is_variable(value)
    if not has_state or isinstance(value, type) or not hasattr(value, "__dict__"):
        return engine.ObjectKind.opaque
    return engine.ObjectKind.dataset if isinstance(value, Dataset) else engine.ObjectKind.object


def items_of(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [x for item in dict.items(container) for x in item]
    return list(container)


def refill(container: Any, items: list[Any]) -> None:
    if isinstance(container, CellType):
        container.cell_contents = items[0]
    elif list(map(id, items_of(container))) == list(map(id, items)):
        pass
    elif isinstance(container, dict):
        # A module's globals must not be empty for a moment, since other threads may read them.
        old = dict(zip(items[::2], items[1::2], strict=True))
        for key in container.keys() - old.keys():
            del container[key]
        for key, value in old.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def cannot_undo(name: str) -> UserCodeError:
    return UserCodeError(f"what the step did to {name} is not known")


class UndoLog:
    def __init__(self) -> None:
        self.log = engine.ObjectLog(kind_of)

    def for_engine(self, record: Callable[[], None], rewind: Callable[[], None]) -> engine.Rewinder:
        return engine.Rewinder(self.log, record, rewind)

    def record(
        self,
        roots: list[Any],
        scopes: Sequence[dict[str, Any]] = (),
        rebound: frozenset[str] = frozenset(),
    ) -> None:
        self.log.record(roots, list(scopes), rebound)

    def roll_back(self) -> None:
        """Restores the containers and the objects' attributes. The engine restores the tensors."""
        for container, items in self.log.contents():
            refill(container, items)

    def holds_value(self, value: Any) -> bool:
        if isinstance(value, Tensor | np.ndarray):
            return self.log.holds(value)
        if plain_values.is_variable(value):
            return self.log.holds(vars(value))
        if not plain_values.is_container(value):
            return not plain_values.is_generator(value)
        items = value.values() if isinstance(value, dict) else value
        return (type(value) is tuple or self.log.holds(value)) and all(map(self.holds_value, items))

    def holds_entry(self, scope: Scope, key: Any) -> bool:
        owner = scope.owner
        if isinstance(owner, FunctionType):
            cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
            return self.log.holds(cells.get(key, owner.__globals__))
        if owner is None:  # It is one of the script's scopes, or a tuple.
            return True
        is_container = plain_values.is_container(owner)
        return self.log.holds(owner if is_container else getattr(owner, "__dict__", None))

    def check(self, state: StateTracker, restored: Collection[int] = ()) -> None:
        """Raises an error unless all that has changed has been rolled back.

        The caller has seen to the objects whose ids are in `restored`.
        """
        for location, scope, value in state.changed():
            is_held = (
                has_state_dict(scope.owner) or id(value) in restored or self.holds_value(value)
            )
            if not (is_held and self.holds_entry(scope, location[1])):
                raise cannot_undo(name_of(*location))
        for location, _, value, _ in state.entries():
            if any(True for _ in plain_values.sharded_tensors(value)):
                raise UserCodeError(f"the other workers had rows of {name_of(*location)}")
