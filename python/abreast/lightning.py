"""Runs a Lightning trainer on all devices. A script changes only its strategy:

trainer = lightning.Trainer(strategy=AbreastStrategy())
"""

import signal
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only
from torch.utils import _pytree as pytree

from abreast._distributed import collectives, launch
from abreast._hosted import start
from abreast._hosted.loader import EvaluationLoader, TrainingLoader, follow_first_worker
from abreast._hosted.loop import HostedLoop, stored_snapshot
from abreast._native import engine
from abreast._sharding.pooled import host_copies
from abreast.errors import InputError

__all__ = ["AbreastStrategy"]

start.hide_launcher()
rank_zero_only.rank = collectives.rank() if launch.is_worker else 0  # type: ignore[attr-defined]


class AbreastStrategy(SingleDeviceStrategy):
    """The trainer works as on one device, and a loader's batch_size is the whole batch.

    The options are those of abreast.start().
    """

    strategy_name = "abreast"

    def __init__(self, **options: Any) -> None:
        super().__init__(engine.device() if launch.is_worker else "cpu")
        self.options = options
        self.parallel_devices: list[torch.device] = []  # The trainer puts its `devices` here.
        self.local_rank = int(launch.is_worker and not engine.writes_files())
        self._loop: HostedLoop | None = None
        self._loaders: list[TrainingLoader] = []
        self._positions: list[dict[str, Any]] = []  # where they are to go on
        self._recovered: dict[str, Any] | None = None

    @property
    def trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def is_global_zero(self) -> bool:
        return collectives.rank() == 0

    def barrier(self, *_: Any, **__: Any) -> None:
        collectives.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return collectives.broadcast_object(obj)

    def setup_environment(self) -> None:
        options, self.options = self.options, {}
        wants_cpu = isinstance(self.accelerator, CPUAccelerator)
        if not launch.has_started and "devices" not in options:
            options = options | self._trainers_devices(wants_cpu)
        start.start(wants_cpu, **options)
        if self.trainer.state.fn == TrainerFn.FITTING:
            start.begin_training()
            self._recovered = stored_snapshot()
        super().setup_environment()

    def _trainers_devices(self, wants_cpu: bool) -> dict[str, Any]:
        """On CPUs, the trainer's default of 1 stands for all the cores."""
        if not wants_cpu:
            return {"devices": [f"gpu:{device.index}" for device in self.parallel_devices]}
        if len(self.parallel_devices) > 1:
            raise InputError(
                f"the trainer asks for {len(self.parallel_devices)} CPU devices",
                "leave that out to use every core, or name some in AbreastStrategy(devices=...)",
            )
        return {}

    def model_to_device(self) -> None:
        """In training the plan places the weights. A metric has only state, and moves now."""
        assert self.model is not None
        is_placed = self.trainer.state.fn == TrainerFn.FITTING or self._is_pooled()
        for module in self.model.modules() if is_placed else [self.model]:
            if not is_placed or next(module.parameters(), None) is None:
                module.to(self.root_device)

    def _is_pooled(self) -> bool:
        return self._loop is not None and self._loop.is_pooled and engine.size() > 1

    def setup(self, trainer: Trainer) -> None:
        follow_first_worker()
        super().setup(trainer)
        if trainer.state.fn != TrainerFn.FITTING:
            return
        others = {f"callback {i}": x for i, x in enumerate(self.trainer.callbacks)}
        others["datamodule"] = self.trainer.datamodule
        schedulers = [config.scheduler for config in self.lr_scheduler_configs]
        self._loop = HostedLoop(
            self.trainer.lightning_module, self.optimizers, schedulers, others, self._snapshot
        )
        if self._recovered is not None:
            self._recover(self._recovered)
        sums = dict(self._recovered["sums"]) if self._recovered else {}
        self.trainer.callbacks.append(StepEnd(self._loop, sums))

    def process_dataloader(self, dataloader: Any) -> Any:
        if not self.trainer.training:
            return EvaluationLoader(dataloader, lambda: self._loop)
        if any(loader.position for loader in self._loaders):  # They are being reloaded.
            self._loaders = []
        loader = TrainingLoader(dataloader, lambda: self._loop, is_first=not self._loaders)
        loader.stored_position = self._positions.pop(0) if self._positions else None
        self._loaders.append(loader)
        return loader

    def on_train_start(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # The supervisor decides what it means.

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self._loop is not None
        trainer = self.trainer
        if not self._loaders[0].ahead:
            raise InputError("training_step() takes dataloader_iter", "let it take a batch")
        if self._recovered is not None:  # From here on, nothing differs from an undisturbed run.
            # Lightning counts a step for the validation that it skips when it goes on.
            counts = self._recovered["trainer"]["epoch_loop.state_dict"]
            trainer.fit_loop.epoch_loop.on_load_checkpoint(counts)
            trainer.fit_loop.restarting, self._recovered = False, None
        taken = [loader.take_step() for loader in self._loaders if loader.ahead]
        is_update = trainer.is_last_batch or (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        self._loop.begin_step(taken[0], is_accumulating=not is_update)

    def load_checkpoint(self, *arguments: Any, **named: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(*arguments, **named)
        if self._recovered is not None:  # That is later.
            checkpoint.pop("loops", None)
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._loop is not None
        with self._loop.weights_on_host():
            for optimizer, state in zip(
                self.optimizers, checkpoint["optimizer_states"], strict=True
            ):
                optimizer.load_state_dict(state)

    def save_checkpoint(self, checkpoint: dict[str, Any], *arguments: Any, **named: Any) -> None:
        """All the workers gather the tensors, and the first writes them."""
        tensors = list(filter(torch.is_tensor, pytree.tree_leaves(checkpoint)))
        with host_copies.keeping(tensors):
            for tensor in tensors:
                if not engine.is_pooled(tensor):
                    engine.whole(tensor, "a checkpoint")
            super().save_checkpoint(
                pytree.tree_map_only(torch.Tensor, host_copies.of, checkpoint)
                if self._is_pooled()
                else checkpoint,
                *arguments,
                **named,
            )

    def teardown(self) -> None:
        if self._loop is not None and self._loop.is_training:
            if self.trainer.interrupted:
                return
            self._loop.finish()
        if not self._is_pooled():
            super().teardown()

    def _snapshot(self) -> dict[str, Any]:
        trainer = self.trainer
        trainer.lightning_module._metric_attributes = None  # This cache is keyed by addresses.
        return {
            "sums": {
                key: dict(logged.metric_state)
                for key, logged in logged_values(trainer).items()
                if logged.is_tensor and logged.meta.on_epoch and not logged.has_reset
            },
            "trainer": trainer.fit_loop.state_dict(),
            "metrics": dict(trainer.callback_metrics),
            "callbacks": {x.state_key: x.state_dict() for x in trainer.callbacks},
            "positions": [loader.position for loader in self._loaders],
        }

    def _recover(self, snapshot: dict[str, Any]) -> None:
        trainer = self.trainer
        trainer.fit_loop.load_state_dict(snapshot["trainer"])
        trainer.callback_metrics.update(snapshot["metrics"])
        for callback in trainer.callbacks:
            if state := snapshot["callbacks"].get(callback.state_key):
                if isinstance(callback, ModelCheckpoint):  # Its folder follows the logger's.
                    callback.dirpath = state["dirpath"]
                callback.load_state_dict(state)
        self._positions = list(snapshot["positions"])


def logged_values(trainer: Any) -> Any:
    """What self.log() has gathered in this epoch. Lightning's own checkpoints leave it out."""
    return trainer.fit_loop.epoch_loop._results


class StepEnd(Callback):
    def __init__(self, loop: HostedLoop, earlier_sums: dict[str, dict[str, torch.Tensor]]) -> None:
        """The sums are those of the part of the epoch that came before a fault."""
        self.loop = loop
        self.earlier_sums = earlier_sums

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.loop.end_step()
        for key in self.earlier_sums.keys() & logged_values(trainer).keys():
            logged = logged_values(trainer)[key]
            is_extreme = logged.meta.is_max_reduction or logged.meta.is_min_reduction
            merge = logged.meta.reduce_fx if is_extreme else torch.add
            for name, earlier in self.earlier_sums.pop(key).items():
                setattr(logged, name, merge(getattr(logged, name), earlier))

    def on_train_epoch_end(self, *_: Any) -> None:
        self.earlier_sums.clear()
