"""Finds and steps the learning-rate schedulers of a torch.optim optimizer."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from abreast._state.identity import describe
from abreast._state.object_graph import ObjectGraph
from abreast._utils.instances import instances_of
from abreast.errors import InputError

INTERVALS = ("step", "epoch", "manual")


def attached_to(optimizers: Collection[Optimizer]) -> list[LRScheduler]:
    """Returns the optimizers' schedulers, except those that another scheduler steps."""
    ours = set(map(id, optimizers))
    found = [x for x in instances_of(LRScheduler) if id(getattr(x, "optimizer", None)) in ours]
    inner = {id(x) for outer in found for x in getattr(outer, "_schedulers", ())}
    return sorted((x for x in found if id(x) not in inner), key=lambda x: type(x).__name__)


def settings_of(schedulers: Sequence[Any]) -> dict[str, str]:
    """Describes the schedulers' constructor arguments, except those that change as they step."""
    settings = {
        f"{type(x).__name__}.{key}": vars(x)[name]
        for x in schedulers
        for key in inspect.signature(type(x)).parameters.keys() - {"optimizer", "last_epoch"}
        for name in (key, f"{key}s")  # The plural, as in lr_lambdas, has one value per group.
        if name in vars(x)
    }
    inner = [x for outer in schedulers for x in getattr(outer, "_schedulers", ())]
    return describe(settings) | (settings_of(inner) if inner else {})


@dataclass
class EachEpoch:
    """A callback that steps schedulers after each epoch."""

    schedulers: Sequence[Any]
    monitor: str | None

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float]) -> None:
        name = self.monitor or ("val_loss" if "val_loss" in logs else "loss")
        for scheduler in self.schedulers:
            scheduler.step(*[logs[name]] if isinstance(scheduler, ReduceLROnPlateau) else [])


def assign_schedulers(
    optimizer: Optimizer | None, options: dict[str, Any], others: Mapping[str, Any]
) -> tuple[list[LRScheduler], list[EachEpoch]]:
    """Returns the schedulers that the workers step, and callbacks that step the rest.

    A scheduler does not say when it should step. One that is held by an object in `others`, such as
    a callback or a hook, is left for that object to step.
    """
    interval = options.pop("scheduler_interval", None)
    found = attached_to([optimizer]) if optimizer else []
    if interval is not None and (interval not in INTERVALS or not found):
        raise InputError(
            "scheduler_interval= is 'step', 'epoch' or 'manual', for a torch.optim optimizer that "
            "has a scheduler"
        )
    if not found:
        return [], []
    # A scheduler would otherwise warn that it stepped before the optimizer.
    vars(optimizer)["_opt_called"] = True
    held = ObjectGraph(others).found
    if interval is None and (idle := [x for x in found if id(x) not in held]):
        raise InputError(
            f"the optimizer has a {type(idle[0]).__name__}, and fit() cannot know when to step it",
            "give scheduler_interval='step' or 'epoch', or 'manual' if you step it yourself",
        )
    has_plateau = any(isinstance(x, ReduceLROnPlateau) for x in found)
    if interval == "epoch" and has_plateau and options.get("validation_freq") not in (None, 1):
        raise InputError("ReduceLROnPlateau needs every epoch's score", "leave validation_freq out")
    if interval == "step" and has_plateau:
        raise InputError(
            "ReduceLROnPlateau needs an epoch's score", "give scheduler_interval='epoch'"
        )
    by_epoch = [EachEpoch(found, options.get("monitor"))] if interval == "epoch" else []
    return found if interval == "step" else [], by_epoch
