"""Imports the C++ extension, after the PyTorch libraries that it needs."""

import torch  # noqa: F401

from abreast import _engine as engine

__all__ = ["engine"]
