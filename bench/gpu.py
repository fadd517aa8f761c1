"""The speed table on this machine's cards: beside eager PyTorch on one, and DDP on several."""

import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

from bench import processes, workloads
from bench.runner import Bench, Command, Result, free_port, run_together
from bench.speed import TARGETS

OPERATIONS = 1e13  # in the timed steps of a peer
MOST_STEPS = 500


def card_names() -> list[str]:
    program = (
        "import torch.cuda as c\nfor i in range(c.device_count()): print(c.get_device_name(i))"
    )
    printed: str = processes.run([sys.executable, "-c", program], text=True, check=True).stdout
    return printed.splitlines()


def peer_rates(arguments: Command, cards: int) -> list[float]:
    """In float32, with cuDNN's TF32 as PyTorch has it by default, and under autocast."""
    ports = ",".join(str(free_port()) for _ in range(cards))
    common = [sys.executable, "-m", "bench.peers.module_cuda", *arguments, "--ports", ports]
    printed = run_together([[*common, "--rank", rank] for rank in range(cards)], {})
    return [Result.parse(line).samples_per_second for line in printed[0].splitlines()]


def race(
    bench: Bench,
    work: workloads.Workload,
    ours: Callable[..., Result],
    arguments: Command,
    cards: int,
) -> None:
    devices = ",".join(f"gpu:{i}" for i in range(cards))
    rounds = [
        peer_rates(arguments, cards)
        + [ours(devices=devices, precision=p).samples_per_second for p in ["fp32", "bf16"]]
        for _ in range(bench.runs)
    ]
    plain, autocast, rate, half = map(statistics.median, zip(*rounds, strict=True))
    title, peer = f"{work.title}, on {devices}", "eager PyTorch" if cards == 1 else "DDP"
    bench.race(title, rate, plain, peer, 1.3 if work == workloads.GRU_SMALL and cards == 1 else 1)
    bench.race(f"{title}, bf16", half, autocast, f"{peer} with autocast")


def gpu(bench: Bench, title: str | None, shrink: int) -> None:
    names = card_names()
    if not names:
        sys.exit("error: this PyTorch sees no GPU\nhint: `build/bin/abreast doctor` may say why")
    print("Cards:", ", ".join(names))
    for work in [work for work in TARGETS if title in (None, work.title)]:
        if work is workloads.RESNET and not workloads.resnet_file(bench).exists():
            bench.skip(work.title, f"{workloads.resnet_file(bench)} is absent")
            continue
        if work is workloads.RESNET_18 and find_spec("torchvision") is None:
            bench.skip(work.title, "this PyTorch has no torchvision")
            continue
        steps = max(3, min(MOST_STEPS, work.steps_for(OPERATIONS)) // shrink)
        work = replace(work, batch=max(2 * len(names), work.batch // shrink))
        ours, arguments = workloads.prepare(bench, work, steps)
        for cards in sorted({1, len(names)}):
            race(bench, work, ours, arguments, cards)
    if len(names) == 1 and title is None:
        bench.skip("Each workload on several cards, against DDP", "there is one card")
