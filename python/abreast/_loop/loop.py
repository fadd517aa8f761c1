"""Defines abreast.Loop."""

import atexit
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast._data import input_types
from abreast._data.datasets import BatchSpec
from abreast._distributed import launch, single_writer
from abreast._keras.records import PORTING
from abreast._loop import batch_shares, example_batch
from abreast._loop.data_pass import DataPass
from abreast._loop.state import LoopState
from abreast._model import placement
from abreast._model.weights import is_keras
from abreast._native import engine
from abreast._script import introspection
from abreast._state import identity
from abreast._torch import losses, state_dict
from abreast._torch.identity import describe_module
from abreast._torch.meta_init import Init
from abreast._torch.model_spec import model_spec
from abreast._torch.optimizers import Optimizers
from abreast._torch.outputs import tensors_in
from abreast._torch.runner import ModuleRunner
from abreast._utils import amp, nested, rng
from abreast.errors import InputError, UserCodeError

Batch = TypeVar("Batch")

USE_THE_STEP_CALL = """a loop that runs the model itself needs all of it on each device. \
The step call can split it:
  - for x, y in loop.shares(loader):
  -     optimizer.zero_grad()
  -     loop.backward(loss_function(model(x), y))
  -     optimizer.step()
  + for x, y in loop.batches(loader):
  +     loss = loop.step(loss_function, x, y)"""


def any_loss(output: Any, *_: Any) -> Tensor:
    """A placeholder loss for planning a resumed run, before the script supplies the real one."""
    return torch.stack([x.float().mean() for x in tensors_in(output)]).mean()


def runner_for(model: torch.nn.Module, init: Init | None) -> ModuleRunner:
    if is_keras(model):
        from abreast._loop.keras_runner import KerasRunner  # Importing this loads Keras.

        return KerasRunner(model, BatchSpec(), init)
    return ModuleRunner(model, BatchSpec(), init)


