"""Runs a job in a worker, for a Keras model that has custom layers or losses."""

import functools

import torch

from abreast._keras.custom_layers import KerasCode
from abreast._keras.rebuild import LayerConfig
from abreast._model.payload import Payload, object_state
from abreast._native import engine
from abreast._state.tracker import StateTracker


def run_keras(
    payload: Payload, data: engine.Source | None, validation: engine.Source | None
) -> None:
    payload.keras_objects = [
        x.make() if isinstance(x, LayerConfig) else x for x in payload.keras_objects
    ]
    code = KerasCode(payload.keras_objects, torch.device(engine.device()))
    state = StateTracker(payload.objects, payload.weight_ids)
    undo_planning = functools.cache(state.snapshot())  # The cache makes it run only once.
    code.before_running = lambda: undo_planning() if engine.steps() > 0 else None
    objects = object_state(state, payload.dataset_tracker(), before=undo_planning)
    engine.run_job(None, code.for_engine(), data, validation, [], None, 0, objects)
