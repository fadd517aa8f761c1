"""Manages the global RNGs of Python, NumPy and PyTorch, and that of a worker's GPU."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """Returns a seed that depends only on the arguments."""
    return random.Random(repr(parts)).getrandbits(63)


def is_torch_seeded() -> bool:
    """Guesses whether the script has set a seed.

    PyTorch's default seed has 53 or more random bits.
    """
    return torch.initial_seed() < 2**33


def torch_generators() -> list[torch.Generator]:
    """Returns the CPU's generator and any GPU's. A loader's forked process has no GPU."""
    has_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return [torch.default_generator, *torch.cuda.default_generators[: int(has_gpu)]]


def seed_torch(seed: int) -> None:
    for generator in torch_generators():
        generator.manual_seed(seed)


def get_torch_state() -> list[torch.Tensor]:
    return [generator.get_state() for generator in torch_generators()]


def set_torch_state(states: list[torch.Tensor]) -> None:
    """Restores the generators. The states may come from a run on another kind of device."""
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
    python, (kind, keys, *rest), *pytorch = state
    random.setstate(python)
    np.random.set_state((kind, keys.numpy(), *rest))
    set_torch_state(pytorch)


@contextmanager
def fork() -> Iterator[None]:
    """Restores all RNGs on exit, so that the block does not affect the script's random streams."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)


@contextmanager
def following_torch() -> Iterator[None]:
    """Seeds Python's and NumPy's generators from PyTorch's seed, until the block ends."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(torch.initial_seed())
    np.random.seed(torch.initial_seed() % 2**32)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def fork_torch() -> Iterator[None]:
    state = get_torch_state()
    try:
        yield
    finally:
        set_torch_state(state)
