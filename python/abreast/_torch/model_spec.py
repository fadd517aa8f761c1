"""Describes a PyTorch module to the engine."""

import functools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from abreast._model import placement
from abreast._model.weights import Weight
from abreast._native import engine
from abreast._torch.activations import ActivationTrial
from abreast._torch.runner import ModuleRunner


def model_spec(
    model: ModuleRunner,
    example: Sequence[Tensor] | None,
    optimized: Collection[int] | None,
    trial: ActivationTrial | None = None,
) -> engine.Model:
    """Builds the engine's description of the module.

    `optimized` has the ids of the optimizer's tensors. Code that runs the module itself gives its
    own `trial`, and needs no `example`.
    """
    is_run_by_engine = trial is None
    model.example = [x[:2].detach().cpu().clone() for x in example or [torch.zeros(2)]]
    found = model.dry_run(engine.trains()) if is_run_by_engine else model.example[:1]

    def role(weight: Weight) -> engine.Role:
        is_optimized = optimized is None or id(weight.tensor) in optimized or not is_run_by_engine
        if not weight.is_buffer and weight.tensor.requires_grad and is_optimized:
            return engine.Role.trainable
        return engine.Role.statistic if weight.is_statistic else engine.Role.frozen

    model.roles = [role(weight) for weight in model.weights.stored]
    model.move_to_host()
    model.undo_planning = model.state.snapshot()
    shaped = found
    names = ["output"]
    if is_run_by_engine:
        shaped, names = model.outputs.flatten(found, 2), model.outputs.names
    graph, inputs = model.bare_graph()
    for index, weight in enumerate([] if is_run_by_engine else model.weights.stored):
        is_optimized = id(weight.tensor) in (optimized or ()) and weight.dtype.is_floating_point
        if is_optimized and not weight.tensor.requires_grad:
            graph.let_thaw(index)
    if trial is None:
        trial = ActivationTrial(model)
        # Batch normalisation refuses a single sample.
        trial.call = lambda count: model.call_on(model.example, max(2, count), engine.trains())
    every = list(range(len(model.roles)))
    run = model.as_node(model.run)
    graph.outputs = graph.add_node(
        list(model.layers),
        "",
        model.bind,
        run,
        inputs,
        every,
        model.example,
        shaped,
    )
    logits = [not engine.are_probabilities(output) for output in found]
    return engine.Model(
        type(model.model).__name__,
        graph,
        list(model.layers),
        list(zip(names, logits, strict=True)),
        placement.rules_for(model.layers),
        functools.partial(trace, model) if is_run_by_engine else None,
        model.initialize,
        model.bind_storage,
        model.weights.others,
        model.run_gradient_hooks if optimized is not None or any(model.hooks()) else None,
        lambda: model.settings(),
        trial.measure,
        model.recompute,
    )


def trace(model: ModuleRunner) -> engine.Graph:
    from abreast._torch.tracing import traced_graph  # Importing this loads PyTorch's compiler.

    model.check_splittable()
    return traced_graph(model)
