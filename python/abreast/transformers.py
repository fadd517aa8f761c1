"""The Trainer of `transformers`, on all devices. A script changes only its import:

from abreast.transformers import Trainer
"""

import dataclasses
import functools
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from abreast._distributed import collectives
from abreast._hosted import start
from abreast._hosted.loader import EvaluationLoader, TrainingLoader, follow_first_worker
from abreast._hosted.loop import HostedLoop, stored_snapshot
from abreast._loop.base import length_of
from abreast.errors import InputError

__all__ = ["Seq2SeqTrainer", "Trainer"]

# The trainer's own checkpoints leave these out, and its logs would show that after a recovery.
RUNNING_TOTALS = (
    *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"),
    "current_flos",
)
OWN_PARALLELISM = ("fsdp", "deepspeed", "parallelism_config", "auto_find_batch_size")

start.hide_launcher()


class Trainer(transformers.Trainer):
    """Its arguments mean what they do on one device: per_device_train_batch_size is the whole
    batch. To choose devices or other options, call abreast.start() first, or use `abreast run`.
    """

    model: Any
    optimizer: Any

    def __init__(self, model: Any = None, args: Any = None, *more: Any, **named: Any) -> None:
        args = args or transformers.TrainingArguments("tmp_trainer")
        for name in filter(functools.partial(getattr, args), OWN_PARALLELISM):
            raise InputError(
                f"TrainingArguments has {name}, and Abreast plans the devices' memory itself",
                f"leave {name} out",
            )
        start.start(wants_cpu=args.use_cpu)
        self._loop: HostedLoop | None = None
        self._recovered = stored_snapshot()
        args._n_gpu = min(args.n_gpu, 1)  # The worker sees the other GPUs too.
        if not self.is_world_process_zero():
            args.save_total_limit, args.log_level = None, "error"
        super().__init__(model, args, *more, **named)
        if len(set(getattr(self.model, "hf_device_map", {}).values())) > 1:
            raise InputError("the model has a device_map", "load it without one")
        self.accelerator.device_placement = False
        self.add_callback(Hooks(self))
        # A subclass may replace these two outright, so they are wrapped from the outside.
        vars(self)["get_train_dataloader"] = self._sharding(self.get_train_dataloader)
        vars(self)["training_step"] = self._stepping(self.training_step)

    def is_world_process_zero(self) -> bool:
        return collectives.rank() == 0

    def is_local_process_zero(self) -> bool:
        return self.is_world_process_zero()

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **named: Any) -> Any:
        start.begin_training()
        with tempfile.TemporaryDirectory() as folder:
            if self._recovered is not None:
                Path(folder, "trainer_state.json").write_text(
                    json.dumps(self._recovered["trainer"])
                )
                resume_from_checkpoint = folder
            output = super().train(resume_from_checkpoint, *more, **named)
        assert self._loop is not None
        self._loop.finish()
        self.accelerator.device_placement = not self._loop.is_pooled
        return output

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.skipped = num_batches
        return dataloader

    def evaluation_loop(self, dataloader: Any, *more: Any, **named: Any) -> Any:
        if self._loop is None:
            self.model.to(self.args.device)
        dataloader = AcceleratedLoader(dataloader, lambda: self._loop)
        return super().evaluation_loop(dataloader, *more, **named)

    def _move_model_to_device(self, *_: Any) -> None:
        """The plan places the weights, which may be too large for the device."""

    def _load_from_checkpoint(self, *arguments: Any, **named: Any) -> None:
        if self._recovered is None:  # Otherwise the engine has the weights.
            super()._load_from_checkpoint(*arguments, **named)

    def _sharding(self, get_loader: Callable[[], Any]) -> Callable[[], Any]:
        def get_sharded_loader() -> Any:
            if not self.is_in_train or self._loop is not None:
                return get_loader()
            self._loader = TrainingLoader(get_loader(), lambda: self._loop)
            self._loader.stored_position = self._recovered and self._recovered["position"]
            return self._loader

        return get_sharded_loader

    def _stepping(self, training_step: Callable[..., Any]) -> Callable[..., Any]:
        def step(*arguments: Any, **named: Any) -> Any:
            assert self._loop is not None
            self._loop.begin_step(self._loader.take_step(), not self.accelerator.sync_gradients)
            return training_step(*arguments, **named)

        return step

    def _exportable_callbacks(self) -> list[Any]:
        return [x for x in self.callback_handler.callbacks if isinstance(x, ExportableState)]

    def _begin(self) -> None:
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        callbacks = {f"callback {i}": x for i, x in enumerate(self.callback_handler.callbacks)}
        self._loop = HostedLoop(
            self.model, [optimizer], [self.lr_scheduler], callbacks, self._snapshot
        )
        if recovered := self._recovered:
            vars(self).update(recovered["totals"])
            self._tr_loss = self._tr_loss.to(self.args.device)
            for callback, state in zip(
                self._exportable_callbacks(), recovered["callbacks"], strict=True
            ):
                vars(callback).update(state["attributes"])

    def _snapshot(self) -> dict[str, Any]:
        state = {
            field.name: getattr(self.state, field.name) for field in dataclasses.fields(self.state)
        }
        return {
            "trainer": state | {"log_history": list(self.state.log_history)},
            "totals": {name: getattr(self, name) for name in RUNNING_TOTALS}
            | {"_tr_loss": self._tr_loss.clone()},
            "callbacks": [callback.state() for callback in self._exportable_callbacks()],
            "position": self._loader.position,
        }


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    pass


class Hooks(transformers.TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer._begin()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        assert self.trainer._loop is not None
        self.trainer._loop.end_step()

    def on_save(self, *_: Any, **__: Any) -> None:
        follow_first_worker()  # So the others cannot read the checkpoint before it is complete.


class AcceleratedLoader(EvaluationLoader):
    """Tells Accelerate which batch is the last, as batch_eval_metrics needs."""

    def __iter__(self) -> Iterator[Any]:
        if not hasattr(self.source, "end_of_dataloader"):
            yield from super().__iter__()
            return
        self.source.begin()
        length, batches = length_of(self.source), super().__iter__()
        ahead = [] if length else list(itertools.islice(batches, 1))
        for number, batch in enumerate(itertools.chain(batches, [] if length else [None]), 1):
            ahead.append(batch)
            self.source.end_of_dataloader = number == length or batch is None
            if (current := ahead.pop(0)) is not None:
                yield current
        self.source.end()
