"""Custom training loops."""

import atexit
import functools
import json
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast import (
    _example,
    _files,
    _identity,
    _input_types,
    _losses,
    _mixed_precision,
    _placement,
    _program,
    _random,
    _script,
    _shares,
    _split,
    _trees,
)
from abreast._bookmark import Bookmark
from abreast._initial import Init
from abreast._keras_records import PORTING
from abreast._module import ModuleModel
from abreast._native import engine
from abreast._optimizers import Optimizers
from abreast._passes import Pass
from abreast._sources import Nesting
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
    """To plan by, in a run that goes on from a checkpoint and has yet to show its own."""
    return torch.stack([x.float().mean() for x in _trees.leaves(output)]).mean()


class SizedPass(Pass[Batch]):
    """It has the length of its source, whatever a checkpoint or an empty share leaves out."""

    def __init__(self, batches: Iterator[Batch], skipped: Callable[[], int], source: Any) -> None:
        super().__init__(batches, skipped)
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        """Python would otherwise ask for a length, and the source may have none."""
        return True

    def close(self) -> None:
        if isinstance(self._batches, Generator):
            self._batches.close()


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
        _program.start(**options)
        companions = {f"optimizer{index or ''}": x for index, x in enumerate(optimizers)}
        details = _identity.Details()
        if engine.was_given("out"):
            details = _identity.describe_module(model, companions, _program.is_seeded)
        self._model = ModuleModel(model, Nesting(), init)
        self._optimizers = Optimizers(optimizers, self._model.weights)
        self._model.after_adopting = self._optimizers.follow_weights
        self._model.companions, self._model.settings = companions, self._optimizers.settings
        self._bookmark = Bookmark(self._optimizers, keep, details)
        self._place = self._bookmark.place
        self._engine: engine.Loop | None = None
        self._free_form: engine.FreeForm | None = None
        self._share: _shares.Share | None = None  # of a free-form step that has not ended
        self._length = 0  # of this pass, if it is known
        self._is_in_pass = self._is_in_backward = False
        self._learning: list[bool] = []
        self._report: dict[str, Any] | None = None
        self._until_finish = ExitStack()
        self._main_frame = next(iter(_script.frames()), None)
        atexit.register(self._finish_at_exit)
        if not self._model.is_meta:
            try:
                self._model.move_whole(self.device)
            except torch.OutOfMemoryError:  # the step call may yet split it
                self._model.move_to_host()

    @property
    def device(self) -> torch.device:
        """This worker's."""
        return self._model.device

    @property
    def steps(self) -> int:
        """Those taken so far, counting any before a restart."""
        return engine.steps()

    def epochs(self, count: int) -> Iterator[int]:
        """range(count), less the epochs that a checkpoint has behind it."""
        target = self._bookmark.target
        if target.epoch > count:
            raise InputError(
                f"the run has had {target.epoch} epochs already, and this loop asks for {count}"
            )
        self._plan_again()
        self._bookmark.restore()
        self._place.epoch, self._place.passes = target.epoch, target.first_pass
        if target.epoch_generators and self._bookmark.stored is not None:
            self._bookmark.set_generators(target.epoch_generators)
        if target.is_final and target.first_pass == target.passes:
            self._bookmark.stored = None  # no part of an epoch is left to go through again
        while self._place.epoch < count:
            self._place.first_pass = self._place.passes
            self._place.epoch_generators = self._bookmark.generators()
            yield self._place.epoch
            self._end_pass()
            self._place.epoch += 1
        self._place.first_pass = self._place.passes

    def batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """One pass for the step call: the whole batches, less those behind a checkpoint."""
        return SizedPass(self._whole_batches(batches), lambda: self._place.batches, batches)

    def step(self, loss: Callable[..., Any], x: Any, y: Any = None) -> Tensor:
        """Steps the optimizer on loss(model(x), y), under any plan, and returns that loss."""
        if not self._is_in_pass or self._free_form:
            raise UserCodeError("loop.step() belongs inside `for ... in loop.batches(...)`")
        if _mixed_precision.autocast_type(self.device.type) == torch.float16:
            raise InputError(
                "float16 needs its loss scaled, and torch.autocast around loop.step() scales none",
                'give Loop precision="fp16" in its place, or use bfloat16',
            )
        inputs, labels = self._take(x, y)
        self._model.weights.bring_home()
        with self._in_engine():
            if (loop := self._engine) is None:
                example = _trees.map_batch(lambda t: _trees.as_tensor(t)[:2].cpu().clone(), [x, y])
                self._place.example = _example.to_plain(example)
                self._place.batch_size = len(inputs[0])
                loop = self._plan(loss, example)
            if self._learning != [w.tensor.requires_grad for w in self._model.weights.stored]:
                raise InputError(
                    "a parameter was frozen or unfrozen after the first step, which the "
                    "plan cannot follow",
                    "set its group's learning rate to 0 instead, or use loop.shares()",
                )
            inputs = self._model.in_own_types(inputs)
            return loop.step(_losses.measuring(self._model, loss), inputs, labels)

    def predict(self, x: Any) -> Any:
        """model(x) in evaluation mode, under any plan. Each worker gives and gets it all."""
        if self._free_form:
            raise UserCodeError(
                "loop.predict() is for a loop that calls loop.step()", "call the model itself"
            )
        if self._engine is None:
            self._model.move_whole(self.device)
            inputs = [tensor.to(self.device) for tensor in self._take(x, None)[0]]
            with _random.torch_set_aside(), torch.no_grad():
                call = functools.partial(self._model.call, training=False)
                return _input_types.in_types_that_work(call, inputs)[1]
        with self._in_engine(), self._model.weights.visiting_home():
            return self._model.outputs.nest(
                self._engine.predict(self._model.in_own_types(_trees.tensors(x)))
            )

    def shares(self, batches: Iterable[Batch], *, training: bool = True) -> Iterator[Batch]:
        """One pass for a loop that runs the model itself: this worker's share of each batch.

        With training=False it only divides them, and gives nothing to a worker with no samples.
        """
        if not training:
            return SizedPass(self._divide(batches), lambda: 0, batches)
        return SizedPass(self._train_on(batches), lambda: self._place.batches, batches)

    def backward(self, loss: Any, *, retain_graph: bool = False) -> float:
        """In place of loss.backward(): .grad gets the whole batch's gradient. Returns its loss."""
        if not (self._free_form and self._share and self._is_in_pass):
            raise UserCodeError("loop.backward() belongs inside `for ... in loop.shares(...)`")
        samples = max(1, self._share.end - self._share.begin)
        loss, scaler = _mixed_precision.unscaled(loss)
        scale = scaler.scale(torch.ones((), device=self.device)) if scaler else None
        self._is_in_backward = True
        try:
            return self._free_form.backward(*_losses.read_loss(loss), samples, scale, retain_graph)
        finally:
            self._is_in_backward = False

    def finish(self) -> dict[str, Any]:
        """Saves the model and returns the report, in one worker alone: the rest runs once.

        The model then has all its trained weights. A script that simply ends is finished too.
        """
        if self._report is None:
            text, weights = self._wind_up().finish()
            self._until_finish.close()
            self._model.weights.load(weights)
            if any(weight.tensor.device != self.device for weight in self._model.weights.stored):
                self._model.model.cpu()
            self._report = json.loads(text)
            _placement.note_devices(self._model.layers, self._report)
        return self._report

    def _wind_up(self) -> engine.Loop:
        self._plan_again()
        self._end_pass()
        if self._engine is None:
            raise UserCodeError("the loop has taken no step")
        self._bookmark.restore()
        place, generators = self._place, self._bookmark.generators()
        place.generators, place.script_generators = [generators[0], None], generators[1]
        place.epoch_generators, place.loader, place.is_final = generators, {}, True
        return self._engine

    def _finish_at_exit(self) -> None:
        """Python does not say here what status a sys.exit() has."""
        try:
            if self._engine is None or self._report is not None:
                return
            if self._main_frame is None or _script.has_returned(self._main_frame):
                self.finish()
            else:
                is_whole = not self._is_in_pass  # or a rerun would leave out the rest of the pass
                self._wind_up().finish_if_exit_is_clean(is_whole)
        except Exception as error:
            _program.fail(error)

    @contextmanager
    def _in_engine(self) -> Iterator[None]:
        """The script's autocast is for its model and its loss, and not for the rest of a step."""
        self._model.autocast_type = _mixed_precision.autocast_type(self.device.type)
        with _random.torch_set_aside(), torch.autocast(self.device.type, enabled=False):
            yield

    def _take(self, x: Any, y: Any) -> tuple[list[Tensor], list[Tensor]]:
        nesting = self._model.nesting
        nesting.inputs, nesting.labels = _trees.outline(x), _trees.outline(y)
        return _trees.tensors(x), _trees.tensors(y)

    def _plan(self, loss: Callable[..., Any] | None, example: Any = None) -> engine.Loop:
        model, optimizers = self._model, self._optimizers
        self._bookmark.check()
        inputs, labels = self._take(*example) if loss else (None, [])
        if loss is None:
            engine.set_memory_hint(USE_THE_STEP_CALL)
            if placed := _placement.rules_for(model.layers):
                raise InputError(f"'{placed[0][0]}' is placed on {placed[0][1]}", USE_THE_STEP_CALL)
        model.companions["loss"] = loss
        with _random.set_aside():
            self._engine = loop = engine.Loop(
                model.describe(inputs, optimizers.ids),
                optimizers.for_engine(lambda: model.gradients, lambda: self._bookmark.data),
                optimizers.rate,
                self._place.batch_size,
                _losses.measuring(model, loss) if loss else None,
                labels,
                self._bookmark.prepare,
            )
        _files.writer.take_over()
        tensors = [weight.tensor for weight in model.weights.stored]
        self._learning = [tensor.requires_grad for tensor in tensors]
        if loss is None:
            self._free_form = engine.FreeForm(loop, tensors)
            optimizers.saves_gradients = True
            for tensor in (x for x in tensors if x.requires_grad):
                hook = tensor.register_post_accumulate_grad_hook(self._check_backward)  # type: ignore[no-untyped-call]
                self._until_finish.enter_context(hook)
        else:
            self._until_finish.enter_context(_split.whole_state(model.weights))
        loop.begin_epoch(self._place.passes + 1, self._place.batches, self._length)
        return loop

    def _plan_again(self) -> None:
        """After a restart, so that the model has its weights before the program next uses it."""
        if not hasattr(self._bookmark, "script"):
            own = {"model": self._model.model, **self._model.companions}
            self._bookmark.meet_script(own, self._model.hidden)
        if self._engine is None and self._bookmark.stored is not None:
            target = self._bookmark.target
            self._place.example, self._place.batch_size = target.example, target.batch_size
            example = _example.from_plain(target.example)
            self._plan(None if example is None else any_loss, example)
            # The script may yet count its way through the passes that are behind the checkpoint.
            self._bookmark.restore(with_script=False)

    def _check_backward(self, _: Tensor) -> None:
        if not self._is_in_backward:
            raise UserCodeError(
                "loss.backward() would leave each device with gradients of its own",
                "call loop.backward(loss)",
            )

    def _end_step(self) -> None:
        _files.writer.stop_recording()
        if self._free_form and self._share:
            self._share = None
            self._free_form.end()

    def _end_pass(self) -> None:
        """That of a loop which was left early comes late, since it may wait for the others."""
        self._end_step()
        self._model.weights.bring_home()
        if self._is_in_pass:
            self._is_in_pass = False
            self._place.passes, self._place.batches = self._place.passes + 1, 0
            if self._engine:
                self._engine.end_epoch()

    def _go_through(self, batches: Any, begin: Callable[[int], Iterator[Any]]) -> Iterator[Any]:
        if self._report is not None:
            raise UserCodeError("the loop has finished")
        self._end_pass()
        self._plan_again()
        bookmark, place = self._bookmark, self._place
        if place.passes < bookmark.target.passes:
            place.passes += 1
            return
        bookmark.begin_pass(batches)
        self._length = length_of(batches)
        self._is_in_pass = True
        if self._engine:
            self._engine.begin_epoch(place.passes + 1, place.batches, self._length)
        for item in begin(place.batches):
            bookmark.reach_batch()
            yield item
            self._end_step()
            place.batches += 1
        bookmark.reach_batch()
        self._end_pass()

    def _whole_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in self._go_through(batches, lambda skipped: islice(batches, skipped, None)):
            if self._engine:
                self._engine.save_if_due()
            yield batch

    def _train_on(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        def divide(size: int) -> tuple[int, int]:
            if self._engine is None:
                self._place.batch_size = size
                self._plan(None)
            if self._free_form is None:
                raise UserCodeError("a loop uses either loop.step() or loop.shares() to train")
            return self._free_form.share_of(size)

        for share in self._go_through(
            batches, lambda skipped: _shares.shares_of(batches, skipped, divide)
        ):
            form: engine.FreeForm = self._free_form  # type: ignore[assignment]
            seed = form.begin(share.size, share.begin, share.end, share.mark)
            self._share, _program.runs_on_stand_in = share, share.end == share.begin
            try:
                with _random.torch_set_aside():
                    self._model.seed(seed)
                    yield _shares.on_device(share.batch, self.device)
            finally:
                _program.runs_on_stand_in = False
                form.pause()

    def _divide(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        if self._engine is None:
            self._model.move_whole(self.device)
        rank, count = engine.rank(), engine.size()
        shares = _shares.shares_of(
            batches, 0, lambda n: (n * rank // count, n * (rank + 1) // count)
        )
        with _files.writer.validating() as begin_batch:
            for number, share in enumerate(shares):
                if share.end > share.begin:
                    begin_batch(number, share.end - share.begin)
                    yield _shares.on_device(share.batch, self.device)


def length_of(batches: Any) -> int:
    """Or 0. A DataLoader claims one even if its data set has none."""
    try:
        return len(batches)
    except (TypeError, OverflowError):
        return 0
