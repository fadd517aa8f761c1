"""Prints one core's best rate of matrix products, in operations a second.

MKL, OpenBLAS and oneDNN all enter, because which is fastest depends on the processor.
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
        partial(torch.nn.functional.linear, left.to_mkldnn(), right.to_mkldnn()),
    ]
    seconds = min(min(timeit.repeat(product, number=2, repeat=4)) for product in products)
    print(2 * 2 * SIDE**3 / seconds)
