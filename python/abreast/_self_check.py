"""Checks that a worker's copies of a user's objects compute what the originals do.

Before training, the user's process and the first worker each work out the loss and the gradients of
a few samples, and one update, in the user's own framework and with no part of the engine.
"""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from abreast import _input_types, _losses, _random, _trees
from abreast._module import call_module
from abreast._native import engine
from abreast._optimizers import beside
from abreast._outputs import tensors_in
from abreast._state import State
from abreast.errors import InputError

MOST_ELEMENTS = 2**22  # of the weights whose gradients are compared
MOST_SECONDS = 2.0  # of all cores together, in the forward pass
CALMED = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd)
HINT = (
    "the workers get the model, the loss and the optimizer by pickling, and import all else anew. "
    "Keep what the script sets up in those objects, or use abreast.Loop, which sends nothing"
)


class TooSlowError(Exception):
    pass


@dataclass
class Observation:
    loss: float
    is_on_gpu: bool = False
    gradients: dict[str, Tensor] = field(default_factory=dict)
    updates: dict[str, Tensor] = field(default_factory=dict)
    resolution: float = 0  # of the updates, which are differences of rounded weights


class Check(Protocol):
    def observe(self, device: str | None = None) -> Observation:
        """A worker names the device, and has all the time that it needs."""


def try_to_observe(check: Check) -> Observation | str:
    """Or says why it could not. If the model is at fault, the workers will show how."""
    try:
        return check.observe()
    except TooSlowError:
        reason = "a few samples take too long"
    except Exception:
        reason = "it does not run"
    return f"the workers' model is not checked against yours, since {reason} in your own process"


def first_difference(
    ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], least: float = 0
) -> str | None:
    """Beyond what another order of summing can do, even in a deep model."""
    sizes = {name: float(tensor.double().norm()) for name, tensor in theirs.items()}
    floor = 1e-4 * max(sizes.values(), default=0) + least + 1e-12
    for name, expected in theirs.items():
        found = ours.get(name, torch.zeros_like(expected))
        if (gap := float((found.double() - expected).norm())) > 0.02 * sizes[name] + floor:
            return f"{name} is off by {gap:.3g}, where its size is {sizes[name]:.3g}"
    return None


def difference(ours: Observation, theirs: Observation, tolerance: float = 1e-3) -> str | None:
    tolerance = max(tolerance, 1e-2 * theirs.is_on_gpu)  # whose products may be in TF32
    if abs(ours.loss - theirs.loss) > tolerance * abs(theirs.loss) + 1e-6:
        return f"the loss of a few samples is {ours.loss:.6g}, and should be {theirs.loss:.6g}"
    if found := first_difference(ours.gradients, theirs.gradients):
        return f"the gradient of {found}"
    found = first_difference(ours.updates, theirs.updates, theirs.resolution)
    return found and f"the update of {found}"


def verify(check: Check, expected: Observation | str) -> None:
    """In a worker."""
    if isinstance(expected, str):
        engine.note(expected)
        return
    if expected.is_on_gpu and engine.device() == "cpu":
        return
    try:
        ours = check.observe(engine.device() if expected.is_on_gpu else "cpu")
    except torch.OutOfMemoryError:
        engine.note(
            "the workers' model is not checked against yours, since no device has room for it"
        )
        return
    if found := difference(ours, expected):
        raise InputError(f"a worker does not compute what your process does: {found}", HINT)


