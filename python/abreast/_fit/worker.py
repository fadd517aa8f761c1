"""The worker process of fit(), evaluate(), predict() and plan(), when they run Python code."""

import gc
import importlib
import json
import os
import sys
from pathlib import Path

import torch

from abreast._data import datasets
from abreast._distributed import single_writer
from abreast._model import pickling, self_check
from abreast._model.payload import Payload, object_state
from abreast._native import engine
from abreast._state.tracker import StateTracker
from abreast._torch.worker import run_module
from abreast._utils import rng


def run(payload: Payload) -> None:
    payload.globals().apply(payload.global_values)
    if payload.check and engine.rank() == 0 and not engine.is_restart():
        self_check.verify(payload.check, payload.expected)
    data, validation = (
        None
        if source is None
        else datasets.open_source(source, payload.batch_spec, shuffles, length)
        for source, shuffles, length in [
            (payload.data, engine.trains() and engine.shuffles(), payload.lengths[0]),
            (payload.validation, False, payload.lengths[1]),
        ]
    )
    if payload.own_step is not None:
        from abreast._fit.own_step import run_own_steps  # Importing this loads Keras.

        run_own_steps(payload, data, validation)
    elif payload.module is not None:
        run_module(payload, payload.module, data, validation)
    elif payload.keras_objects:
        from abreast._keras.worker import run_keras  # Importing this loads Keras.

        run_keras(payload, data, validation)
    else:
        objects = object_state(StateTracker(dict), payload.dataset_tracker())
        engine.run_job(None, None, data, validation, [], None, 0, objects)


def start_fork_server() -> None:
    """Leaves a copy of this process behind, with what a worker imports, to replace lost ones."""
    if "--optimizer" in sys.argv:
        importlib.import_module("torch._dynamo")  # Every torch.optim optimizer does, for a second.
    os.environ.update(engine.start_fork_server(os.fork))


def main() -> None:
    # No script runs here, and whatever a dataset writes is about this worker's samples.
    single_writer.writer.is_on = False
    folder = Path(sys.argv[1])
    sys.path[:] = json.loads((folder / "path.json").read_text())
    os.environ["KERAS_BACKEND"] = "torch"
    while True:  # The supervisor ends this process, unless another attempt has a part for it.
        try:
            run(pickling.unpack(folder, torch.device(engine.device())))
        except Exception:
            if not engine.is_aborted():
                raise
        gc.collect()
        engine.rejoin()
        rng.seed_all(engine.seed())
