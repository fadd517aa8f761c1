"""The worker of fit(), evaluate(), predict() and plan(), where those have Python code to run."""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from abreast import _losses, _shipping, _sources
from abreast._module import ModuleModel
from abreast._native import engine
from abreast._optimizers import Optimizers
from abreast._sources import Nesting


@dataclass
class Cargo:
    """All that only a Python worker can take."""

    module: torch.nn.Module | None = None
    init: Any = None
    optimizer: torch.optim.Optimizer | None = None
    scores: list[Any] = field(default_factory=list)  # the loss, and then metrics
    keras_code: dict[str, Any] = field(default_factory=dict)
    needs_keras: bool = False
    data: Any = None
    validation: Any = None
    steps_per_epoch: int | None = None
    nesting: Nesting = field(default_factory=Nesting)

    def is_empty(self) -> bool:
        return (
            self.module is None
            and not self.needs_keras
            and self.data is None
            and self.validation is None
        )

    def send(self, folder: Path) -> list[str]:
        """Returns the workers' command."""
        _shipping.pack(self, folder)
        (folder / "path.json").write_text(json.dumps([os.fspath(entry) for entry in sys.path]))
        return [sys.executable, "-c", "from abreast._worker import main; main()", str(folder)]


def run(cargo: Cargo) -> None:
    data, validation = (
        None if source is None else _sources.open_source(source, cargo.nesting, shuffles, count)
        for source, shuffles, count in [
            (cargo.data, engine.trains() and engine.shuffles(), cargo.steps_per_epoch),
            (cargo.validation, False, None),
        ]
    )
    if cargo.module is None:
        custom = None
        if cargo.needs_keras:
            from abreast._keras_code import KerasCode

            custom = KerasCode(cargo.keras_code).for_engine()
        engine.run_job(None, custom, data, validation, [], None, 0)
        return

    if engine.trains() and not cargo.module.training:
        cargo.module.train()
    model = ModuleModel(cargo.module, cargo.nesting, cargo.init)
    scores = [
        (_losses.name_of(score), _losses.measuring(model, score, index == 0 and engine.trains()))
        for index, score in enumerate(cargo.scores)
    ]
    if cargo.optimizer is None:
        engine.run_job(lambda x: model.describe(x, None), None, data, validation, scores, None, 0)
        return
    own = Optimizers([cargo.optimizer], model.weights)
    model.after_adopting = own.follow_weights
    optimizer = own.for_engine(lambda: model.gradients)
    engine.run_job(
        lambda x: model.describe(x, own.ids), None, data, validation, scores, optimizer, own.rate
    )


def main() -> None:
    folder = Path(sys.argv[1])
    sys.path[:] = json.loads((folder / "path.json").read_text())
    os.environ["KERAS_BACKEND"] = "torch"
    run(_shipping.unpack(folder))
