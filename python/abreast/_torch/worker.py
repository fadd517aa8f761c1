"""Runs a job in a worker, for a PyTorch module."""

import functools
import warnings

import torch

from abreast._model.payload import Payload, object_state
from abreast._native import engine
from abreast._state.tracker import StateTracker
from abreast._torch import losses
from abreast._torch.model_spec import model_spec
from abreast._torch.optimizers import Optimizers
from abreast._torch.runner import ModuleRunner


def run_module(
    payload: Payload,
    module: torch.nn.Module,
    data: engine.Source | None,
    validation: engine.Source | None,
) -> None:
    if engine.trains() and not module.training:
        module.train()
    model = ModuleRunner(module, payload.batch_spec, payload.init)
    model.related = payload.objects()
    scores = [
        (losses.name_of(score), losses.wrap_loss(model, score, index == 0 and engine.trains()))
        for index, score in enumerate(payload.scores)
    ]
    objects = object_state(
        StateTracker(payload.objects, model.hidden),
        payload.dataset_tracker(),
        lambda: {id(x.current) for x in model.weights.constants if x.is_persistent},
    )
    optimizer, optimized, rate = None, None, 0.0
    if payload.optimizer is not None:
        optimizers = Optimizers([payload.optimizer], model.weights)
        optimizers.after_step = lambda: [scheduler.step() for scheduler in payload.schedulers]
        # The wrapper of step() that a scheduler looks for was left out of the pickle.
        warnings.filterwarnings("ignore", ".*`optimizer.step..`")
        model.after_binding, model.settings = optimizers.rebind_parameters, optimizers.settings
        optimizer = optimizers.for_engine(lambda: model.gradients)
        optimized, rate = optimizers.ids, optimizers.rate
    describe = functools.partial(model_spec, model, optimized=optimized)
    engine.run_job(describe, None, data, validation, scores, optimizer, rate, objects)
