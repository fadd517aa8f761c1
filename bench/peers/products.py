"""Prints the best rate of PyTorch's matrix product on one core, in operations a second."""

import timeit

import torch

SIDE = 1536

if __name__ == "__main__":
    torch.set_num_threads(1)
    left, right, result = torch.rand(3, SIDE, SIDE)
    times = timeit.repeat(lambda: torch.mm(left, right, out=result), number=4, repeat=8)
    print(4 * 2 * SIDE**3 / min(times))
