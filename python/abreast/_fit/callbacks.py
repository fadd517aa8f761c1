"""Runs Keras-style callbacks in the user's process, while the workers wait.

The user's model is brought up to date before each hook, and whatever the hook changes is sent back
to the workers.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from abreast._model.adapter import ModelAdapter
from abreast._native import engine
from abreast._state.serialization import from_bytes, to_bytes
from abreast._state.tracker import StateTracker
from abreast.errors import InputError, UserCodeError

STEP_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
UNSUPPORTED_HOOKS = [
    f"on_{task}_{hook}"
    for task in ("test", "predict")
    for hook in ("begin", "end", "batch_begin", "batch_end")
]
# The batch hooks of these Keras callbacks do not change the model.
READ_ONLY = ("ProgbarLogger", "TensorBoard", "TerminateOnNaN")


def defines(callback: Any, hook: str) -> bool:
    """Returns whether the callback has this hook, other than the empty one of Keras' Callback."""
    method = getattr(callback, hook, None)
    return method is not None and not getattr(method, "__qualname__", "").startswith("Callback.")


def is_from_keras(callback: Any, *names: str) -> bool:
    kind = type(callback)
    return kind.__module__.startswith("keras") and (not names or kind.__name__ in names)


def needs_steps(callback: Any) -> bool:
    # Keras' own callbacks define batch hooks for options that are seldom set.
    frequency = getattr(callback, "save_freq", getattr(callback, "update_freq", None))
    return frequency != "epoch" and any(defines(callback, hook) for hook in STEP_HOOKS)


def steps_without_weights(callback: Any) -> int:
    """Returns for how many more steps the callback's hooks need only the scores."""
    if not needs_steps(callback) or is_from_keras(callback, *READ_ONLY):
        return sys.maxsize // 2
    if is_from_keras(callback, "ModelCheckpoint"):
        return int(callback.save_freq - callback._batches_seen_since_last_saving - 1)
    return 0


