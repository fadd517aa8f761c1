"""The iterators that a script advances with next(), in the checkpoints of its loop.

Those that tell their position are advanced to it again. Of the others, such as generators, enough
is saved to tell that they are not where they were.
"""

import ast
import copy
import gc
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, cycle, islice
from operator import length_hint
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from abreast import _random, _values
from abreast._state import Place, State

Position = tuple[float | None, Any]  # an index that each next() adds 1 to, and a check
SEQUENCE_ITERATORS = (*(type(iter(x)) for x in ([0], (0,), range(1), "0")), type(reversed([0])))


def is_tracked(value: Any) -> bool:
    """An iterator of the user's own class is saved by its attributes, and a file is not state."""
    modules = ("builtins", "itertools", "torch.utils.data.dataloader")
    return type(value).__module__ in modules and isinstance(value, Iterator)


def chain_of(value: Any) -> list[Any]:
    """It, and the iterators that it takes its items from."""
    found = {id(value): value}
    for outer in (chain := [value]):
        is_open = is_tracked(outer) or type(outer) is tuple  # as zip() keeps its own
        for inner in gc.get_referents(outer) if is_open else [getattr(outer, "iterable", None)]:
            is_link = isinstance(inner, Iterator) or type(inner).__module__.startswith("tqdm")
            is_group = type(inner) is tuple and isinstance(outer, zip | map)
            if (is_link or is_group) and id(inner) not in found:
                chain.append(found.setdefault(id(inner), inner))
    return chain


def is_the_loops(iterator: Any) -> bool:
    """The loop finds its own place in its epochs and passes, whatever is wrapped around them."""
    return any(
        x.gi_running or x.__qualname__.startswith("Loop.")
        if isinstance(x, GeneratorType)
        else type(x).__module__.startswith("abreast.")
        for x in chain_of(iterator)
    )


def marks(items: Iterable[Any]) -> list[Any]:
    return [_values.mark(item) for item in items if _values.is_plain(item)]


def trace(iterator: Any) -> Any:
    """Something that changes as it is advanced."""
    if isinstance(iterator, GeneratorType):
        if (frame := iterator.gi_frame) is None:
            return None
        return frame.f_lasti, marks(x for x in frame.f_locals.values() if type(x) in (int, float))
    if isinstance(iterator, count):
        return repr(iterator)
    return getattr(iterator, "_num_yielded", length_hint(iterator))


def position(iterator: Any) -> Position:
    if type(iterator) in SEQUENCE_ITERATORS:
        return -length_hint(iterator), marks(islice(copy.copy(iterator), 8))
    with suppress(TypeError, ValueError, ZeroDivisionError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if isinstance(iterator, count):
            value, step, *_ = ast.literal_eval(f"({repr(iterator)[6:-1]}, 1)")
            return value / step, repr(iterator)
        if isinstance(iterator, cycle):  # which tells this until Python 3.14
            parts: Any = iterator.__reduce__()
            _, (rest,), (seen, has_wrapped) = parts
            index = 2 * len(seen) - length_hint(rest) if has_wrapped else len(seen)
            return index, marks(seen[:1])
    return None, [trace(x) for x in chain_of(iterator) if is_tracked(x)]


class Iterators:
    def __init__(self, state: State) -> None:
        self.state = state
        self.first = {place: position(x) for place, x in self.found().items()}
        self.first_generators = _random.get_state()
        self.feeding: dict[Place, Position] = {}  # those that this pass reads, as it began

    def found(self) -> dict[Place, Iterator[Any]]:
        """Those of a loader run ahead of the loop, and begin anew with each pass."""
        return {
            place: value
            for place, holder, value, _ in self.state.entries()
            if is_tracked(value)
            and not isinstance(holder.owner, DataLoader | Dataset | Sampler)
            and not is_the_loops(value)
        }

    def begin_pass(self, sources: Iterable[Any]) -> None:
        ids = {id(x) for source in sources for x in chain_of(source) if is_tracked(x)}
        found = self.found() if ids else {}
        self.feeding = {place: position(x) for place, x in found.items() if id(x) in ids}

    def save(self) -> dict[str, dict[Place, Position]]:
        """The positions that have changed. A resumed pass reads its first batches again."""
        other = {at: position(x) for at, x in self.found().items() if at not in self.feeding}
        return {
            kind: {place: x for place, x in positions.items() if x != self.first.get(place)}
            for kind, positions in (("feeding", self.feeding), ("other", other))
        }

    def advance(self, targets: dict[Place, Position]) -> list[Place]:
        """Returns the places of those that could not be brought there."""
        found = self.found() if targets else {}
        for place in (x for x in targets if x in found):
            start, end = position(found[place])[0], targets[place][0]
            if start is not None and end is not None:
                with _random.set_aside():
                    _random.set_state(self.first_generators)  # a cycle's loader may shuffle
                    for _ in islice(found[place], max(0, round(end - start))):
                        pass
        return [x for x in targets if x not in found or position(found[x]) != targets[x]]
