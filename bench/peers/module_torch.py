"""One of the modules in PyTorch: DDP over Gloo with several workers, and threads with one."""

import numpy as np
import torch
from torch import nn

from bench.peers.common import measure, parse_arguments
from bench.peers.modules import MODULES, optimizer_for
from bench.peers.torch_common import join_peers, leave_peers


def main() -> None:
    arguments = parse_arguments()
    workers = len(arguments.ports)
    join_peers(arguments)
    make, loss = MODULES[arguments.module]
    model = make()
    if workers > 1:
        model = nn.parallel.DistributedDataParallel(
            model, forward_sync_buffers=False, gradient_as_bucket_view=True, static_graph=True
        )
    optimizer = optimizer_for(model)
    x, y = (torch.from_numpy(np.load(file)) for file in (arguments.x, arguments.y))

    def take_step() -> None:
        rows = torch.randint(len(x), (arguments.batch_size // workers,))
        optimizer.zero_grad()
        torch.autograd.backward(loss(model(x[rows]), y[rows]))
        optimizer.step()

    measure(arguments, take_step)
    leave_peers()


if __name__ == "__main__":
    main()
