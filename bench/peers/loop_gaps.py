"""Prints the share of its time that the small Llama's loop spends on being ready for a fault.

All of that lies between the loop's bodies. Every other step goes without its mark for undoing the
next, which shows what a mark costs. A gap of ten times the usual length is a pause for a mirror.
"""

import time
from collections.abc import Iterable, Iterator
from unittest import mock

import torch

import abreast
from abreast._loop.step_marks import StepMarks
from bench.peers.common import WARM_UP_STEPS
from bench.peers.llama_loop import llama, train

STEPS = 600


def main() -> None:
    model = llama("small")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loop = abreast.Loop(model, optimizer)
    gaps: list[float] = []

    def timed(batches: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        left = time.perf_counter()
        for batch in batches:
            gaps.append(time.perf_counter() - left)
            yield batch
            left = time.perf_counter()

    batches = list(torch.randint(4000, (WARM_UP_STEPS + STEPS, 16, 128)))
    with mock.patch.object(StepMarks, "is_due", side_effect=lambda: len(gaps) % 2 == 0):
        step_seconds = train(model, optimizer, timed(loop.batches(batches)))
    # The worker that arrives first also waits for the other, which is no cost of recovery.
    least = torch.stack(abreast.all_gather(torch.tensor(gaps[WARM_UP_STEPS:]))).amin(0)
    medians = least.view(-1, 2).median(0).values
    mark = medians.max() - medians.min()
    pauses = least[least > 10 * medians.max()].sum() / STEPS
    print((mark + pauses).item() / step_seconds)


if __name__ == "__main__":
    main()
