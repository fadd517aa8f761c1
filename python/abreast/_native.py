"""The engine, which needs PyTorch's libraries to be loaded first."""

import torch  # noqa: F401

from abreast import _engine as engine

__all__ = ["engine"]
