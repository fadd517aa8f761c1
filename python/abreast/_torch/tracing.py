"""Traces a module with torch.export, into a graph with a node for each layer."""

import functools
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import traceback

from abreast._model import placement
from abreast._native import engine
from abreast._torch.runner import ModuleRunner
from abreast._torch.segments import LAYER, Segment, split_into_segments
from abreast.errors import Error, InputError

HINT = (
    "only a model that torch.export can trace is split: replace branches on tensors' values with "
    "torch.where, and keep the batch's size out of Python"
)


@contextmanager
def naming_layers(layers: dict[str, nn.Module]) -> Iterator[None]:
    """Annotates each traced operation with the name of the layer that it is in."""
    entered: list[Any] = []

    def enter(name: str, *_: object) -> None:
        entered.append(traceback.annotate({LAYER: name}))
        entered[-1].__enter__()

    def leave(*_: object) -> None:
        entered.pop().__exit__(None, None, None)

    with traceback.preserve_node_meta(), ExitStack() as hooks:
        for name, module in layers.items():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def export(model: ModuleRunner, training: bool) -> torch.export.ExportedProgram:
    """Exports the module with its weights as inputs, so that they can be fake tensors."""
    stored = model.weights.stored

    class Whole(nn.Module):
        def forward(self, weights: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
            model.weights.bind(weights)
            return model.run(inputs, training)

    with FakeTensorMode():
        empty = functools.partial(torch.empty, device=model.device)
        weights = [
            empty(
                w.shape,
                dtype=w.stored_dtype,
                requires_grad=w.dtype.is_floating_point and not w.is_buffer,
            )
            for w in stored
        ]
        inputs = [empty((3, *x.shape[1:]), dtype=x.dtype) for x in model.example]
    shapes = ([None] * len(weights), [{0: torch.export.Dim.DYNAMIC}] * len(inputs))
    # torch.export logs pages of text on a failure.
    logging.disable(logging.ERROR)
    try:
        with (
            naming_layers(model.layers),
            warnings.catch_warnings(),
            redirect_stderr(StringIO()),
            torch.enable_grad(),
        ):
            warnings.simplefilter("ignore")
            return torch.export.export(
                Whole(), (weights, inputs), dynamic_shapes=shapes, strict=False
            )
    except Error:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        name = type(model.model).__name__
        raise InputError(
            f"{name} cannot be split, because tracing it failed: {reason}", HINT
        ) from None
    finally:
        logging.disable(logging.NOTSET)
        model.weights.bind([])


class Traced:
    """Holds a module's segments.

    Evaluation has its own trace, which is made on first use and cut in the same places.
    """

    def __init__(self, model: ModuleRunner) -> None:
        self.model = model
        self.first = engine.trains()
        self.segments = {self.first: self.cut(self.first)}
        self.bound: dict[int, Tensor] = {}

    def cut(self, training: bool) -> list[Segment]:
        model = self.model
        is_placed = engine.was_given("place") or bool(placement.rules_for(model.layers))
        starters = {name for name, layer in model.layers.items() if is_placed or layer._parameters}
        return split_into_segments(export(model, training), len(model.weights.stored), starters)

    def bind(self, parameters: list[int], tensors: list[Tensor]) -> None:
        self.bound = dict(zip(parameters, tensors, strict=False))

    def run(self, index: int, inputs: list[Tensor], training: bool) -> list[Tensor]:
        if training not in self.segments:
            segments, known = self.cut(training), self.segments[self.first]
            if len(segments) != len(known) or not all(map(Segment.can_replace, segments, known)):
                raise InputError(
                    "the model is split, and takes another way in evaluation than in training",
                    "evaluate it in a job of its own",
                )
            self.segments[training] = segments
        return self.segments[training][index].run(self.bound, inputs)


def traced_graph(model: ModuleRunner) -> engine.Graph:
    with model.state.preserved():
        traced = Traced(model)
    segments = traced.segments[traced.first]
    stored = model.weights.stored
    owners = {
        name: {id(t) for t in layer.parameters(recurse=False)}
        for name, layer in model.layers.items()
    }
    uncalled = [name for name in model.layers if all(name not in s.layers for s in segments)]
    unread = sorted(set(range(len(stored))).difference(*(s.parameters for s in segments)))

    graph, values = model.bare_graph()
    for index, segment in enumerate(segments):
        is_last = segment is segments[-1]
        parameters = segment.parameters + (unread if is_last else [])
        held = {id(stored[parameter].tensor) for parameter in parameters}
        borrowed = [name for name in uncalled if is_last or owners[name] & held]
        uncalled = [name for name in uncalled if name not in borrowed]
        are_data = all(value < len(model.example) for value in segment.inputs)
        values += graph.add_node(
            segment.layers + borrowed,
            segment.recipe,
            functools.partial(traced.bind, parameters),
            model.as_node(functools.partial(traced.run, index)),
            [values[value] for value in segment.inputs],
            parameters,
            [model.example[value] for value in segment.inputs] if are_data else [],
            segment.example_outputs,
        )
    graph.outputs = values[len(values) - len(segments[-1].example_outputs) :]
    return graph
