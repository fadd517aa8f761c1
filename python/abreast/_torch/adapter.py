"""Sends a torch.nn.Module to the workers of fit(), and loads the results back into it."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save

from abreast._model.adapter import (
    ModelAdapter,
    checkpoint_file,
    describe_structure,
    is_named,
)
from abreast._model.payload import Payload
from abreast._model.self_check import try_compute
from abreast._model.weights import HOOKS, Weights, layers_of
from abreast._native import engine
from abreast._state import identity, plain_values
from abreast._state.object_graph import MODULE_HOOKS
from abreast._state.tracker import Changes, StateTracker
from abreast._torch import losses
from abreast._torch.check import ModuleCheck
from abreast._torch.identity import describe_module
from abreast._torch.optimizers import Optimizers
from abreast._torch.pretrained import Pretrained
from abreast._torch.runner import check_module
from abreast._utils import nested, rng
from abreast.errors import InputError

# These loss names are PyTorch's, and Keras lacks them.
TORCH_LOSSES = {
    "cross_entropy": torch.nn.functional.cross_entropy,
    "nll_loss": torch.nn.functional.nll_loss,
    "binary_cross_entropy": torch.nn.functional.binary_cross_entropy,
    "binary_cross_entropy_with_logits": torch.nn.functional.binary_cross_entropy_with_logits,
    "l1_loss": torch.nn.functional.l1_loss,
    "mse_loss": torch.nn.functional.mse_loss,
}


class OptimizerView:
    """Gives a torch.optim optimizer, or one that was chosen by name, Keras' `learning_rate`."""

    def __init__(self, optimizer: torch.optim.Optimizer | None) -> None:
        self.user = optimizer
        self.named = [{"lr": 0.0}]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.user, name)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.user.param_groups if self.user else self.named

    @property
    def learning_rate(self) -> float:
        return float(self.param_groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        first = self.learning_rate
        for group in self.param_groups:
            group["lr"] = group["lr"] * float(rate) / first if first else float(rate)


class ModuleView:
    """Gives a module the attributes that Keras callbacks expect of a model."""

    def __init__(self, module: torch.nn.Module, optimizer: OptimizerView) -> None:
        vars(self).update(module=module, optimizer=optimizer, stop_training=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.module, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def get_weights(self) -> list[torch.Tensor]:
        return [tensor.clone() for tensor in self.module.state_dict().values()]

    def set_weights(self, weights: list[torch.Tensor]) -> None:
        self.module.load_state_dict(dict(zip(self.module.state_dict(), weights, strict=True)))


class ModuleAdapter(ModelAdapter):
    takes_names = False

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        check_module(model)
        self.layers = layers_of(model)
        self.tensors = Weights(model)
        self.optimizer = OptimizerView(None)
        self.user: Optimizers | None = None
        self.facts: dict[str, str] = {}

    @property
    def rate(self) -> float | None:
        """The learning rate, or None for a torch.optim optimizer, whose groups are sent with its
        state.
        """
        return None if self.user else self.optimizer.learning_rate

    @rate.setter
    def rate(self, rate: float | None) -> None:
        if not self.user and rate is not None:
            self.optimizer.named[0]["lr"] = rate

    def extract_objects(self, options: dict[str, Any], payload: Payload, has_loss: bool) -> None:
        payload.module, payload.init = self.model, options.pop("init", None)
        if isinstance(payload.init, str | os.PathLike):
            self.facts |= Pretrained(payload.init, self.model).facts()
        self.state = StateTracker(payload.objects, self.kept_by_engine)
        if not is_named(options.get("optimizer")):
            payload.optimizer = optimizer = options.pop("optimizer")
            self.user = Optimizers([optimizer], self.tensors)
            self.optimizer = OptimizerView(optimizer)
            self.facts["--optimizer"] = type(optimizer).__name__
        loss = options.get("loss")
        loss = TORCH_LOSSES.get(loss, loss) if isinstance(loss, str) else loss
        functions = [metric for metric in nested.leaves(options.get("metrics")) if callable(metric)]
        if has_loss and (loss is None or callable(loss)):
            options.pop("loss", None)
            payload.scores = [loss or losses.own_loss, *functions]
            self.facts["--loss"] = ",".join(map(losses.name_of, payload.scores))
            if functions:
                options["metrics"] = [
                    m for m in nested.leaves(options["metrics"]) if not callable(m)
                ]
        elif functions or not is_named(loss):
            raise InputError(
                "a module's loss must be Keras' names or one function, and metrics that are "
                "functions need the latter"
            )

    def send(self, request: engine.Request, payload: Payload, folder: Path, batch: Any) -> None:
        request.user.has_model = True
        shapes = [(weight.name, tuple(weight.shape)) for weight in self.tensors.stored]
        request.user.facts |= self.facts | {
            "the model": describe_structure(type(self.model).__name__, shapes)
        }
        if batch is not None and not any(x.tensor.is_meta for x in self.tensors.stored):
            loss = next(iter(payload.scores), None)
            payload.check = ModuleCheck(self.model, loss, payload.optimizer, batch, payload.trains)
            payload.expected = try_compute(payload.check)

    def describe(self, are_weights_fixed: bool) -> identity.RunDetails:
        others = {name: x for name, x in self.state.roots().items() if name != "model"}
        details = describe_module(self.model, others, are_weights_fixed)
        details.move_to_tuning(lambda name: name.endswith(("].lr", "].initial_lr")))
        return details

    def seed_state(self) -> tuple[int, str] | None:
        is_seeded = rng.is_torch_seeded()
        return (
            (torch.initial_seed(), plain_values.digest(torch.get_rng_state()))
            if is_seeded
            else None
        )

    def kept_by_engine(self) -> set[int]:
        return self.tensors.ids() | ({id(self.optimizer.state)} if self.user else set())

    def weights(self) -> list[Any]:
        states = self.optimizer.state.values() if self.user else ()
        moments = [x for state in states for x in state.values() if torch.is_tensor(x)]
        return [weight.tensor for weight in self.tensors.stored] + moments

    def ids(self) -> set[int]:
        owners = [*self.model.modules(), self.optimizer, self.optimizer.user]
        return {*map(id, owners), *map(id, self.weights())}

    def fixed_settings(self) -> dict[str, Any]:
        tensors = dict(self.model.named_parameters())
        hooked = [(name, x, HOOKS) for name, x in tensors.items()] + [
            (name or "the model", x, MODULE_HOOKS) for name, x in self.model.named_modules()
        ]
        return (
            {f"whether {name} learns": x.requires_grad for name, x in tensors.items()}
            | {f"the parameter {name}": (id(x), x.shape) for name, x in tensors.items()}
            | {
                f"the hooks of {name}": [key for kind in kinds for key in getattr(x, kind) or ()]
                for name, x, kinds in hooked
            }
        )

    def object_changes(self) -> Changes:
        """Ignores eval mode, so a callback that evaluates the model need not call train()
        afterwards.
        """
        changes = self.state.changes()
        return {x: y for x, y in changes.items() if self.model.training or x[1] != "training"}

    def load_weights(self, file: Path) -> None:
        with tempfile.NamedTemporaryFile(dir=file.parent) as lasting:
            shutil.copyfile(file, lasting.name)
            self.load(Path(lasting.name), Path(lasting.name))

    def load(self, weights: Path, optimizer_state: Path | None) -> None:
        self.tensors.load(weights)
        if self.user is None:
            return
        self.user.rebind_parameters()
        if optimizer_state is None or not optimizer_state.exists():
            return
        with safe_open(optimizer_state, "np") as stored:
            names = set(stored.keys())
            for index, weight in enumerate(self.tensors.stored):
                if (name := f"own/state/{weight.name}") in names:
                    self.user.load(index, stored.get_tensor(name).tobytes(), str(optimizer_state))

    def save_weights(self, file: Path) -> None:
        tensors = {}
        for index, weight in enumerate(self.tensors.stored):
            tensors[weight.name] = (
                weight.tensor.detach().to("cpu", weight.stored_dtype, copy=True).contiguous()
            )
            if self.user:
                state = bytearray(self.user.save(index, even_if_empty=True))
                tensors[f"own/state/{weight.name}"] = torch.frombuffer(state, dtype=torch.uint8)
        file.write_bytes(save(tensors))

    def load_result(self, out: Path, step: int | None) -> None:
        self.load(out / "model.safetensors", None if step is None else checkpoint_file(out, step))
        super().load_result(out, step)

    def for_callbacks(self) -> Any:
        return ModuleView(self.model, self.optimizer)
