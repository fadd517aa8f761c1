"""Prints one core's best rate of matrix products, in operations a second.

NumPy's OpenBLAS enters too, because PyTorch's MKL leaves AVX-512 unused on AMD's processors.
"""

import timeit
from functools import partial

import numpy as np
import torch

SIDE = 1536

if __name__ == "__main__":
    torch.set_num_threads(1)
    left, right, result = torch.rand(3, SIDE, SIDE)
    products = [
        partial(torch.mm, left, right, out=result),
        partial(np.matmul, left.numpy(), right.numpy(), out=result.numpy()),
    ]
    seconds = min(min(timeit.repeat(product, number=4, repeat=8)) for product in products)
    print(4 * 2 * SIDE**3 / seconds)
