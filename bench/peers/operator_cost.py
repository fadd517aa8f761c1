"""Prints the microseconds that a sharded operand adds to each of some small operators."""

import json
import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import abreast

WEIGHT = torch.randn(8, 8)
OPERATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "add": lambda x: x + x,
    "mul_": lambda x: x.mul_(x),
    "mm": lambda x: x.mm(WEIGHT),
    "sum": lambda x: x.sum(1),
    "softmax": lambda x: x.softmax(1),
    "cat": lambda x: torch.cat((x, x), 1),
    "transpose": torch.t,
}
CALLS = 2000


def added_microseconds(operator: Callable[[Tensor], Tensor], batch: Tensor) -> float:
    own = torch.ones(len(batch) // abreast.size(), batch.shape[1])
    rounds = [
        [timeit.timeit(partial(operator, x), number=CALLS) for x in (batch, own)] for _ in range(25)
    ]
    sharded, plain = map(min, zip(*rounds, strict=True))
    return float(sharded - plain) / CALLS * 1e6


if __name__ == "__main__":
    model = torch.nn.Linear(1, 1)
    loop = abreast.Loop(model, torch.optim.SGD(model.parameters()))
    for ones in loop.batches([torch.ones(8, 8)] * 2):
        if loop.steps > 1:  # The first step is metered for the report.
            print(json.dumps({name: added_microseconds(x, ones) for name, x in OPERATORS.items()}))
