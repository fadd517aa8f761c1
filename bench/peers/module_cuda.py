"""One of the modules on GPUs, with its data there already. It prints a line for each precision."""

import torch

from bench.peers.common import measure, parse_arguments
from bench.peers.module_torch import stepper
from bench.peers.torch_common import join_peers, leave_peers

if __name__ == "__main__":
    arguments = parse_arguments()
    join_peers(arguments)
    torch.backends.cudnn.benchmark = True
    take_step = stepper(arguments, "cuda")
    for is_half in [False, True]:
        measure(arguments, lambda is_half=is_half: take_step(is_half), torch.cuda.synchronize)  # type: ignore[misc]
    leave_peers()
