"""Runs a Keras metric that keeps a state of its own.

Nothing says that such a state adds up over shares or steps. So the metric is given each batch whole
and in turn, and the engine keeps its variables from one step to the next, as a list of numbers.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import torch
from torch import Tensor

from abreast._state.object_graph import name_of
from abreast._state.tracker import StateTracker
from abreast.errors import InputError


def is_better_higher(metric: Any) -> bool:
    return getattr(metric, "_direction", None) == "up"


class StatefulMetric:
    def __init__(self, metric: Any, before_running: Callable[[], None]) -> None:
        self.metric = metric
        self.before_running = before_running
        self.is_better_higher = is_better_higher(metric)
        self.sizes = [math.prod(variable.shape) for variable in metric.variables]
        self.size = 1 + sum(self.sizes)  # The first number is 0 until it has seen a batch.
        self.has_been_watched = False
        self.result([])

    def load(self, state: list[float]) -> None:
        if not any(state[:1]):
            self.metric.reset_state()
            return
        parts = torch.split(torch.tensor(state[1:], dtype=torch.float64, device="cpu"), self.sizes)
        for variable, part in zip(self.metric.variables, parts, strict=True):
            variable.assign(part.view(tuple(variable.shape)))

    def advance(
        self, state: list[float], labels: Tensor, output: Tensor, weights: Tensor | None
    ) -> Tensor:
        self.before_running()
        self.load(state)
        named = {} if weights is None else {"sample_weight": weights}
        with torch.no_grad():
            self.watched(lambda: self.metric.update_state(labels, output, **named))
            values = [
                x.value.flatten().to(output.device, torch.float64) for x in self.metric.variables
            ]
            return torch.cat([output.new_ones(1, dtype=torch.float64), *values])

    def watched(self, update: Callable[[], None]) -> None:
        """Throws if the first update changes anything but the variables that it began with."""
        if self.has_been_watched:
            return update()
        variables = set(map(id, self.metric.variables))
        others = StateTracker(lambda: {self.metric.name: self.metric}, lambda: variables).begin()
        update()
        changed = [name_of(*location) for location, _, _ in others.changed()]
        if changed or len(self.metric.variables) != len(self.sizes):
            raise InputError(
                f"the metric '{self.metric.name}' keeps a state outside the variables that it was "
                f"made with{''.join(f', in {name}' for name in changed[:1])}",
                "make them in __init__(), with add_variable()",
            )
        self.has_been_watched = True
        return None

    def result(self, state: list[float]) -> float:
        self.load(state)
        result = self.metric.result()
        if isinstance(result, dict) or keras.ops.size(result) != 1:
            raise InputError(f"the result of the metric '{self.metric.name}' must be one number")
        return float(result)
