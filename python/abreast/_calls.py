"""What this process remembers of its earlier calls of fit()."""

import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from abreast._identity import Details
from abreast._trainee import Trainee


@dataclass
class Earlier:
    count: int = 0
    # By folder: what the run there is known by, and what the model was like when it came back.
    runs: dict[Path, tuple[Details, Details]] = field(default_factory=dict)


by_model: weakref.WeakKeyDictionary[Any, Earlier] = weakref.WeakKeyDictionary()
first_draws: dict[tuple[Path, int], str] = {}  # by folder and seed


def earlier(trainee: Trainee) -> Earlier:
    return by_model.setdefault(trainee.model, Earlier()) if trainee.layers else Earlier()


def are_weights_fixed(trainee: Trainee, out: str) -> bool:
    """A notebook's cell that builds its model again draws on from where the seed was set."""
    if (seeded := trainee.seed_state()) is None:
        return False
    return first_draws.setdefault((Path(out).resolve(), seeded[0]), seeded[1]) == seeded[1]


def describe(trainee: Trainee, out: str) -> Details:
    """What training has changed in the model does not make it another run's."""
    if (run := earlier(trainee).runs.get(Path(out).resolve())) is None:
        return trainee.describe(are_weights_fixed(trainee, out))
    details = trainee.describe(are_weights_fixed=True)
    for now, first, last in zip(*(vars(x).values() for x in (details, *run)), strict=True):
        for name in [name for name in now.keys() | last.keys() if now.get(name) == last.get(name)]:
            now.pop(name, None)
            now.update({name: first[name]} if name in first else {})
    return details


def note_return(trainee: Trainee, out: str, details: Details) -> None:
    earlier(trainee).runs[Path(out).resolve()] = details, trainee.describe(are_weights_fixed=True)
