"""The steps, checkpoints and end of a loop that a trainer runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from abreast._distributed import collectives
from abreast._loop.base import BaseLoop
from abreast._loop.loading import BatchLoader
from abreast._loop.sharded_batch import ShardedBatch
from abreast._loop.state import LoopState
from abreast._native import engine
from abreast._state.serialization import from_bytes
from abreast.errors import InputError


def stored_snapshot() -> dict[str, Any] | None:
    """Returns the snapshot that this attempt goes on from, if it does not begin afresh."""
    if not (data := engine.stored_rest()):
        return None
    snapshot: dict[str, Any] | None = from_bytes(data, engine.device())["holders"].get("keep 0")
    if not snapshot or "trainer" not in snapshot:
        raise InputError(
            "the checkpoint is not that of a trainer", "add overwrite=True to start afresh"
        )
    return snapshot


class HostedLoop(BaseLoop):
    """A trainer loads batches ahead, so its adapter says where each step begins and ends.

    Checkpoints are taken between two steps, before the next batch is loaded. They hold the script's
    state as a Loop's do, and a snapshot of the trainer's own.
    """

    _saves_as_step_begins = False

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        others: Mapping[str, Any],
        take_snapshot: Callable[[], dict[str, Any]],
    ) -> None:
        """`others` are the user's objects that only the trainer may refer to, such as callbacks."""
        self._snapshot: dict[str, Any] = {}
        super().__init__(model, optimizers, keep=[self._snapshot, *schedulers])
        self._take_snapshot = take_snapshot
        self._makes_step_call = False
        self._marks.rebound = frozenset()
        self._marks.others = list(others.values())
        self._state.track_script(
            {"model": model, **self._model.related, **others}, self._model.hidden
        )
        self._rank = engine.rank()
        self._has_stepped = True  # since the last snapshot
        self.is_training = True

    @property
    def is_pooled(self) -> bool:
        return self._model.is_pooled

    @property
    def state(self) -> LoopState:
        return self._state

    def batch_loader(self) -> BatchLoader:
        return self._loader()

    def evaluation_batches(self, batches: Iterable[Any]) -> Iterator[Any]:
        return self._evaluation_batches(batches)

    @contextmanager
    def weights_on_host(self) -> Iterator[None]:
        """Lets the optimizers load their state, which only the plan can make room for."""
        self._model.move_to_host()
        self._model.after_binding()
        yield
        self._model.move_if_it_fits()

    def resume(self) -> None:
        """Restores the weights, the optimizers and the script, if there is a checkpoint."""
        if (stored := self._state.stored) is None:
            return
        self._progress.passes = self._state.target.passes
        self._resume()
        self._state.restore()
        for kind in ("feeding", "other"):
            self._state.restore_iterators(kind)
        self._state.script.check_iterators()
        self._state.set_generators(stored["place"]["batch_generators"])
        self._state.stored = None

    def begin_epoch(self, length: int, taken: int) -> None:
        self._end_pass()
        self._length, self._progress.batches, self._is_in_pass = length, taken, True
        self._has_stepped = True
        if self._engine:
            self._engine.begin_epoch(self._progress.passes + 1, taken, length)

    def before_batch(self) -> None:
        """Marks the state, and saves it if that is due, unless gradients are accumulating."""
        self.end_step()
        if self._is_accumulating or not self._has_stepped or self._engine is None:
            return
        self._has_stepped = False
        self._model.weights.restore_storage()
        self._note_state()
        if self._marks.is_due():
            self._engine.mark_step()
        self._engine.save_if_due()

    def begin_step(self, batch: ShardedBatch, is_accumulating: bool) -> None:
        self.end_step()
        self._batch, self._is_accumulating, self._has_stepped = batch, is_accumulating, True
        self._during_step = ExitStack()
        self._enter_own_step(self._during_step)

    def end_step(self) -> None:
        if self._batch is None:
            return
        self._progress.batches += 1
        self._end_step()
        if engine.rank() != self._rank:
            raise InputError(
                "the plan leaves a device idle, whose worker the trainer has already given a rank",
                "leave that device out of `devices`",
            )

    def finish(self) -> None:
        """Ends the training. One worker goes on alone, unless the weights need all the GPUs."""
        self.end_step()
        self.is_training = False
        self._resume()
        if self._engine is None:
            return
        self._note_state()
        if any(collectives.all_gather(int(self.is_pooled and self.device.type == "cuda"))):
            self._prepare_finish().finish_if_exit_is_clean(True)
            self._report = {}
        else:
            self._finish(script_goes_on=True)

    def _note_state(self) -> None:
        self._snapshot.update(self._take_snapshot())
        self._progress.batch_generators = self._state.generators()
