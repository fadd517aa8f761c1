"""Under torchrun: one step of Rice with DDP, and then the time of day."""

import os
import time

import torch
from torch import distributed, nn

from bench.peers.modules import Rice, optimizer_for
from bench.peers.torch_common import leave_peers

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Rice())
    optimizer = optimizer_for(model)
    torch.autograd.backward(model(torch.randn(128, 14, 1)).square().mean())
    optimizer.step()
    if distributed.get_rank() == 0:
        print(time.time(), flush=True)
    leave_peers()
