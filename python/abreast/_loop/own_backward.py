"""Watches a script that runs the model and the backward pass itself."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast._utils import amp


@contextmanager
def watching_backward(before: Callable[[Tensor | None], None]) -> Iterator[None]:
    """Calls `before` ahead of each backward pass, with its unscaled loss if that is one number."""
    plain = torch.autograd.backward

    @functools.wraps(plain)
    def backward(tensors: Any, grad_tensors: Any = None, *arguments: Any, **keywords: Any) -> None:
        if torch._C._current_graph_task_id() < 0:
            is_loss = torch.is_tensor(tensors) and grad_tensors is None and tensors.numel() == 1
            before(amp.unscaled(tensors)[0] if is_loss else None)
        plain(tensors, grad_tensors, *arguments, **keywords)

    torch.autograd.backward = backward
    try:
        yield
    finally:
        torch.autograd.backward = plain


def on_first_use(
    model: nn.Module, optimizers: Iterable[torch.optim.Optimizer], notify: Callable[[], object]
) -> ExitStack:
    """Calls `notify` when the script trains the model itself, until the result is closed."""
    modules = set(map(id, model.modules()))

    def before_forward(module: nn.Module, _: Any) -> None:
        if id(module) in modules and torch.is_grad_enabled():
            notify()

    def before_step(*_: Any) -> None:
        notify()

    hooks = ExitStack()
    hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(before_forward))
    for optimizer in optimizers:
        hooks.enter_context(optimizer.register_step_pre_hook(before_step))
    return hooks
