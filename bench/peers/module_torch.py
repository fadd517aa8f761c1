"""One of the modules in PyTorch: DDP over Gloo with several workers, and threads with one."""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import nn

from bench.peers.common import measure, parse_arguments
from bench.peers.modules import MODULES, optimizer_for
from bench.peers.torch_common import join_peers, leave_peers


def stepper(arguments: argparse.Namespace, device: str) -> Callable[..., None]:
    workers = len(arguments.ports)
    make, loss = MODULES[arguments.module]
    model = make().to(device)
    if arguments.compile:
        model.compile()
    if workers > 1:
        wrap = nn.parallel.DistributedDataParallel
        # The older name is that of the PyTorch which `make gpu-check` may find.
        names = signature(wrap).parameters.keys() & {"forward_sync_buffers"} or {
            "broadcast_buffers"
        }
        no_buffers: dict[str, Any] = dict.fromkeys(names, False)
        model = wrap(model, gradient_as_bucket_view=True, static_graph=True, **no_buffers)
    optimizer = optimizer_for(model)
    x, y = (torch.from_numpy(np.load(file)).to(device) for file in (arguments.x, arguments.y))

    def take_step(is_half: bool = False) -> None:
        rows = torch.randint(len(x), (arguments.batch_size // workers,), device=device)
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16) if is_half else nullcontext():
            value = loss(model(x[rows]), y[rows])
        torch.autograd.backward(value)
        optimizer.step()

    return take_step


if __name__ == "__main__":
    given = parse_arguments()
    join_peers(given)
    measure(given, stepper(given, "cpu"))
    leave_peers()
