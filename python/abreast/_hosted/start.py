"""Starts the workers of a trainer's script."""

import os
from typing import Any

from abreast._distributed import launch
from abreast._native import engine
from abreast.errors import InputError

# From these, a trainer would take the worker for one process of a distributed job of its own.
LAUNCHERS_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"),
)

has_trained = False


def hide_launcher() -> None:
    for name in LAUNCHERS_VARIABLES if launch.is_worker else ():
        os.environ.pop(name, None)


def start(wants_cpu: bool, **options: Any) -> None:
    """Returns only in a worker."""
    if wants_cpu and not launch.is_worker and "devices" not in options:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    launch.start(**options)
    if wants_cpu and engine.device() != "cpu":
        raise InputError(
            "the trainer is set to use the CPU, and the job's devices include a GPU",
            "change one of the two",
        )


def begin_training() -> None:
    global has_trained
    if has_trained:
        raise InputError(
            "a script can train only once on all devices",
            "run it once for each training, or give the later ones a plain trainer",
        )
    has_trained = True
