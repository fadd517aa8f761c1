"""Runs a Keras model on the torch back end as the module of a custom loop."""

from typing import Any

from abreast._keras import custom_layers
from abreast._torch.runner import ModuleRunner
from abreast._utils import rng
from abreast.errors import InputError


class KerasRunner(ModuleRunner):
    may_replace_buffers = False

    def forward(self, x: Any, training: bool) -> Any:
        return custom_layers.call(self.model, [x], {}, training)

    def seed(self, seed: int) -> None:
        with rng.fork_torch():
            rng.seed_torch(seed)
            custom_layers.reseed(self.model)

    def check_splittable(self) -> None:
        raise InputError("a custom loop cannot split a Keras model", "abreast.fit() can")
