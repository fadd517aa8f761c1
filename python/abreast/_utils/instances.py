"""Finds objects that a script has made, and has not handed over."""

import gc
from itertools import compress, repeat
from typing import TypeVar

T = TypeVar("T")


def instances_of(kind: type[T]) -> list[T]:
    """Scans the whole heap with no Python code per object, since there may be millions.

    It goes by each object's type, because isinstance() would wake lazy proxies.
    """
    objects = gc.get_objects()
    return list(compress(objects, map(issubclass, map(type, objects), repeat(kind))))
