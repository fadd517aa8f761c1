"""Watches a script that runs the model and the backward pass itself."""

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast._torch.recomputation import copied
from abreast._utils import amp

Repeat = Callable[[int], Any] | None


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


def repeat_of(module: nn.Module, args: Any) -> Repeat:
    """Returns a function that makes the module's current call, on copies of its arguments."""

    def fresh(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(tensor.requires_grad).clone()

    # A global hook is not given the keyword arguments.
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_call_impl" and frame.f_locals.get("self") is module:
            kwargs = frame.f_locals["kwargs"]
            return lambda _: module(*copied(args, fresh), **copied(kwargs, fresh))
    return None


def on_first_call(
    model: nn.Module, counts: Callable[[], bool], notify: Callable[[Repeat], object]
) -> ExitStack:
    """Calls `notify` when the script calls any part of the model, until the result is closed."""
    modules = set(map(id, model.modules()))

    def before_forward(module: nn.Module, args: Any) -> None:
        if id(module) in modules and counts():
            notify(repeat_of(module, args))

    hooks = ExitStack()
    hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(before_forward))
    return hooks