class CallbackRunner:
    def __init__(
        self, callbacks: Sequence[Any], adapter: ModelAdapter, staging: Path, initial_epoch: int
    ) -> None:
        self.callbacks = callbacks
        self.initial_epoch = initial_epoch
        self.adapter = adapter
        self.staging = staging
        self.model: Any = adapter.for_callbacks() if callbacks else None
        saves = any(type(callback).__name__ == "ModelCheckpoint" for callback in callbacks)
        if saves and not hasattr(self.model, "save_weights"):
            raise InputError("ModelCheckpoint saves only Keras models", "give out= and keep_best=")
        for callback in (x for x in callbacks if not is_from_keras(x)):
            for hook in (hook for hook in UNSUPPORTED_HOOKS if defines(callback, hook)):
                raise InputError(
                    f"{type(callback).__name__}.{hook} would never be called",
                    "validation's scores come to on_epoch_end",
                )
        self.error: BaseException | None = None
        self.logs: dict[str, float] = {}
        self.has_ended = False
        self.state = StateTracker(self.roots, lambda: {id(self.model), *adapter.ids()})
        # It restores the callbacks' state to just after on_train_begin.
        self.rewind: Callable[[], None] | None = None
        self.last_hooked_step = 0
        self.has_set_rate = False

    def roots(self) -> dict[str, Any]:
        """Names the callbacks by class, so that one may be added or removed when a run resumes."""
        named: dict[str, Any] = {}
        for callback in self.callbacks:
            name = type(callback).__name__
            while name in named:
                name += "'"
            named[name] = callback
        return named | self.adapter.built_in_optimizer()

    def level(self) -> engine.CallbackLevel:
        if any(map(needs_steps, self.callbacks)):
            return engine.CallbackLevel.each_step
        return (
            engine.CallbackLevel.each_epoch if self.callbacks else engine.CallbackLevel.when_stopped
        )

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            method = getattr(callback, hook, None) or getattr(
                callback, hook.replace("train_batch", "batch"), None
            )
            if method:
                method(*arguments)

    def epoch_of(self, step: int, request: engine.CallbackRequest) -> int:
        """Steps count from 1, and Keras' epochs from 0."""
        return self.initial_epoch + (step - 1) // request.steps_per_epoch

    def begin_training(self, request: engine.CallbackRequest) -> None:
        """Calls on_train_begin, or after a restart rolls the callbacks back as the workers were."""
        self.model.stop_training, self.last_hooked_step = False, 0
        if self.rewind:
            self.rewind()
        if self.rewind and request.step > 0:
            return
        for callback in self.callbacks:
            if hasattr(callback, "set_model"):
                callback.set_model(self.model)
            else:
                callback.model = self.model
        epochs = self.epoch_of(request.last_step, request) + 1
        self.call("set_params", {"epochs": epochs, "steps": request.steps_per_epoch, "verbose": 0})
        self.call("on_train_begin", {})
        self.rewind = self.state.begin().snapshot()

    def resume(self, request: engine.CallbackRequest) -> None:
        """Restores the callbacks from a checkpoint, which has all that earlier hooks changed."""
        self.begin_training(request)
        self.call("on_epoch_begin", self.epoch_of(request.step, request), {})
        self.adapter.load_staged(self.staging, request.objects)
        if not request.callbacks:
            return
        stored = from_bytes(request.callbacks)
        kept = {x: y for x, y in stored["changes"].items() if x[0].split(".")[0] in self.roots()}
        self.state.restore(kept, "a callback")
        self.last_hooked_step, self.has_set_rate = (
            stored["reviewed_step"],
            stored["rate"] is not None,
        )
        self.adapter.rate = stored["rate"] if self.has_set_rate else request.learning_rate

    def save(self) -> engine.CallbackReply:
        stored = {
            "changes": self.state.changes(),
            "reviewed_step": self.last_hooked_step,
            "rate": self.adapter.rate if self.has_set_rate else None,
        }
        reply = engine.CallbackReply()
        reply.file_bytes = self.staging.write_bytes(to_bytes(stored))
        return reply

    def run_hooks(self, request: engine.CallbackRequest) -> None:
        length = request.steps_per_epoch
        done = request.step % length
        if request.kind == "end":
            self.call("on_train_end", self.logs)
            self.has_ended = True
            return
        self.logs = dict(request.scores)
        if request.kind == "begin":
            self.begin_training(request)
        elif request.kind == "epoch":
            self.call("on_epoch_end", self.epoch_of(request.step, request), self.logs)
        elif request.step > self.last_hooked_step:
            self.call("on_train_batch_end", (request.step - 1) % length, self.logs)
            # A step that stopped training is shown to the hooks again in a rerun, since the user
            # may have changed the condition.
            self.last_hooked_step = request.step - self.model.stop_training
        else:
            return
        is_at_end = request.step == request.last_step or (request.kind == "step" and done == 0)
        if self.model.stop_training or is_at_end:
            return
        if request.kind != "step":
            self.call("on_epoch_begin", self.epoch_of(request.step + 1, request), {})
        if self.level() == engine.CallbackLevel.each_step:
            self.call("on_train_batch_begin", done, {})

    def answer(self, request: engine.CallbackRequest) -> engine.CallbackReply:
        adapter, reply = self.adapter, engine.CallbackReply()
        if request.has_weights:
            adapter.load_staged(self.staging, request.objects)
        if request.kind == "stopped":
            return reply
        adapter.rate = request.learning_rate
        rate = adapter.rate
        if request.kind == "begin":
            adapter.forget_optimizer_changes()
        if request.kind == "begin" and request.step > 0:
            self.resume(request)
        elif request.has_weights:
            with adapter.sending_changes(reply, self.staging):
                self.run_hooks(request)
        else:
            self.run_hooks(request)
        if adapter.rate != rate:
            reply.learning_rate, self.has_set_rate = adapter.rate, True
        reply.optimizer = adapter.optimizer_changes()
        reply.stops = bool(self.model.stop_training) and request.kind != "end"
        reply.weights_step = (
            self.last_hooked_step + 1 + min(map(steps_without_weights, self.callbacks))
        )
        return reply

    def handle(self, request: engine.CallbackRequest) -> engine.CallbackReply:
        try:
            return self.save() if request.kind == "checkpoint" else self.answer(request)
        except BaseException as error:
            self.error = error
            raise UserCodeError(f"a callback failed: {error!r}") from None
