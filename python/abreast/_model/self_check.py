"""Checks that a worker's copies of a user's objects compute what the originals do.

Before training, the user's process and the first worker each compute the loss and the gradients of
a few samples, and one update. Both use the user's framework, without the engine.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn

from abreast._native import engine
from abreast._utils import rng
from abreast.errors import InputError

MAX_ELEMENTS = 2**22  # Gradients are compared for at most this many weight elements.
MAX_SECONDS = 2.0  # This limits the CPU time of the forward pass, summed over all cores.
HINT = (
    "the workers get the model, the loss and the optimizer by pickling, and import all else anew. "
    "Keep what the script sets up in those objects, or use abreast.Loop, which sends nothing"
)


class TooSlowError(Exception):
    pass


@dataclass
class CheckResult:
    loss: float
    is_on_gpu: bool = False
    gradients: dict[str, Tensor] = field(default_factory=dict)
    updates: dict[str, Tensor] = field(default_factory=dict)
    # Updates are differences of rounded weights, so they are only this precise.
    resolution: float = 0


class Check(Protocol):
    def compute(self, device: str | None = None) -> CheckResult:
        """Runs the check. A worker passes its device, and then there is no time limit."""


def try_compute(check: Check) -> CheckResult | str:
    """Returns the result, or the reason why there is none. The workers report any real error."""
    try:
        return check.compute()
    except TooSlowError:
        reason = "a few samples take too long"
    except Exception:
        reason = "it does not run"
    return f"the workers' model is not checked against yours, since {reason} in your own process"


def first_difference(
    actual: Mapping[str, Tensor], reference: Mapping[str, Tensor], least: float = 0
) -> str | None:
    """Describes the first tensor that differs by more than summation order can explain."""
    sizes = {name: float(tensor.double().norm()) for name, tensor in reference.items()}
    floor = 1e-4 * max(sizes.values(), default=0) + least + 1e-12
    for name, expected in reference.items():
        found = actual.get(name, torch.zeros_like(expected))
        if (gap := float((found.double() - expected).norm())) > 0.02 * sizes[name] + floor:
            return f"{name} is off by {gap:.3g}, where its size is {sizes[name]:.3g}"
    return None


def difference(actual: CheckResult, reference: CheckResult, tolerance: float = 1e-3) -> str | None:
    tolerance = max(tolerance, 1e-2 * reference.is_on_gpu)  # A GPU may multiply in TF32.
    if abs(actual.loss - reference.loss) > tolerance * abs(reference.loss) + 1e-6:
        return f"the loss of a few samples is {actual.loss:.6g}, and should be {reference.loss:.6g}"
    if found := first_difference(actual.gradients, reference.gradients):
        return f"the gradient of {found}"
    found = first_difference(actual.updates, reference.updates, reference.resolution)
    return found and f"the update of {found}"


def verify(check: Check, expected: CheckResult | str) -> None:
    """Runs the check in a worker, and raises an error if the result is not the expected one."""
    if isinstance(expected, str):
        engine.note(expected)
        return
    if expected.is_on_gpu and engine.device() == "cpu":
        return
    try:
        actual = check.compute(engine.device() if expected.is_on_gpu else "cpu")
    except torch.OutOfMemoryError:
        engine.note(
            "the workers' model is not checked against yours, since no device has room for it"
        )
        return
    if found := difference(actual, expected):
        raise InputError(f"a worker does not compute what your process does: {found}", HINT)


def smallest_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the smallest weights, since those are spread over all parts of a model."""
    chosen, room = set(), MAX_ELEMENTS
    for name in sorted(weights, key=lambda name: weights[name].numel()):
        if (room := room - weights[name].numel()) >= 0:
            chosen.add(name)
    return {name: weight for name, weight in weights.items() if name in chosen}


def random_like(tensor: Tensor, seed: int = 0) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device)


@contextmanager
def reference_mode(has_deadline: bool) -> Iterator[None]:
    """Runs the block in float32, with a fixed seed."""
    start = time.process_time()

    def check_time(*_: object) -> None:
        if has_deadline and time.process_time() - start > MAX_SECONDS:
            raise TooSlowError

    with (
        rng.fork(),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.backends.cudnn.flags(enabled=False),
        nn.modules.module.register_module_forward_pre_hook(check_time),
    ):
        rng.seed_all(0)
        yield


@contextmanager
def borrowed(
    weights: Sequence[Tensor], copied: Sequence[Tensor], device: str | None
) -> Iterator[None]:
    """Temporarily moves `weights` to `device` without gradients, and lets `copied` be modified."""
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
