"""Recomputes a module's repeated blocks in the backward pass, without changing the module."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from enum import Enum
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from abreast._state import plain_values
from abreast._state.tracker import is_small
from abreast._utils import rng

MODULES_OWN = vars(nn.Module()).keys() - {"training"}
MAX_DEPTH = 6


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """Returns the outermost modules that are listed beside others of their class."""
    children = list(module.children())
    counts = Counter(map(type, children))
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    blocks = []
    for child in children:
        inner = repeated_blocks(child)
        # Two that have blocks of their own are more likely two networks.
        is_repeated = is_list and counts[type(child)] > (2 if inner else 1)
        is_called = child._modules and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        blocks += [child] if is_repeated and is_called else inner
    return list(dict.fromkeys(blocks))


def has_hooks(block: nn.Module) -> bool:
    """Returns whether the script watches the block, and so would notice a second run."""
    return any(x._forward_hooks or x._forward_pre_hooks for x in block.modules())


def copied(value: Any, change: Callable[[Tensor], Tensor] = lambda x: x, depth: int = 0) -> Any:
    """Copies the containers and objects in a value, such as an attention cache, but no module."""
    if isinstance(value, Tensor):
        return change(value)
    if plain_values.is_generator(value):
        return copy.deepcopy(value)
    inner = functools.partial(copied, change=change, depth=depth + 1)
    if isinstance(value, tuple):
        is_rebuilt = type(value) is tuple or hasattr(value, "_make")
        return tuple.__new__(type(value), map(inner, value)) if is_rebuilt else value
    is_object = hasattr(value, "__dict__") and not isinstance(value, Enum | ModuleType)
    if depth > MAX_DEPTH or callable(value) or not (is_object or plain_values.is_container(value)):
        return value
    made = value
    with suppress(TypeError):  # It may be a file or a lock.
        made = copy.copy(value)
    if made is not value:
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                made[key] = inner(value[key])
        if is_object:
            vars(made).update({key: inner(x) for key, x in vars(value).items()})
    return made


class BlockCall:
    """One call of a block, which can be made again as if for the first time."""

    def __init__(
        self, call: Callable[..., Any], block: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self.call = functools.partial(call, block)
        self.arguments = args, kwargs
        self.tensors = list(filter(torch.is_tensor, pytree.tree_leaves(self.arguments)))
        self.first_arguments = copied(self.arguments)
        self.generators = rng.get_state()
        self.tables = []  # Each is one of a module's own, with a copy of its first entries.
        for module in block.modules():
            own = {key: copied(x) for key, x in vars(module).items() if key not in MODULES_OWN}
            self.tables += [(vars(module), own), (module._buffers, self.cloned(module._buffers))]

    @staticmethod
    def cloned(buffers: dict[str, Any]) -> dict[str, Any]:
        return {
            key: x.clone() if x is not None and is_small(x) else x for key, x in buffers.items()
        }

    def run(self) -> Any:
        return self.call(*self.arguments[0], **self.arguments[1])

    @contextmanager
    def as_at_first(self) -> Iterator[None]:
        now = [dict(table) for table, _ in self.tables]
        try:
            with rng.fork():
                rng.set_state(self.generators)
                for table, first in self.tables:
                    is_buffers = "training" not in table
                    for key in table.keys() - first.keys() - MODULES_OWN:
                        del table[key]
                    table.update(self.cloned(first) if is_buffers else copied(first))
                yield
        finally:
            for (table, _), entries in zip(self.tables, now, strict=True):
                table.clear()
                table.update(entries)

    def replay(self) -> Any:
        """Runs it again, and leaves its attributes, buffers and arguments as they are."""
        args, kwargs = copied(self.first_arguments)
        with self.as_at_first():
            return self.call(*args, **kwargs)

    def run_without_saving(self) -> Any:
        runs = iter([self.run])

        def run(*_: Tensor) -> Any:
            return next(runs, self.replay)()

        # Given the tensors, checkpoint() refuses to use any that have been changed since.
        return checkpoint(run, *self.tensors, use_reentrant=False, preserve_rng_state=False)


def saves_activations() -> bool:
    """Returns False within the script's own checkpointing, and wherever there is no autograd."""
    return (
        torch.is_grad_enabled()
        and torch._C._current_graph_task_id() < 0
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    )


def intercepting(
    blocks: Collection[nn.Module], handle: Callable[[nn.Module, BlockCall], Any]
) -> AbstractContextManager[Any]:
    """Has `handle` make the calls of these blocks.

    It patches the class, because a hook or an attribute would be copied and saved with the module.
    """
    plain, chosen = nn.Module._call_impl, set(map(id, blocks))

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if id(module) not in chosen or not saves_activations() or has_hooks(module):
            return plain(module, *args, **kwargs)  # type: ignore[no-untyped-call]
        return handle(module, BlockCall(plain, module, args, kwargs))

    return patch.object(nn.Module, "_call_impl", call)


def recomputing(model: nn.Module, numbers: Collection[int]) -> AbstractContextManager[Any]:
    blocks = [block for number, block in enumerate(repeated_blocks(model)) if number in numbers]
    return intercepting(blocks, lambda _, call: call.run_without_saving())
