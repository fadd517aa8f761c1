"""Remembers this process's earlier calls of fit()."""

import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from abreast._model.adapter import ModelAdapter
from abreast._state.identity import RunDetails


@dataclass
class FitHistory:
    count: int = 0
    # For each output folder, this has the details that identify its run, and the model's details
    # when fit() returned.
    runs: dict[Path, tuple[RunDetails, RunDetails]] = field(default_factory=dict)


by_model: weakref.WeakKeyDictionary[Any, FitHistory] = weakref.WeakKeyDictionary()
first_draws: dict[tuple[Path, int], str] = {}  # The keys are an output folder and a seed.


def history_of(adapter: ModelAdapter) -> FitHistory:
    return by_model.setdefault(adapter.model, FitHistory()) if adapter.layers else FitHistory()


def are_weights_fixed(adapter: ModelAdapter, out: str) -> bool:
    """Returns whether the seed determines the initial weights.

    It does not when a notebook cell rebuilds the model without setting the seed again.
    """
    if (seeded := adapter.seed_state()) is None:
        return False
    return first_draws.setdefault((Path(out).resolve(), seeded[0]), seeded[1]) == seeded[1]


def describe(adapter: ModelAdapter, out: str) -> RunDetails:
    """Describes the run, ignoring the changes that its own earlier training made to the model."""
    if (run := history_of(adapter).runs.get(Path(out).resolve())) is None:
        return adapter.describe(are_weights_fixed(adapter, out))
    details = adapter.describe(are_weights_fixed=True)
    for now, first, last in zip(*(vars(x).values() for x in (details, *run)), strict=True):
        for name in [name for name in now.keys() | last.keys() if now.get(name) == last.get(name)]:
            now.pop(name, None)
            now.update({name: first[name]} if name in first else {})
    return details


def record_return(adapter: ModelAdapter, out: str, details: RunDetails) -> None:
    history_of(adapter).runs[Path(out).resolve()] = (
        details,
        adapter.describe(are_weights_fixed=True),
    )
