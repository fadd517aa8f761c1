"""What abreast.Loop shares with the loops of trainers: planning, steps, resuming and the end."""

import atexit
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast._data.datasets import BatchSpec
from abreast._distributed import launch, single_writer
from abreast._keras.records import PORTING
from abreast._loop import example_batch, own_backward
from abreast._loop.loading import BatchLoader
from abreast._loop.sharded_batch import ShardedBatch
from abreast._loop.state import LoopState
from abreast._loop.step_marks import StepMarks
from abreast._model import placement
from abreast._model.weights import is_keras
from abreast._native import engine
from abreast._script import introspection
from abreast._sharding import tensors as sharded_tensors
from abreast._sharding.compilation import compilation
from abreast._sharding.pooled import host_copies
from abreast._state import identity
from abreast._torch import losses, state_dict
from abreast._torch.activations import ActivationTrial
from abreast._torch.identity import describe_module
from abreast._torch.meta_init import InitOrPath
from abreast._torch.model_spec import model_spec
from abreast._torch.optimizers import Optimizers
from abreast._torch.outputs import tensors_in
from abreast._torch.runner import ModuleRunner
from abreast._utils import amp, nested, rng
from abreast.errors import InputError, UserCodeError

Batch = TypeVar("Batch")

USE_THE_STEP_CALL = """placement needs the step call:
    for x, y in loop.batches(loader):
  -     optimizer.zero_grad()
  -     loss_function(model(x), y).backward()
  -     optimizer.step()
  +     loss = loop.step(loss_function, x, y)"""


def any_loss(output: Any, *_: Any) -> Tensor:
    """A placeholder loss for planning a resumed run, before the script supplies the real one."""
    return torch.stack([x.float().mean() for x in tensors_in(output)]).mean()


def plain(tensor: Tensor) -> Tensor:
    return engine.whole(tensor, "loop.step")


def runner_for(model: torch.nn.Module, init: InitOrPath | None) -> ModuleRunner:
    if is_keras(model):
        from abreast._loop.keras_runner import KerasRunner  # Importing this loads Keras.

        return KerasRunner(model, BatchSpec(), init)
    return ModuleRunner(model, BatchSpec(), init)


def length_of(batches: Any) -> int:
    """Returns the length, or 0. A DataLoader has __len__ even if its dataset does not."""
    try:
        return len(batches)
    except (TypeError, OverflowError):
        return 0


def closure_of(arguments: Sequence[Any], keywords: dict[str, Any]) -> Callable[[], Any] | None:
    """Returns the closure among the arguments of optimizer.step(), which begin with `self`."""
    closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
    return closure if callable(closure) else None


