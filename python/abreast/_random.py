"""The global generators of Python, NumPy and PyTorch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def mixed(*parts: object) -> int:
    """A seed that follows from these alone."""
    return random.Random(repr(parts)).getrandbits(63)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def get_state() -> list[Any]:
    kind, keys, *rest = np.random.get_state()
    return [random.getstate(), (kind, torch.tensor(keys), *rest), torch.get_rng_state()]


def set_state(state: list[Any]) -> None:
    own, (kind, keys, *rest), pytorch = state
    random.setstate(own)
    np.random.set_state((kind, keys.numpy(), *rest))
    torch.set_rng_state(pytorch)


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
    state = torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(state)
