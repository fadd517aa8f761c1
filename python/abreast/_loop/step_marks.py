"""Lets a loop's replica save the state that it had at the end of its last step, after a fault."""

from types import FrameType
from typing import Any

from abreast._loop.state import LoopState
from abreast._native import engine
from abreast._script import introspection, iterators
from abreast._state.tracker import StateTracker
from abreast._state.undo_log import UndoLog, cannot_undo
from abreast.errors import UserCodeError


class StepMarks:
    def __init__(self, state: LoopState, model: Any) -> None:
        self.state = state
        self.optimizers = state.optimizers
        self.model = model
        self.undo = UndoLog()
        self.others: list[Any] = []  # These are undone too, though no variable may lead to them.
        self.roots: list[Any] = []
        # It is None unless the source of the loop is at hand.
        self.rebound: frozenset[str] | None = None
        self.has_updated = False
        # Whether the first backward pass since the mark found no gradients. It is None before that.
        self.began_without_gradients: bool | None = None
        # These are of the mark.
        self.progress: dict[str, Any] = {}
        self.namespaces: dict[str, tuple[dict[str, Any], FrameType | None]] = {}
        self.positions: dict[int, iterators.Position] = {}

    def for_engine(self) -> engine.Rewinder:
        return self.undo.for_engine(self.record, self.rewind)

    def begin_pass(self, loop: introspection.TrainingLoop | None) -> None:
        self.rebound = loop.rebound_names() if loop else None

    def has_no_gradients(self) -> bool:
        return all(tensor.grad is None for tensor in self.optimizers.known)

    def before_backward(self) -> None:
        if self.began_without_gradients is None:
            self.began_without_gradients = self.has_no_gradients()

    def is_due(self) -> bool:
        """Returns False while gradients accumulate, since the next backward pass changes those."""
        return self.rebound is not None and (self.has_updated or self.has_no_gradients())

    def record(self) -> None:
        state = self.state
        if not self.roots:
            holders = [*state.stateful_objects().values(), *state.scalers()]
            self.roots = [self.model, *self.optimizers.optimizers, *holders, *self.others]
        self.has_updated, self.began_without_gradients = False, None
        state.progress.batch_generators, state.has_batch_generators = state.generators(), True
        self.progress = vars(state.progress) | {"is_before_batch": True}
        self.namespaces = introspection.namespaces()
        scopes = [variables for variables, _ in self.namespaces.values()]
        self.undo.record(self.roots, scopes, self.rebound or frozenset())
        for variables, frame in self.namespaces.values():
            if frame is not None:
                variables.clear()  # The log has them, and this copy must keep no batch alive.
        self.positions = {
            id(x): iterators.position(x)
            for x in self.undo.log.iterators()
            if not iterators.belongs_to_loop(x)
        }

    def position_of(self, iterator: Any) -> iterators.Position:
        if id(iterator) not in self.positions:
            raise cannot_undo(f"a {type(iterator).__name__}")
        return self.positions[id(iterator)]

    def rewind(self) -> None:
        """Undoes all since the mark, and serializes the state. The script cannot go on after it."""
        state = self.state
        if self.began_without_gradients is False:
            raise UserCodeError("the backward pass had added to earlier gradients")
        self.optimizers.saves_gradients &= self.began_without_gradients is None
        self.undo.roll_back()
        introspection.pinned_namespaces = self.namespaces
        vars(state.progress).update(self.progress)
        state.set_generators(state.progress.batch_generators)
        self.undo.check(state.script.state, set(map(id, state.script.generators.values())))
        holders = state.stateful_objects() | {"the GradScaler": tuple(state.scalers())}
        self.undo.check(StateTracker(lambda: holders, self.hidden_from_holders))
        state.serialize(state.script.save_alone(self.position_of))

    def hidden_from_holders(self) -> set[int]:
        """Returns the ids of what the script's own check has covered."""
        hidden = {*self.state.script.hidden(), *map(id, self.state.script.roots.values())}
        return hidden - set(map(id, self.state.keep))
