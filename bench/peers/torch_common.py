"""How each of PyTorch's scripts begins and ends."""

import argparse
import os

import torch
from torch import distributed


def join_peers(arguments: argparse.Namespace) -> None:
    if arguments.device == "cuda":
        torch.cuda.set_device(arguments.rank)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_flush_denormal(True)
    if (workers := len(arguments.ports)) > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = arguments.interface
        table = f"file://{arguments.x}.{'.'.join(arguments.ports)}"
        backend = "nccl" if arguments.device == "cuda" else "gloo"
        distributed.init_process_group(backend, table, rank=arguments.rank, world_size=workers)


def leave_peers() -> None:
    if distributed.is_initialized():
        distributed.barrier()
    os._exit(0)  # Gloo's threads now and then abort an orderly exit
