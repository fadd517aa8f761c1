"""The iterator that Loop.batches() and Loop.shares() return."""

import gc
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from abreast._script.introspection import TrainingLoop
from abreast.errors import InputError

Batch = TypeVar("Batch")


class DataPass(Iterator[Batch]):
    """Iterates over one pass of the data.

    A resumed pass skips batches, and an enumerate() around it must count those too, because many
    scripts step their optimizer on a test such as `if (i + 1) % 4 == 0`.
    """

    def __init__(self, batches: Iterator[Batch], skipped: Callable[[], int], source: Any) -> None:
        self._batches = batches
        self._skipped = skipped
        self._source = source
        self._has_begun = self._is_counting = False

    def __len__(self) -> int:
        """Returns the source's length, including any batches that are skipped."""
        return len(self._source)

    def __bool__(self) -> bool:
        """Returns True, since Python would otherwise ask for a length, and the source may have
        none.
        """
        return True

    def close(self) -> None:
        if isinstance(self._batches, Generator):
            self._batches.close()

    def __next__(self) -> Any:
        if self._is_counting:
            return None
        batch = next(self._batches)
        if not self._has_begun and self._skipped() > 0:
            self._count_skipped()
        self._has_begun = True
        return batch

    def _count_skipped(self) -> None:
        """Advances any enumerate() around this pass, which fetches an item before it numbers it."""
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
                "put enumerate() directly around loop.batches(), and any progress bar "
                "outside it; the run then goes on",
            )
