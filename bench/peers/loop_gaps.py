"""Prints the share of a minute that the small Llama's loop spends outside its body."""

import time
from collections.abc import Iterable, Iterator

import torch

import abreast
from bench.peers.common import WARM_UP_STEPS
from bench.peers.llama_loop import llama, train

STEPS = 300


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

    batches = list(torch.randint(4000, (STEPS, 16, 128)))
    step_seconds = train(model, optimizer, timed(loop.batches(batches)))
    # The worker that arrives first also waits for the other, which is no cost of recovery.
    least = torch.stack(abreast.all_gather(torch.tensor(gaps[WARM_UP_STEPS:]))).amin(0)
    print(least.mean().item() / step_seconds)


if __name__ == "__main__":
    main()
