"""Says which package a module, a class or a function comes from."""

from types import ModuleType
from typing import Any


def package_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return (name or "").partition(".")[0]
