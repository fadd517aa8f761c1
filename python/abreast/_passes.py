"""One pass over the data, as a loop's script iterates over it."""

import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from abreast._script import TrainingLoop
from abreast.errors import InputError

Batch = TypeVar("Batch")


class Pass(Iterator[Batch]):
    """One that goes on from a checkpoint leaves batches out, and an enumerate() around it must
    count those too: `if (i + 1) % 4 == 0` decides when many scripts step their optimizer."""

    def __init__(self, batches: Iterator[Batch], skipped: Callable[[], int]) -> None:
        self._batches = batches
        self._skipped = skipped
        self._has_begun = self._is_counting = False

    def __next__(self) -> Any:
        if self._is_counting:
            return None
        batch = next(self._batches)
        if not self._has_begun and self._skipped() > 0:
            self._count_skipped()
        self._has_begun = True
        return batch

    def _count_skipped(self) -> None:
        """An enumerate() takes its item before its number, so it can be advanced from inside."""
        counters = [x for x in gc.get_referrers(self) if type(x) is enumerate]
        self._is_counting = True
        for _ in range(self._skipped()):
            for counter in counters:
                next(counter)
        self._is_counting = False
        loop = None if counters else TrainingLoop.current()
        if name := loop and loop.decisive_counter():
            raise InputError(
                f"{name} cannot be restored: it would count from 0 in the middle of an epoch",
                "put enumerate() directly around loop.shares() or loop.batches(), and any progress "
                "bar outside it; the run then goes on",
            )
