"""Decides where torch.compile applies.

Compiled kernels read memory directly, so on a sharded batch every worker would compute all of it.
Such code runs eagerly instead, and divided, unless it is called through per_sample().
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from abreast._native import engine


class Compilation:
    def __init__(self) -> None:
        self.is_used = False
        self.is_declared = False  # It is True once the script has called per_sample().
        self.is_suspended = False
        self.is_noted = False

    def watch(self) -> None:
        plain = torch.compile

        @functools.wraps(plain)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            self.is_used = True
            return plain(*arguments, **keywords)

        torch.compile = watched

    @contextmanager
    def suspended(self, is_suspended: bool = True) -> Iterator[None]:
        """Runs compiled code eagerly, or with False, compiled again."""
        if is_suspended == self.is_suspended or "torch._dynamo" not in sys.modules:
            yield
            return
        self.is_suspended = is_suspended
        try:
            with torch.compiler.set_stance("force_eager" if is_suspended else "default"):
                yield
        finally:
            self.is_suspended = not is_suspended
            self.note()

    def note(self) -> None:
        if self.is_used and not (self.is_declared or self.is_noted):
            self.is_noted = True
            engine.note(
                "compiled code runs eagerly, so that its work can be divided; if it treats the "
                "samples apart, wrap it in abreast.per_sample to keep it compiled"
            )


compilation = Compilation()
