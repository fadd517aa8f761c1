"""Keras-style callbacks. They run in the user's own process, while the workers wait."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abreast._native import engine
from abreast._trainee import Trainee
from abreast.errors import InputError, UserCodeError

EACH_STEP = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
NEVER = [
    f"on_{task}_{hook}"
    for task in ("test", "predict")
    for hook in ("begin", "end", "batch_begin", "batch_end")
]


def defines(callback: Any, hook: str) -> bool:
    """Not counting the empty one of Keras' base class."""
    method = getattr(callback, hook, None)
    return method is not None and not getattr(method, "__qualname__", "").startswith("Callback.")


class Callbacks:
    def __init__(self, callbacks: Sequence[Any], trainee: Trainee, draft: Path) -> None:
        self.callbacks = callbacks
        self.trainee = trainee
        self.draft = draft
        self.model: Any = trainee.for_callbacks() if callbacks else None
        saves = any(type(callback).__name__ == "ModelCheckpoint" for callback in callbacks)
        if saves and not hasattr(self.model, "save_weights"):
            raise InputError("ModelCheckpoint saves only Keras models", "give out= and keep_best=")
        self.error: BaseException | None = None
        self.logs: dict[str, float] = {}
        self.has_begun = False
        self.answers: dict[
            tuple[int, bool], tuple[bool, float | None]
        ] = {}  # by step, and epoch's end
        for callback in callbacks:
            is_keras = type(callback).__module__.startswith("keras")
            for hook in [] if is_keras else [hook for hook in NEVER if defines(callback, hook)]:
                raise InputError(
                    f"{type(callback).__name__}.{hook} would never be called",
                    "validation's scores come to on_epoch_end",
                )

    def reviews(self) -> engine.Reviews:
        # Keras' own have those hooks for options that are seldom set.
        def needs_steps(callback: Any) -> bool:
            frequency = getattr(callback, "save_freq", getattr(callback, "update_freq", None))
            return frequency != "epoch" and any(defines(callback, hook) for hook in EACH_STEP)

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

    def begin(self, review: engine.Review) -> None:
        self.has_begun = True
        self.model.stop_training = False
        epochs = -(-review.last_step // review.steps_per_epoch)
        for callback in self.callbacks:
            if hasattr(callback, "set_model"):
                callback.set_model(self.model)
            else:
                callback.model = self.model
        self.call("set_params", {"epochs": epochs, "steps": review.steps_per_epoch, "verbose": 0})
        self.call("on_train_begin", {})

    def weight_sums(self) -> list[str]:
        return [repr(float(weight.sum())) for weight in self.model.get_weights()]

    def end_epoch(self, epoch: int) -> None:
        before = self.weight_sums()
        self.call("on_epoch_end", epoch, self.logs)
        if not self.model.stop_training and self.weight_sums() != before:
            raise InputError(
                "a callback changed the model's weights, which the workers would not see",
                "change them in a custom loop, or between two calls of fit()",
            )

    def run_hooks(self, review: engine.Review) -> None:
        length = review.steps_per_epoch
        epoch, done = divmod(review.step, length)
        self.logs = dict(review.scores)
        if review.kind == "begin":
            self.begin(review)
        elif review.kind == "step":
            self.call("on_train_batch_end", (review.step - 1) % length, self.logs)
        else:
            self.end_epoch((review.step - 1) // length)
        if (
            self.model.stop_training
            or review.step == review.last_step
            or (review.kind == "step" and done == 0)
        ):
            return
        if review.kind != "step":
            self.call("on_epoch_begin", epoch, {})
        if self.reviews() == engine.Reviews.each_step:
            self.call("on_train_batch_begin", done, {})

    def answer(self, review: engine.Review) -> tuple[bool, float | None]:
        optimizer = getattr(self.model, "optimizer", None)
        has_rate = optimizer is not None and not callable(getattr(optimizer, "_learning_rate", 0))
        if optimizer is not None and has_rate:
            optimizer.learning_rate = review.learning_rate
        rate = float(optimizer.learning_rate) if optimizer is not None and has_rate else None
        self.run_hooks(review)
        wanted = float(optimizer.learning_rate) if optimizer is not None and has_rate else None
        return bool(self.model.stop_training), None if wanted == rate else wanted

    def review(self, review: engine.Review) -> engine.Reply:
        """After a restart the workers ask again what has been answered, and no hook runs twice."""
        try:
            if review.kind == "begin" and self.has_begun:
                rates = [
                    rate
                    for key, (_, rate) in self.answers.items()
                    if key[0] <= review.step and rate is not None
                ]
                return engine.Reply(False, rates[-1] if rates else None)
            if review.kind in ("epoch", "stopped"):
                self.trainee.load_draft(self.draft)
            if review.kind == "stopped":
                return engine.Reply(False, None)
            key = (review.step, review.kind == "epoch") if review.kind != "begin" else (-1, False)
            if key not in self.answers:
                self.answers[key] = self.answer(review)
            return engine.Reply(*self.answers[key])
        except BaseException as error:
            self.error = error
            raise UserCodeError(f"a callback failed: {error!r}") from None

    def end(self) -> None:
        if self.has_begun:
            self.call("on_train_end", self.logs)
