"""Eight Dense 2048 layers in two stages under torch.distributed.pipelining, with 1F1B."""

import numpy as np
import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from bench.peers.common import measure, parse_arguments
from bench.peers.torch_common import join_peers, leave_peers

MICRO_BATCHES = 8


def main() -> None:
    arguments = parse_arguments()
    join_peers(arguments)
    is_last = arguments.rank == 1
    layers = [layer for _ in range(4) for layer in (nn.Linear(2048, 2048), nn.ReLU(inplace=True))]
    device = torch.empty(0, device=arguments.device).device
    model = nn.Sequential(*(layers[:-1] if is_last else layers)).to(device)
    stage = PipelineStage(model, arguments.rank, 2, device)
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-7, fused=True)
    data = torch.from_numpy(np.load(arguments.y if is_last else arguments.x)).to(device)

    def take_step() -> None:
        optimizer.zero_grad()
        batch = data[: arguments.batch_size]
        if is_last:
            schedule.step(target=batch)
        else:
            schedule.step(batch)
        optimizer.step()

    measure(arguments, take_step, torch.get_device_module(device).synchronize)
    leave_peers()


if __name__ == "__main__":
    main()