class BaseLoop:
    # It is False if a subclass takes the checkpoints itself, before a batch is loaded.
    _saves_as_step_begins = True

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        keep: Sequence[Any] = (),
        init: InitOrPath | None = None,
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
        if self._model.pretrained and engine.was_given("out"):
            details.code |= self._model.pretrained.facts()
        self._trial = ActivationTrial(self._model)
        self._optimizers = Optimizers(optimizers, self._model.weights)
        self._model.after_binding = self._optimizers.rebind_parameters
        self._model.related, self._model.settings = related, self._optimizers.settings
        self._state = LoopState(self._optimizers, keep, details)
        self._progress = self._state.progress
        self._marks = StepMarks(self._state, model)
        self._engine: engine.Loop | None = None
        self._manual_step: engine.ManualStep | None = None
        # The script either makes the step call or runs the model itself. This is None until its
        # first step has shown which.
        self._makes_step_call: bool | None = None
        self._until_known = ExitStack()
        self._batch: ShardedBatch | None = None  # This is the batch of the step in progress.
        self._is_in_manual_step = self._is_accumulating = False
        self._is_in_closure = False  # of an optimizer's first step
        self._during_step = ExitStack()
        self._length = 0  # This is the length of the current pass, or 0 if it is unknown.
        self._is_in_pass = self._is_loss_counted = False
        self._requires_grad: list[bool] = []
        self._report: dict[str, Any] | None = None
        self._until_finish = ExitStack()
        self._main_frame = next(iter(introspection.frames()), None)
        atexit.register(self._finish_at_exit)
        if not self._model.is_meta:
            self._model.move_if_it_fits()

    @property
    def device(self) -> torch.device:
        """The device that this worker runs on."""
        return self._model.device

    @property
    def steps(self) -> int:
        """The number of steps taken so far, including any before a restart."""
        return engine.steps()

    def _finish(self, script_goes_on: bool) -> dict[str, Any]:
        if self._report is None:
            loop = self._prepare_finish()
            sharded_tensors.gather_all()
            survivors = self._model.survivors() if script_goes_on else None
            text, weights = loop.finish()
            self._until_finish.close()
            self._model.until_released.close()
            self._model.weights.load(weights)
            if survivors:
                survivors.move_to_copies()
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
                self._finish(script_goes_on=False)
            else:
                # A rerun from a final checkpoint would skip the rest of an unfinished pass.
                is_whole = not self._is_in_pass
                self._prepare_finish().finish_if_exit_is_clean(is_whole)
        except Exception as error:
            launch.fail(error)

    def _flatten(self, x: Any, y: Any) -> tuple[list[Tensor], list[Tensor]]:
        batch_spec = self._model.batch_spec
        batch_spec.inputs, batch_spec.labels = nested.structure_of(x), nested.structure_of(y)
        return list(map(plain, nested.tensors(x))), list(map(plain, nested.tensors(y)))

    def _plan(self, loss: Callable[..., Any] | None, example: Any = None) -> engine.Loop:
        model, optimizers = self._model, self._optimizers
        self._state.check()
        inputs, labels = self._flatten(*example) if loss else (None, [])
        if loss is None and (placed := placement.rules_for(model.layers)):
            raise InputError(f"'{placed[0][0]}' is placed on {placed[0][1]}", USE_THE_STEP_CALL)
        model.related["loss"] = loss
        self._makes_step_call = loss is not None
        with rng.fork():
            self._engine = loop = engine.Loop(
                model_spec(model, inputs, optimizers.ids, None if loss else self._trial),
                optimizers.for_engine(lambda: model.gradients, lambda: self._state.data),
                optimizers.rate,
                self._progress.batch_size,
                losses.wrap_loss(model, loss) if loss else None,
                labels,
                self._state.prepare,
                self._marks.for_engine(),
            )
        single_writer.writer.take_over()
        tensors = [weight.tensor for weight in model.weights.stored]
        self._requires_grad = [tensor.requires_grad for tensor in tensors]
        if loss is None:
            self._manual_step = engine.ManualStep(loop, tensors)
            optimizers.saves_gradients = True
            for index, gradient in optimizers.loaded_gradients.items():
                tensors[index].grad = self._manual_step.make_gradient(index).copy_(gradient)
            optimizers.loaded_gradients.clear()
            self._progress.activations = self._trial.measured
            self._until_finish.enter_context(optimizers.keeping_to_the_plan(self._is_in_closure))
            for optimizer in optimizers.optimizers:
                self._until_finish.enter_context(optimizer.register_step_pre_hook(self._commit))
            self._until_finish.callback(self._manual_step.release)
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
            self._trial.measured = target.activations
            example = example_batch.from_plain(target.example)
            self._plan(None if example is None else any_loss, example)
            # The script's variables are restored later, since it may still count through the
            # completed passes.
            self._state.restore(with_script=False)

    def _plan_own_backward(self, batch: ShardedBatch, call: own_backward.Repeat) -> None:
        self._until_known.close()
        self._progress.batch_size, self._trial.call = sum(batch.shares), call
        self._model.autocast_type = amp.autocast_type(self.device.type)
        with torch.inference_mode(False), torch.autocast(self.device.type, enabled=False):
            self._plan(None)

    def _begin_manual_step(self, call: own_backward.Repeat = None) -> engine.ManualStep:
        """Begins the current batch's step, unless it has begun. The first one makes the plan."""
        assert self._batch is not None
        if self._manual_step is None:
            self._plan_own_backward(self._batch, call)
        assert self._manual_step is not None
        if not self._is_in_manual_step:
            shares, fingerprint = self._batch.shares, self._batch.fingerprint
            self._model.seed(
                self._manual_step.begin(shares, fingerprint, self._saves_as_step_begins)
            )
            self._manual_step.set_accumulating(self._is_accumulating)
            self._is_in_manual_step = True
        return self._manual_step

    def _before_backward(self, loss: Tensor | None) -> None:
        if self._makes_step_call:
            return
        step = self._begin_manual_step()
        self._marks.before_backward()
        if loss is not None and not self._is_loss_counted:
            step.add_loss(loss, None)

    def _before_step(self, _: object, arguments: Any, keywords: dict[str, Any]) -> None:
        self._is_in_closure = closure_of(arguments, keywords) is not None
        if not self._is_in_closure:
            self._begin_manual_step()

    def _commit(self, _: object, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Commits the step just before its update, which follows the optimizer's closure."""

        def commit(loss: Any) -> Any:
            assert self._engine is not None
            self._engine.commit_step()
            self._marks.has_updated = True
            return loss

        if (closure := closure_of(arguments, keywords)) is None:
            return commit(None)
        if "closure" in keywords:
            return arguments, keywords | {"closure": lambda: commit(closure())}
        return (arguments[0], lambda: commit(closure()), *arguments[2:]), keywords

    def _enter_own_step(self, step: ExitStack) -> None:
        step.callback(lambda: self._manual_step.pause() if self._manual_step else None)
        if self._manual_step is None:
            # A script may call the model without gradients before the step call, but only if its
            # weights are on the device.
            self._until_known = own_backward.on_first_call(
                self._model.model,
                lambda: torch.is_grad_enabled() or not self._model.is_on_device,
                self._begin_manual_step,
            )
            for optimizer in self._optimizers.optimizers:
                self._until_known.enter_context(optimizer.register_step_pre_hook(self._before_step))
        else:
            self._begin_manual_step()
        step.enter_context(own_backward.watching_backward(self._before_backward))
        step.enter_context(self._running_eagerly())

    def _end_step(self, is_whole: bool = False) -> None:
        """Ends the step. It is not whole if the script has left the pass in the middle of it."""
        single_writer.writer.stop_recording()
        self._during_step.close()
        self._progress.batches += is_whole
        marks = is_whole and self._marks.is_due()
        if self._batch is not None and not self._makes_step_call:
            self._begin_manual_step().end(marks)
        elif marks and self._engine:
            self._engine.mark_step()
        self._batch, self._is_in_manual_step = None, False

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

    def _loader(self) -> BatchLoader:
        def shares_of(size: int) -> list[int]:
            step = self._manual_step
            return step.shares_of(size) if step else engine.first_shares(size)

        if engine.size() > 1 and not self._makes_step_call:
            engine.install_new_kernels()
        return BatchLoader(self._state, self.device, shares_of, lambda: bool(self._makes_step_call))

    def _running_eagerly(self) -> AbstractContextManager[None]:
        is_sharded = engine.size() > 1 or host_copies.are_needed or not self._model.is_on_device
        return compilation.suspended(is_sharded)

    def _evaluation_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        needs_plan = self._engine is None and not all(
            engine.gather(torch.tensor(self._model.move_if_it_fits(), device="cpu"))
        )
        if needs_plan and self._state.stored is not None:
            self._resume()
        for loaded in self._loader().load(batches, 0):
            with ExitStack() as stack:
                stack.enter_context(self._running_eagerly())
                if needs_plan and self._engine is None:
                    plan = functools.partial(self._plan_own_backward, loaded)
                    self._until_known = own_backward.on_first_call(
                        self._model.model, lambda: True, plan
                    )
                    stack.callback(self._until_known.close)
                yield loaded.batch
