"""Checkpoints the iterators that a script advances with next().

An iterator that exposes its position is advanced to it again on resume. For the others, such as
generators, enough is saved to detect that they are not where they were.
"""

import ast
import copy
import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count, cycle, islice
from operator import length_hint
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from abreast._state import plain_values
from abreast._state.tracker import Location, StateTracker
from abreast._utils import rng

# A position is an index that each next() increases by 1, and a value to verify it with.
Position = tuple[float | None, Any]
SEQUENCE_ITERATORS = (*(type(iter(x)) for x in ([0], (0,), range(1), "0")), type(reversed([0])))


def chain_of(value: Any) -> list[Any]:
    """Returns the iterator, and those that it takes its items from."""
    found = {id(value): value}
    for outer in (chain := [value]):
        # zip() keeps its iterators in a tuple.
        is_traversed = plain_values.is_library_iterator(outer) or type(outer) is tuple
        for inner in (
            gc.get_referents(outer) if is_traversed else [getattr(outer, "iterable", None)]
        ):
            is_link = isinstance(inner, Iterator) or type(inner).__module__.startswith("tqdm")
            is_group = type(inner) is tuple and isinstance(outer, zip | map)
            if (is_link or is_group) and id(inner) not in found:
                chain.append(found.setdefault(id(inner), inner))
    return chain


def belongs_to_loop(iterator: Any) -> bool:
    """Returns whether this wraps the Loop's epochs or batches, whose position the Loop restores."""
    return any(
        x.gi_running or x.__qualname__.startswith("Loop.")
        if isinstance(x, GeneratorType)
        else type(x).__module__.startswith("abreast.")
        for x in chain_of(iterator)
    )


def signatures(items: Iterable[Any]) -> list[Any]:
    return [plain_values.signature(item) for item in items if plain_values.is_plain(item)]


def trace(iterator: Any) -> Any:
    """Returns a value that changes as the iterator advances."""
    if isinstance(iterator, GeneratorType):
        if (frame := iterator.gi_frame) is None:
            return None
        return frame.f_lasti, signatures(
            x for x in frame.f_locals.values() if type(x) in (int, float)
        )
    if isinstance(iterator, count):
        return repr(iterator)
    return getattr(iterator, "_num_yielded", length_hint(iterator))


def position(iterator: Any) -> Position:
    if type(iterator) in SEQUENCE_ITERATORS:
        return -length_hint(iterator), signatures(islice(copy.copy(iterator), 8))
    with suppress(TypeError, ValueError, ZeroDivisionError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if isinstance(iterator, count):
            value, step, *_ = ast.literal_eval(f"({repr(iterator)[6:-1]}, 1)")
            return value / step, repr(iterator)
        if isinstance(iterator, cycle):  # A cycle exposes its state until Python 3.14.
            parts: Any = iterator.__reduce__()
            _, (rest,), (seen, has_wrapped) = parts
            index = 2 * len(seen) - length_hint(rest) if has_wrapped else len(seen)
            return index, signatures(seen[:1])
    return None, [trace(x) for x in chain_of(iterator) if plain_values.is_library_iterator(x)]


class Iterators:
    def __init__(self, state: StateTracker) -> None:
        self.state = state
        self.first = {location: position(x) for location, x in self.found().items()}
        self.first_generators = rng.get_state()
        # This has the starting positions of the iterators that feed this pass.
        self.feeding: dict[Location, Position] = {}

    def found(self) -> dict[Location, Iterator[Any]]:
        """Returns the script's iterators, except a loader's, which prefetch and restart with each
        pass.
        """
        return {
            location: value
            for location, scope, value, _ in self.state.entries()
            if plain_values.is_library_iterator(value)
            and not isinstance(scope.owner, DataLoader | Dataset | Sampler)
            and not belongs_to_loop(value)
        }

    def begin_pass(self, sources: Iterable[Any]) -> None:
        ids = {
            id(x)
            for source in sources
            for x in chain_of(source)
            if plain_values.is_library_iterator(x)
        }
        found = self.found() if ids else {}
        self.feeding = {location: position(x) for location, x in found.items() if id(x) in ids}

    def save(
        self, position_of: Callable[[Any], Position] = position
    ) -> dict[str, dict[Location, Position]]:
        """Returns the positions that have changed. A resumed pass reads its first batches again."""
        other = {at: position_of(x) for at, x in self.found().items() if at not in self.feeding}
        return {
            kind: {
                location: x for location, x in positions.items() if x != self.first.get(location)
            }
            for kind, positions in (("feeding", self.feeding), ("other", other))
        }

    def advance(self, targets: dict[Location, Position]) -> list[Location]:
        """Advances the iterators to `targets`, and returns the locations of those that did not get
        there.
        """
        found = self.found() if targets else {}
        for location in (x for x in targets if x in found):
            start, end = position(found[location])[0], targets[location][0]
            if start is not None and end is not None:
                with rng.fork():
                    rng.set_state(self.first_generators)  # A loader inside a cycle may shuffle.
                    for _ in islice(found[location], max(0, round(end - start))):
                        pass
        return [x for x in targets if x not in found or position(found[x]) != targets[x]]
