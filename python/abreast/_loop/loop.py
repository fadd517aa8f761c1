"""Defines abreast.Loop."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast._data import input_types
from abreast._distributed import single_writer
from abreast._loop import batch_shares, example_batch
from abreast._loop.base import BaseLoop, length_of, plain
from abreast._loop.data_pass import DataPass
from abreast._loop.sharded_batch import ShardedBatch
from abreast._native import engine
from abreast._script import introspection
from abreast._sharding import tensors as sharded_tensors
from abreast._torch import losses
from abreast._utils import amp, nested, rng
from abreast.errors import InputError, UserCodeError

Batch = TypeVar("Batch")


class Loop(BaseLoop):
    """Runs your own training loop on all devices, with checkpoints and the watchdog.

        loop = abreast.Loop(model, optimizer, out="run")
        for epoch in loop.epochs(10):
            for x, y in loop.batches(loader):
                optimizer.zero_grad()
                loss_function(model(x), y).backward()
                optimizer.step()
        loop.finish()

    Unless abreast.start() has been called, making one does that, with these options. `keep` are
    dictionaries, or objects with a state_dict(), that checkpoints are to hold as well.
    """

    def epochs(self, count: int) -> Iterator[int]:
        """Yields range(count), without the epochs that a resumed checkpoint has completed."""
        target = self._state.target
        if target.epoch > count:
            raise InputError(
                f"the run has had {target.epoch} epochs already, and this loop asks for {count}"
            )
        self._resume()
        self._state.restore()
        self._progress.epoch, self._progress.passes = target.epoch, target.first_pass
        if target.epoch_generators and self._state.stored is not None:
            self._state.set_generators(target.epoch_generators)
        if target.is_final and target.first_pass == target.passes:
            self._state.stored = None  # No part of an epoch is left to replay.
        while self._progress.epoch < count:
            self._progress.first_pass = self._progress.passes
            self._progress.epoch_generators = self._state.generators()
            yield self._progress.epoch
            self._end_pass()
            self._progress.epoch += 1
        self._progress.first_pass = self._progress.passes

    def batches(self, batches: Iterable[Batch], *, training: bool = True) -> Iterator[Batch]:
        """Yields the batches of one pass. Each is whole to the script, wherever its rows lie.

        A resumed pass skips the completed ones. A pass with training=False takes no steps.
        """
        if not training:
            return DataPass(self._evaluation_batches(batches), lambda: 0, batches)
        return DataPass(self._training_batches(batches), lambda: self._progress.batches, batches)

    def step(self, loss: Callable[..., Any], x: Any, y: Any = None) -> Tensor:
        """Steps the optimizer on loss(model(x), y), under any plan, and returns that loss."""
        if not self._is_in_pass or self._makes_step_call is False:
            raise UserCodeError("loop.step() belongs inside `for ... in loop.batches(...)`")
        if amp.autocast_type(self.device.type) == torch.float16:
            raise InputError(
                "float16 needs its loss scaled, and torch.autocast around loop.step() scales none",
                'give Loop precision="fp16" in its place, or use bfloat16',
            )
        if self._makes_step_call is None:
            self._makes_step_call = True
            self._until_known.close()
            sharded_tensors.gather_all()
        inputs, labels = self._flatten(x, y)
        self._model.weights.restore_storage()
        with self._in_engine():
            if (loop := self._engine) is None:
                example = nested.map_batch(
                    lambda t: plain(nested.as_tensor(t))[:2].cpu().clone(), [x, y]
                )
                self._progress.example = example_batch.to_plain(example)
                self._progress.batch_size = len(inputs[0])
                loop = self._plan(loss, example)
            if self._requires_grad != [w.tensor.requires_grad for w in self._model.weights.stored]:
                raise InputError(
                    "a parameter was frozen or unfrozen after the first step, which the "
                    "plan cannot follow",
                    "set its group's learning rate to 0 instead, or call loss.backward() yourself",
                )
            inputs = self._model.cast_inputs(inputs)
            self._marks.has_updated = True
            return loop.step(losses.wrap_loss(self._model, loss), inputs, labels)

    def predict(self, x: Any) -> Any:
        """Returns model(x) in evaluation mode, under any plan.

        Every worker passes the whole batch, and receives the whole output.
        """
        if self._manual_step:
            raise UserCodeError(
                "loop.predict() is for a loop that calls loop.step()", "call the model itself"
            )
        if self._engine is None:
            self._model.move_to(self.device)
            inputs = [tensor.to(self.device) for tensor in self._flatten(x, None)[0]]
            with rng.fork_torch(), torch.no_grad():
                call = functools.partial(self._model.call, training=False)
                return input_types.run_with_casts(call, inputs)[1]
        with self._in_engine(), self._model.weights.copied_to_engine():
            return self._model.outputs.nest(
                self._engine.predict(self._model.cast_inputs(list(map(plain, nested.tensors(x)))))
            )

    def shares(self, batches: Iterable[Batch], *, training: bool = True) -> Iterator[Batch]:
        """With training=False, yields only this worker's samples of each batch, as plain tensors.

        It then skips any batch in which the worker has none. In training it is batches().
        """
        if not training:
            return DataPass(self._evaluation_shares(batches), lambda: 0, batches)
        if self._makes_step_call:
            raise UserCodeError("a loop uses either loop.step() or loop.shares() to train")
        self._makes_step_call = False
        return self.batches(batches)

    def backward(self, loss: Any, *, retain_graph: bool = False) -> float:
        """Does loss.backward(), and returns the loss as it was before any GradScaler scaled it.

        The loss may also have a row for each sample, or be a pair of a total and a count.
        """
        if self._batch is None or self._makes_step_call:
            raise UserCodeError("loop.backward() belongs inside `for ... in loop.batches(...)`")
        step, size = self._begin_manual_step(), sum(self._batch.shares)
        loss, scaler = amp.unscaled(loss)
        value, count = losses.parse_loss(loss)
        total = engine.reduce_score(value, count, size)
        step.add_loss(total if count is None else value, count)
        self._is_loss_counted = True
        try:
            if total.requires_grad:
                torch.autograd.backward(
                    scaler.scale(total) if scaler else total, retain_graph=retain_graph
                )
        finally:
            self._is_loss_counted = False
        return total.item()

    def finish(self) -> dict[str, Any]:
        """Saves the model and returns the report.

        Only one worker returns, so the rest of the script runs once, and its model has all the
        trained weights. A script that simply ends is finished automatically.
        """
        return self._finish(script_goes_on=True)

    @contextmanager
    def _in_engine(self) -> Iterator[None]:
        """Limits the script's autocast to its model and loss, and preserves PyTorch's RNG state."""
        self._model.autocast_type = amp.autocast_type(self.device.type)
        with rng.fork_torch(), torch.autocast(self.device.type, enabled=False):
            yield

    def _iterate(self, batches: Any, begin: Callable[[int], Iterator[Any]]) -> Iterator[Any]:
        if self._report is not None:
            raise UserCodeError("the loop has finished")
        self._end_pass()
        self._resume()
        state, progress = self._state, self._progress
        if progress.passes < state.target.passes:
            progress.passes += 1
            return
        state.begin_pass(batches)
        self._length = length_of(batches)
        self._is_in_pass = True
        if self._engine:
            self._engine.begin_epoch(progress.passes + 1, progress.batches, self._length)
        for item in begin(progress.batches):
            state.reach_batch()
            yield item
            self._end_step(is_whole=True)
        state.reach_batch()
        self._end_pass()

    def _training_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        def load(skipped: int) -> Iterator[ShardedBatch]:
            # This only spares the first batch its way to the devices and back.
            statement = introspection.TrainingLoop.current()
            self._marks.begin_pass(statement)
            if self._makes_step_call is None and statement and statement.makes_step_call():
                self._makes_step_call = True
            loader = self._loader()
            loader.before_batch = self._state.before_batch
            return loader.load(batches, skipped)

        for loaded in self._iterate(batches, load):
            if self._makes_step_call:
                if self._engine:
                    self._engine.save_if_due()
                yield loaded.batch
                continue
            self._batch = loaded
            # A script may drop this iterator at any time, even after it has begun another pass.
            with ExitStack() as self._during_step:
                self._enter_own_step(self._during_step)
                yield loaded.batch

    def _evaluation_shares(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        if self._engine is None:
            self._model.move_to(self.device)
        if self._model.is_pooled:
            raise InputError(
                "the model's weights are sharded, so the workers cannot each run it on their own",
                "validate with loop.batches(loader, training=False)",
            )
        with single_writer.writer.validating() as begin_batch:
            for number, size, share in batch_shares.shares_of(batches):
                begin_batch(number, size)
                with engine.UndividedScope():
                    yield batch_shares.on_device(share, self.device)