def affordable(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The smallest, which lie in all parts of a model."""
    chosen, room = set(), MOST_ELEMENTS
    for name in sorted(weights, key=lambda name: weights[name].numel()):
        if (room := room - weights[name].numel()) >= 0:
            chosen.add(name)
    return {name: weight for name, weight in weights.items() if name in chosen}


def made_up(tensor: Tensor, seed: int = 0) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device)


@contextmanager
def plain_arithmetic(is_hurried: bool) -> Iterator[None]:
    """In float32, and from a known seed."""
    start = time.process_time()

    def check_time(*_: object) -> None:
        if is_hurried and time.process_time() - start > MOST_SECONDS:
            raise TooSlowError

    with (
        _random.set_aside(),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.backends.cudnn.flags(enabled=False),
        nn.modules.module.register_module_forward_pre_hook(check_time),
    ):
        _random.seed_all(0)
        yield


@contextmanager
def lent(weights: Sequence[Tensor], copied: Sequence[Tensor], device: str | None) -> Iterator[None]:
    """Meanwhile the weights have no gradients and lie on `device`, and some may be changed."""
    earlier = [(weight, weight.data, weight.grad) for weight in weights]
    try:
        for weight in weights:
            weight.grad, weight.data = None, weight.data.to(device or weight.device)
        for weight in copied:
            weight.data = weight.data.clone()
        yield
    finally:
        for weight, data, gradient in earlier:
            weight.grad, weight.data = None, data
            weight.grad = gradient


@dataclass
class ModuleCheck:
    model: nn.Module
    loss: Callable[..., Any] | None  # none for the engine's own
    optimizer: torch.optim.Optimizer | None
    batch: Any
    trains: bool

    def observe(self, device: str | None = None) -> Observation:
        weights = dict(self.model.named_parameters())
        chosen = affordable({n: x for n, x in weights.items() if x.requires_grad and self.trains})
        roots = {"model": self.model, "loss": self.loss, "optimizer": self.optimizer}
        with ExitStack() as stack:
            hidden = {*map(id, weights.values()), id(getattr(self.optimizer, "state", self))}
            stack.enter_context(State(lambda: roots, lambda: hidden).preserved())
            buffers = [*self.model.buffers()]
            stack.enter_context(
                lent([*weights.values(), *buffers], [*chosen.values(), *buffers], device)
            )
            stack.enter_context(plain_arithmetic(is_hurried=device is None))
            place = next((weight.device for weight in weights.values()), torch.device("cpu"))
            self.calm(place)
            loss = self.measure(place)
            seen = Observation(float(loss.detach()), place.type == "cuda")
            if chosen and loss.requires_grad:
                loss.backward(inputs=[*chosen.values()])  # type: ignore[no-untyped-call]
            seen.gradients = {n: x.grad.cpu() for n, x in chosen.items() if x.grad is not None}
            seen.updates = self.update(chosen)
            seen.resolution = (
                max((float(x.detach().norm()) for x in chosen.values()), default=0) * 3e-7
            )
        return seen

    def calm(self, device: torch.device) -> None:
        """A few samples' statistics would magnify rounding, and no two GPUs need draw alike."""
        if self.trains and not self.model.training:
            self.model.train()
        for module in self.model.modules():
            module.training &= (
                self.trains and device.type == "cpu" and not isinstance(module, CALMED)
            )

    def measure(self, device: torch.device) -> Tensor:
        x, y, _ = _trees.map_batch(lambda tensor: tensor.to(device, copy=True), self.batch)

        def run(inputs: Sequence[Tensor]) -> Any:
            return call_module(self.model, _trees.filled(x, inputs))

        output = _input_types.in_types_that_work(run, _trees.tensors(x))[1]
        if self.loss is None:
            return torch.stack([(t * made_up(t)).mean().float() for t in tensors_in(output)]).sum()

        def score(labels: Sequence[Tensor]) -> Tensor:
            given = [] if y is None else [_trees.filled(y, labels)]
            return _losses.read_loss(self.loss(output, *given))[0].mean()  # type: ignore[misc]

        found: Tensor = _input_types.in_types_that_work(score, _trees.tensors(y))[1]
        return found

    def update(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of made-up gradients, since Adam would magnify the rounding in those that are near 0."""
        if (optimizer := self.optimizer) is None:
            return {}
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        for seed, weight in enumerate(weights.values()):
            weight.grad = made_up(weight, seed)
        whole, optimizer.state = optimizer.state, defaultdict(dict)
        try:
            for group in optimizer.param_groups:
                for weight in (x for x in group["params"] if x.grad is not None and x in whole):
                    optimizer.state[weight] = beside(copy.deepcopy(whole[weight]), weight, group)
            optimizer.step()
        finally:
            optimizer.state = whole
        return {name: (weights[name].detach() - old).cpu() for name, old in before.items()}
