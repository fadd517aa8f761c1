"""The user's model, as fit() sends it off and brings its weights back."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from abreast import _losses, _trees
from abreast._module import check_module
from abreast._native import engine
from abreast._optimizers import Optimizers, check_optimizers
from abreast._weights import Weights, layers_of
from abreast._worker import Cargo
from abreast.errors import InputError

# PyTorch's names that Keras lacks.
TORCH_LOSSES = {
    "cross_entropy": torch.nn.functional.cross_entropy,
    "nll_loss": torch.nn.functional.nll_loss,
    "binary_cross_entropy": torch.nn.functional.binary_cross_entropy,
    "binary_cross_entropy_with_logits": torch.nn.functional.binary_cross_entropy_with_logits,
    "l1_loss": torch.nn.functional.l1_loss,
    "mse_loss": torch.nn.functional.mse_loss,
}


def structure(kind: str, parts: object) -> str:
    """A script that is run again builds its model anew, so its first weights tell nothing."""
    return f"a {kind} with fingerprint {hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


def is_named(value: Any) -> bool:
    return all(isinstance(leaf, str) for leaf in _trees.leaves(value))


class Trainee:
    """This one is a Keras file, whose result stays in `out`."""

    takes_names = True  # for its inputs and outputs

    def __init__(self, model: Any) -> None:
        self.model = model
        self.layers: dict[str, Any] = {}

    def take_options(self, options: dict[str, Any], cargo: Cargo, has_loss: bool) -> None:
        """Takes out those that are objects."""
        for name in ("loss", "optimizer", "metrics"):
            if not is_named(options.get(name)):
                raise InputError(f"{name}= must be a name, since the model is a file")

    def send(self, request: engine.Request, cargo: Cargo, folder: Path) -> None:
        request.model = os.fspath(self.model)

    def load_draft(self, file: Path) -> None:
        """From a worker's own file, which may change afterwards."""

    def load_result(self, out: Path, with_optimizer: bool) -> None:
        pass

    def for_callbacks(self) -> Any:
        raise InputError("callbacks need a model, and this is a file")


class Rate:
    """A Keras optimizer's one face that callbacks use."""

    def __init__(self, optimizer: torch.optim.Optimizer | None) -> None:
        self.groups = optimizer.param_groups if optimizer else [{"lr": 0.0}]

    @property
    def learning_rate(self) -> float:
        return float(self.groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        first = self.learning_rate
        for group in self.groups:
            group["lr"] = group["lr"] * float(rate) / first if first else float(rate)


class ModuleView:
    """A module, with what Keras' callbacks expect of a model."""

    def __init__(self, module: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self.module = module
        self.optimizer = Rate(optimizer)
        self.stop_training = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def get_weights(self) -> list[torch.Tensor]:
        return [tensor.clone() for tensor in self.module.state_dict().values()]

    def set_weights(self, weights: list[torch.Tensor]) -> None:
        self.module.load_state_dict(dict(zip(self.module.state_dict(), weights, strict=True)))


class ModuleTrainee(Trainee):
    takes_names = False

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        check_module(model)
        self.layers = layers_of(model)
        self.weights = Weights(model)
        self.optimizer: Any = None
        self.own: Optimizers | None = None
        self.facts: dict[str, str] = {}

    def take_options(self, options: dict[str, Any], cargo: Cargo, has_loss: bool) -> None:
        cargo.module, cargo.init = self.model, options.pop("init", None)
        if not is_named(options.get("optimizer")):
            self.optimizer = cargo.optimizer = options.pop("optimizer")
            check_optimizers([self.optimizer], self.weights)
            self.own = Optimizers([self.optimizer], self.weights)
            self.facts["--optimizer"] = type(self.optimizer).__name__
        loss = options.get("loss")
        loss = TORCH_LOSSES.get(loss, loss) if isinstance(loss, str) else loss
        functions = [metric for metric in _trees.leaves(options.get("metrics")) if callable(metric)]
        if has_loss and (loss is None or callable(loss)):
            options.pop("loss", None)
            cargo.scores = [loss or _losses.own_loss, *functions]
            self.facts["--loss"] = ",".join(map(_losses.name_of, cargo.scores))
            if functions:
                options["metrics"] = [
                    m for m in _trees.leaves(options["metrics"]) if not callable(m)
                ]
        elif functions or not is_named(loss):
            raise InputError(
                "a module's loss must be Keras' names or one function, and metrics that are "
                "functions need the latter"
            )

    def send(self, request: engine.Request, cargo: Cargo, folder: Path) -> None:
        request.own.has_model = True
        shapes = [(weight.name, tuple(weight.shape)) for weight in self.weights.stored]
        request.own.facts |= self.facts | {
            "the model": structure(type(self.model).__name__, shapes)
        }

    def load_draft(self, file: Path) -> None:
        with tempfile.NamedTemporaryFile(dir=file.parent) as lasting:
            shutil.copyfile(file, lasting.name)
            self.load(Path(lasting.name))

    def load(self, file: Path) -> None:
        self.weights.load(file)
        if self.own:
            self.own.follow_weights()

    def load_result(self, out: Path, with_optimizer: bool) -> None:
        self.load(out / "model.safetensors")
        checkpoints = sorted((out / "checkpoints").glob("step-*/state.safetensors"))
        if not (self.own and with_optimizer and checkpoints):
            return
        with safe_open(checkpoints[-1], "np") as stored:
            names = set(stored.keys())
            for index, weight in enumerate(self.weights.stored):
                if (name := f"own/state/{weight.name}") in names:
                    self.own.load(index, stored.get_tensor(name).tobytes())

    def for_callbacks(self) -> Any:
        return ModuleView(self.model, self.optimizer)