class Loop:
    """Runs your own training loop on all devices, with checkpoints and the watchdog.

        loop = abreast.Loop(model, optimizer, out="run")
        for epoch in loop.epochs(10):
            for x, y in loop.batches(loader):
                loss = loop.step(loss_function, x, y)
        loop.finish()

    Unless abreast.start() has been called, making one does that, with these options. `keep` are
    dictionaries, or objects with a state_dict(), that checkpoints are to hold as well.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        keep: Sequence[Any] = (),
        init: Init | None = None,
        **options: Any,
    ) -> None:
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not isinstance(model, torch.nn.Module) or not all(
            isinstance(x, torch.optim.Optimizer) for x in optimizers
        ):
            raise InputError(
                "a custom loop needs a torch.nn.Module, or a Keras model on the torch back end, "
                "and a torch.optim optimizer. A GradientTape loop is TensorFlow's own",
                PORTING,
            )
        launch.start(**options)
        related = {f"optimizer{index or ''}": x for index, x in enumerate(optimizers)}
        details = identity.RunDetails()
        if engine.was_given("out"):
            details = describe_module(model, related, launch.is_seeded)
        self._model = runner_for(model, init)
        self._optimizers = Optimizers(optimizers, self._model.weights)
        self._model.after_binding = self._optimizers.rebind_parameters
        self._model.related, self._model.settings = related, self._optimizers.settings
        self._state = LoopState(self._optimizers, keep, details)
        self._progress = self._state.progress
        self._engine: engine.Loop | None = None
        self._manual_step: engine.ManualStep | None = None
        # This is the share of the manual step that is in progress.
        self._share: batch_shares.Share | None = None
        self._length = 0  # This is the length of the current pass, or 0 if it is unknown.
        self._is_in_pass = self._is_in_backward = False
        self._requires_grad: list[bool] = []
        self._report: dict[str, Any] | None = None
        self._until_finish = ExitStack()
        self._main_frame = next(iter(introspection.frames()), None)
        atexit.register(self._finish_at_exit)
        if not self._model.is_meta:
            try:
                self._model.move_to(self.device)
            except torch.OutOfMemoryError:  # Loop.step() may still be able to split the model.
                self._model.move_to_host()

    @property
    def device(self) -> torch.device:
        """The device that this worker runs on."""
        return self._model.device

    @property
    def steps(self) -> int:
        """The number of steps taken so far, including any before a restart."""
        return engine.steps()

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

    def batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the whole batches of one pass, for step().

        A resumed pass skips the completed ones.
        """
        return DataPass(self._whole_batches(batches), lambda: self._progress.batches, batches)

    def step(self, loss: Callable[..., Any], x: Any, y: Any = None) -> Tensor:
        """Steps the optimizer on loss(model(x), y), under any plan, and returns that loss."""
        if not self._is_in_pass or self._manual_step:
            raise UserCodeError("loop.step() belongs inside `for ... in loop.batches(...)`")
        if amp.autocast_type(self.device.type) == torch.float16:
            raise InputError(
                "float16 needs its loss scaled, and torch.autocast around loop.step() scales none",
                'give Loop precision="fp16" in its place, or use bfloat16',
            )
        inputs, labels = self._flatten(x, y)
        self._model.weights.restore_storage()
        with self._in_engine():
            if (loop := self._engine) is None:
                example = nested.map_batch(lambda t: nested.as_tensor(t)[:2].cpu().clone(), [x, y])
                self._progress.example = example_batch.to_plain(example)
                self._progress.batch_size = len(inputs[0])
                loop = self._plan(loss, example)
            if self._requires_grad != [w.tensor.requires_grad for w in self._model.weights.stored]:
                raise InputError(
                    "a parameter was frozen or unfrozen after the first step, which the "
                    "plan cannot follow",
                    "set its group's learning rate to 0 instead, or use loop.shares()",
                )
            inputs = self._model.cast_inputs(inputs)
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
                self._engine.predict(self._model.cast_inputs(nested.tensors(x)))
            )

    def shares(self, batches: Iterable[Batch], *, training: bool = True) -> Iterator[Batch]:
        """Yields this worker's share of each batch of one pass, for a loop that runs the model
        itself.

        With training=False it only divides the batches, and skips any in which this worker has no
        samples.
        """
        if not training:
            return DataPass(self._evaluation_shares(batches), lambda: 0, batches)
        return DataPass(self._training_shares(batches), lambda: self._progress.batches, batches)

    def backward(self, loss: Any, *, retain_graph: bool = False) -> float:
        """Replaces loss.backward(), so that .grad gets the whole batch's gradient.

        Returns the whole batch's loss.
        """
        if not (self._manual_step and self._share and self._is_in_pass):
            raise UserCodeError("loop.backward() belongs inside `for ... in loop.shares(...)`")
        samples = max(1, self._share.end - self._share.begin)
        loss, scaler = amp.unscaled(loss)
        scale = scaler.scale(torch.ones((), device=self.device)) if scaler else None
        self._is_in_backward = True
        try:
            return self._manual_step.backward(
                *losses.parse_loss(loss), samples, scale, retain_graph
            )
        finally:
            self._is_in_backward = False

    def finish(self) -> dict[str, Any]:
        """Saves the model and returns the report.

        Only one worker returns, so the rest of the script runs once, and its model has all the
        trained weights. A script that simply ends is finished automatically.
        """
        if self._report is None:
            text, weights = self._prepare_finish().finish()
            self._until_finish.close()
            self._model.weights.load(weights)
            if any(weight.tensor.device != self.device for weight in self._model.weights.stored):
                self._model.model.cpu()
            self._report = json.loads(text)
            placement.record_devices(self._model.layers, self._report)
        return self._report

    def _prepare_finish(self) -> engine.Loop:
        self._resume()
        self._end_pass()
        if self._engine is None:
            raise UserCodeError("the loop has taken no step")
        self._state.restore()
        self._state.record_generators()
        progress, generators = self._progress, self._state.generators()
        progress.epoch_generators, progress.loader, progress.is_final = generators, {}, True
        return self._engine

    def _finish_at_exit(self) -> None:
        """Finishes the loop at exit. The engine checks the exit status, which atexit cannot see."""
        try:
            if self._engine is None or self._report is not None:
                return
            if self._main_frame is None or introspection.has_returned(self._main_frame):
                self.finish()
            else:
                # A rerun from a final checkpoint would skip the rest of an unfinished pass.
                is_whole = not self._is_in_pass
                self._prepare_finish().finish_if_exit_is_clean(is_whole)
        except Exception as error:
            launch.fail(error)

    @contextmanager
    def _in_engine(self) -> Iterator[None]:
        """Limits the script's autocast to its model and loss, and preserves PyTorch's RNG state."""
        self._model.autocast_type = amp.autocast_type(self.device.type)
        with rng.fork_torch(), torch.autocast(self.device.type, enabled=False):
            yield

    def _flatten(self, x: Any, y: Any) -> tuple[list[Tensor], list[Tensor]]:
        batch_spec = self._model.batch_spec
        batch_spec.inputs, batch_spec.labels = nested.structure_of(x), nested.structure_of(y)
        return nested.tensors(x), nested.tensors(y)

    def _plan(self, loss: Callable[..., Any] | None, example: Any = None) -> engine.Loop:
        model, optimizers = self._model, self._optimizers
        self._state.check()
        inputs, labels = self._flatten(*example) if loss else (None, [])
        if loss is None:
            engine.set_memory_hint(USE_THE_STEP_CALL)
            if placed := placement.rules_for(model.layers):
                raise InputError(f"'{placed[0][0]}' is placed on {placed[0][1]}", USE_THE_STEP_CALL)
        model.related["loss"] = loss
        with rng.fork():
            self._engine = loop = engine.Loop(
                model_spec(model, inputs, optimizers.ids),
                optimizers.for_engine(lambda: model.gradients, lambda: self._state.data),
                optimizers.rate,
                self._progress.batch_size,
                losses.wrap_loss(model, loss) if loss else None,
                labels,
                self._state.prepare,
            )
        single_writer.writer.take_over()
        tensors = [weight.tensor for weight in model.weights.stored]
        self._requires_grad = [tensor.requires_grad for tensor in tensors]
        if loss is None:
            self._manual_step = engine.ManualStep(loop, tensors)
            optimizers.saves_gradients = True
            for tensor in (x for x in tensors if x.requires_grad):
                hook = tensor.register_post_accumulate_grad_hook(self._check_backward)  # type: ignore[no-untyped-call]
                self._until_finish.enter_context(hook)
        else:
            self._until_finish.enter_context(state_dict.gathered_state_dict(model.weights))
        loop.begin_epoch(self._progress.passes + 1, self._progress.batches, self._length)
        return loop

    def _resume(self) -> None:
        """After a restart, plans at once, so that the model has its weights before the script uses
        it.
        """
        if self._state.tracked_script is None:
            roots = {"model": self._model.model, **self._model.related}
            self._state.track_script(roots, self._model.hidden)
        if self._engine is None and self._state.stored is not None:
            target = self._state.target
            self._progress.example, self._progress.batch_size = target.example, target.batch_size
            example = example_batch.from_plain(target.example)
            self._plan(None if example is None else any_loss, example)
            # The script's variables are restored later, since it may still count through the
            # completed passes.
            self._state.restore(with_script=False)

    def _check_backward(self, _: Tensor) -> None:
        if not self._is_in_backward:
            raise UserCodeError(
                "loss.backward() would leave each device with gradients of its own",
                "call loop.backward(loss)",
            )

    def _end_step(self) -> None:
        single_writer.writer.stop_recording()
        if self._manual_step and self._share:
            self._share = None
            self._manual_step.end()

    def _end_pass(self) -> None:
        """Ends the current pass.

        A pass that was left early ends late, since this may be a collective.
        """
        self._end_step()
        self._model.weights.restore_storage()
        if self._is_in_pass:
            self._is_in_pass = False
            self._progress.passes, self._progress.batches = self._progress.passes + 1, 0
            if self._engine:
                self._engine.end_epoch()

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
            self._end_step()
            progress.batches += 1
        state.reach_batch()
        self._end_pass()

    def _whole_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in self._iterate(batches, lambda skipped: islice(batches, skipped, None)):
            if self._engine:
                self._engine.save_if_due()
            yield batch

    def _training_shares(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        def divide(size: int) -> tuple[int, int]:
            if self._engine is None:
                self._progress.batch_size = size
                self._plan(None)
            if self._manual_step is None:
                raise UserCodeError("a loop uses either loop.step() or loop.shares() to train")
            return self._manual_step.share_of(size)

        for share in self._iterate(
            batches, lambda skipped: batch_shares.shares_of(batches, skipped, divide)
        ):
            step: engine.ManualStep = self._manual_step  # type: ignore[assignment]
            seed = step.begin(share.size, share.begin, share.end, share.checksum)
            self._share, launch.runs_on_dummy_batch = share, share.end == share.begin
            try:
                with rng.fork_torch():
                    self._model.seed(seed)
                    yield batch_shares.on_device(share.batch, self.device)
            finally:
                launch.runs_on_dummy_batch = False
                step.pause()

    def _evaluation_shares(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        if self._engine is None:
            self._model.move_to(self.device)
        rank, count = engine.rank(), engine.size()
        shares = batch_shares.shares_of(
            batches, 0, lambda n: (n * rank // count, n * (rank + 1) // count)
        )
        with single_writer.writer.validating() as begin_batch:
            for number, share in enumerate(shares):
                if share.end > share.begin:
                    begin_batch(number, share.end - share.begin)
                    yield batch_shares.on_device(share.batch, self.device)


def length_of(batches: Any) -> int:
    """Returns the length, or 0. A DataLoader has __len__ even if its dataset does not."""
    try:
        return len(batches)
    except (TypeError, OverflowError):
        return 0
