"""Keras-style callbacks. They run in the user's own process, while the workers wait.

Before each hook the user's model is brought up to date. What the hook has changed then goes back.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from abreast._native import engine
from abreast._optimizers import from_bytes, to_bytes
from abreast._state import State
from abreast._trainee import Trainee, stored_bytes
from abreast.errors import InputError, UserCodeError

EACH_STEP = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
NEVER = [
    f"on_{task}_{hook}"
    for task in ("test", "predict")
    for hook in ("begin", "end", "batch_begin", "batch_end")
]
# Keras' own, whose hooks for batches leave the model alone.
ONLOOKERS = ("ProgbarLogger", "TensorBoard", "TerminateOnNaN")


def defines(callback: Any, hook: str) -> bool:
    """Not counting the empty one of Keras' base class."""
    method = getattr(callback, hook, None)
    return method is not None and not getattr(method, "__qualname__", "").startswith("Callback.")


def is_kerass(callback: Any, *names: str) -> bool:
    kind = type(callback)
    return kind.__module__.startswith("keras") and (not names or kind.__name__ in names)


def needs_steps(callback: Any) -> bool:
    # Keras' own have those hooks for options that are seldom set.
    frequency = getattr(callback, "save_freq", getattr(callback, "update_freq", None))
    return frequency != "epoch" and any(defines(callback, hook) for hook in EACH_STEP)


def steps_without_weights(callback: Any) -> int:
    """For which its hooks need only the scores."""
    if not needs_steps(callback) or is_kerass(callback, *ONLOOKERS):
        return sys.maxsize // 2
    if is_kerass(callback, "ModelCheckpoint"):
        return int(callback.save_freq - callback._batches_seen_since_last_saving - 1)
    return 0


class Callbacks:
    def __init__(self, callbacks: Sequence[Any], trainee: Trainee, draft: Path, out: Path) -> None:
        self.callbacks = callbacks
        self.trainee = trainee
        self.draft = draft
        self.out = out
        self.model: Any = trainee.for_callbacks() if callbacks else None
        saves = any(type(callback).__name__ == "ModelCheckpoint" for callback in callbacks)
        if saves and not hasattr(self.model, "save_weights"):
            raise InputError("ModelCheckpoint saves only Keras models", "give out= and keep_best=")
        for callback in (x for x in callbacks if not is_kerass(x)):
            for hook in (hook for hook in NEVER if defines(callback, hook)):
                raise InputError(
                    f"{type(callback).__name__}.{hook} would never be called",
                    "validation's scores come to on_epoch_end",
                )
        self.error: BaseException | None = None
        self.logs: dict[str, float] = {}
        self.has_ended = False
        self.state = State(self.roots, lambda: {id(self.model), *trainee.ids()})
        self.rewind: Callable[[], None] | None = None  # to just after on_train_begin
        self.reviewed_step = 0
        self.has_set_rate = False

    def roots(self) -> dict[str, Any]:
        """By class, so that one may be added or left out when a run goes on."""
        named: dict[str, Any] = {}
        for callback in self.callbacks:
            name = type(callback).__name__
            while name in named:
                name += "'"
            named[name] = callback
        return named | self.trainee.built_in_optimizer()

    def reviews(self) -> engine.Reviews:
        if any(map(needs_steps, self.callbacks)):
            return engine.Reviews.each_step
        return engine.Reviews.each_epoch if self.callbacks else engine.Reviews.when_stopped

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            method = getattr(callback, hook, None) or getattr(
                callback, hook.replace("train_batch", "batch"), None
            )
            if method:
                method(*arguments)

    def begin_training(self, review: engine.Review) -> None:
        """A restart takes the callbacks back with the workers, and the steps are done again."""
        self.model.stop_training, self.reviewed_step = False, 0
        if self.rewind:
            self.rewind()
        if self.rewind and review.step > 0:
            return
        for callback in self.callbacks:
            if hasattr(callback, "set_model"):
                callback.set_model(self.model)
            else:
                callback.model = self.model
        epochs = -(-review.last_step // review.steps_per_epoch)
        self.call("set_params", {"epochs": epochs, "steps": review.steps_per_epoch, "verbose": 0})
        self.call("on_train_begin", {})
        self.rewind = self.state.begin().snapshot()

    def resume(self, review: engine.Review) -> None:
        """The checkpoint has all that the hooks of earlier steps did to the model."""
        self.begin_training(review)
        self.call("on_epoch_begin", (review.step - 1) // review.steps_per_epoch, {})
        self.trainee.load_draft(self.draft, review.objects)
        if not (data := stored_bytes(self.out, "own/callbacks", review.step)):
            return
        stored = from_bytes(data)
        kept = {x: y for x, y in stored["changes"].items() if x[0].split(".")[0] in self.roots()}
        self.state.restore(kept, "a callback")
        self.reviewed_step, self.has_set_rate = stored["reviewed_step"], stored["rate"] is not None
        self.trainee.rate = stored["rate"] if self.has_set_rate else review.learning_rate

    def save(self) -> engine.Reply:
        stored = {
            "changes": self.state.changes(),
            "reviewed_step": self.reviewed_step,
            "rate": self.trainee.rate if self.has_set_rate else None,
        }
        reply = engine.Reply()
        reply.file_bytes = self.draft.write_bytes(to_bytes(stored))
        return reply

    def run_hooks(self, review: engine.Review) -> None:
        length = review.steps_per_epoch
        epoch, done = divmod(review.step, length)
        if review.kind == "end":
            self.call("on_train_end", self.logs)
            self.has_ended = True
            return
        self.logs = dict(review.scores)
        if review.kind == "begin":
            self.begin_training(review)
        elif review.kind == "epoch":
            self.call("on_epoch_end", (review.step - 1) // length, self.logs)
        elif review.step > self.reviewed_step:
            self.call("on_train_batch_end", (review.step - 1) % length, self.logs)
            # A rerun asks again whether to stop, since the user may have changed that.
            self.reviewed_step = review.step - self.model.stop_training
        else:
            return
        is_at_end = review.step == review.last_step or (review.kind == "step" and done == 0)
        if self.model.stop_training or is_at_end:
            return
        if review.kind != "step":
            self.call("on_epoch_begin", epoch, {})
        if self.reviews() == engine.Reviews.each_step:
            self.call("on_train_batch_begin", done, {})

    def answer(self, review: engine.Review) -> engine.Reply:
        trainee, reply = self.trainee, engine.Reply()
        if review.has_weights:
            trainee.load_draft(self.draft, review.objects)
        if review.kind == "stopped":
            return reply
        trainee.rate = review.learning_rate
        rate = trainee.rate
        if review.kind == "begin":
            trainee.forget_optimizer_changes()
        if review.kind == "begin" and review.step > 0:
            self.resume(review)
        elif review.has_weights:
            with trainee.sending_changes(reply, self.draft):
                self.run_hooks(review)
        else:
            self.run_hooks(review)
        if trainee.rate != rate:
            reply.learning_rate, self.has_set_rate = trainee.rate, True
        reply.optimizer = trainee.optimizer_changes()
        reply.stops = bool(self.model.stop_training) and review.kind != "end"
        reply.weights_step = (
            self.reviewed_step + 1 + min(map(steps_without_weights, self.callbacks))
        )
        return reply

    def review(self, review: engine.Review) -> engine.Reply:
        try:
            return self.save() if review.kind == "checkpoint" else self.answer(review)
        except BaseException as error:
            self.error = error
            raise UserCodeError(f"a callback failed: {error!r}") from None
