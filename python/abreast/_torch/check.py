"""Computes a module's loss, gradients and update on a few samples, in plain PyTorch."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from abreast._data import input_types
from abreast._model.self_check import (
    CheckResult,
    borrowed,
    random_like,
    reference_mode,
    smallest_weights,
)
from abreast._state.tracker import StateTracker
from abreast._torch import losses
from abreast._torch.optimizers import state_on_device
from abreast._torch.outputs import tensors_in
from abreast._torch.runner import call_module
from abreast._utils import nested

NOISY_LAYERS = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd)


@dataclass
class ModuleCheck:
    model: nn.Module
    loss: Callable[..., Any] | None  # It is None for one of the engine's built-in losses.
    optimizer: torch.optim.Optimizer | None
    batch: Any
    trains: bool

    def compute(self, device: str | None = None) -> CheckResult:
        weights = dict(self.model.named_parameters())
        chosen = smallest_weights(
            {n: x for n, x in weights.items() if x.requires_grad and self.trains}
        )
        roots = {"model": self.model, "loss": self.loss, "optimizer": self.optimizer}
        with ExitStack() as stack:
            hidden = {*map(id, weights.values()), id(getattr(self.optimizer, "state", self))}
            stack.enter_context(StateTracker(lambda: roots, lambda: hidden).preserved())
            buffers = [*self.model.buffers()]
            stack.enter_context(
                borrowed([*weights.values(), *buffers], [*chosen.values(), *buffers], device)
            )
            stack.enter_context(reference_mode(has_deadline=device is None))
            location = next((weight.device for weight in weights.values()), torch.device("cpu"))
            self.disable_noise(location)
            loss = self.measure(location)
            result = CheckResult(float(loss.detach()), location.type == "cuda")
            if chosen and loss.requires_grad:
                loss.backward(inputs=[*chosen.values()])  # type: ignore[no-untyped-call]
            result.gradients = {n: x.grad.cpu() for n, x in chosen.items() if x.grad is not None}
            result.updates = self.update(chosen)
            result.resolution = (
                max((float(x.detach().norm()) for x in chosen.values()), default=0) * 3e-7
            )
        return result

    def disable_noise(self, device: torch.device) -> None:
        """Turns off batch statistics, which magnify rounding, and dropout, which differs between
        GPUs.
        """
        if self.trains and not self.model.training:
            self.model.train()
        for module in self.model.modules():
            module.training &= (
                self.trains and device.type == "cpu" and not isinstance(module, NOISY_LAYERS)
            )

    def measure(self, device: torch.device) -> Tensor:
        x, y, _ = nested.map_batch(lambda tensor: tensor.to(device, copy=True), self.batch)

        def run(inputs: Sequence[Tensor]) -> Any:
            return call_module(self.model, nested.unflatten(x, inputs))

        output = input_types.run_with_casts(run, nested.tensors(x))[1]
        if self.loss is None:
            return torch.stack(
                [(t * random_like(t)).mean().float() for t in tensors_in(output)]
            ).sum()

        def score(labels: Sequence[Tensor]) -> Tensor:
            given = [] if y is None else [nested.unflatten(y, labels)]
            return losses.parse_loss(self.loss(output, *given))[0].mean()  # type: ignore[misc]

        found: Tensor = input_types.run_with_casts(score, nested.tensors(y))[1]
        return found

    def update(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the updates for random gradients, since Adam magnifies rounding in any near 0."""
        if (optimizer := self.optimizer) is None:
            return {}
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        for seed, weight in enumerate(weights.values()):
            # A fused optimizer expects the gradient and the state to have the weight's layout.
            weight.grad = torch.empty_like(weight).copy_(random_like(weight, seed))
        whole, optimizer.state = optimizer.state, defaultdict(dict)
        try:
            for group in optimizer.param_groups:
                for weight in (x for x in group["params"] if x.grad is not None and x in whole):
                    optimizer.state[weight] = state_on_device(
                        copy.deepcopy(whole[weight]), weight, group
                    )
            optimizer.step()
        finally:
            optimizer.state = whole
        return {name: (weights[name].detach() - old).cpu() for name, old in before.items()}
