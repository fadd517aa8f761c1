"""The global generators of Python, NumPy and PyTorch, and that of a worker's GPU."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def mixed(*parts: object) -> int:
    """A seed that follows from these alone."""
    return random.Random(repr(parts)).getrandbits(63)


def is_torch_seeded() -> bool:
    """Left to itself, PyTorch takes a seed of 53 random bits or more."""
    return torch.initial_seed() < 2**33


def torch_generators() -> list[torch.Generator]:
    """A loader's forked process has no GPU, even if its parent has."""
    has_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return [torch.default_generator, *torch.cuda.default_generators[: int(has_gpu)]]


def seed_torch(seed: int) -> None:
    for generator in torch_generators():
        generator.manual_seed(seed)


def get_torch_state() -> list[torch.Tensor]:
    return [generator.get_state() for generator in torch_generators()]


def set_torch_state(states: list[torch.Tensor]) -> None:
    """They may be from a run on another kind of device."""
    for generator, state in zip(torch_generators(), states, strict=False):
        generator.set_state(state)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    seed_torch(seed)


def get_state() -> list[Any]:
    kind, keys, *rest = np.random.get_state()
    return [random.getstate(), (kind, torch.tensor(keys, device="cpu"), *rest), *get_torch_state()]


def set_state(state: list[Any]) -> None:
    own, (kind, keys, *rest), *pytorch = state
    random.setstate(own)
    np.random.set_state((kind, keys.numpy(), *rest))
    set_torch_state(pytorch)


@contextmanager
def set_aside() -> Iterator[None]:
    """What is drawn meanwhile leaves the program's own streams as they were."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)


@contextmanager
def torch_set_aside() -> Iterator[None]:
    state = get_torch_state()
    try:
        yield
    finally:
        set_torch_state(state)
