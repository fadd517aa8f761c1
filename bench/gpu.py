"""The speed table on this machine's cards: beside eager PyTorch on one, and DDP on several."""

import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

from bench import loops, planning, processes, workloads
from bench.runner import Bench, Command, Result, free_port, run_together
from bench.speed import TARGETS

OPERATIONS = 1e13  # in the timed steps of a peer
MOST_STEPS = 500
TITLES = [*(work.title for work in TARGETS), loops.LLAMA, planning.TWO_STAGES]


def card_names() -> list[str]:
    program = (
        "import torch.cuda as c\nfor i in range(c.device_count()): print(c.get_device_name(i))"
    )
    printed: str = processes.run([sys.executable, "-c", program], text=True, check=True).stdout
    return printed.splitlines()


def devices_of(cards: int) -> str:
    return ",".join(f"gpu:{i}" for i in range(cards))


def peer_results(script: str, arguments: Command, cards: int) -> list[Result]:
    ports = ",".join(str(free_port()) for _ in range(cards))
    common = [sys.executable, "-m", f"bench.peers.{script}", *arguments, "--ports", ports]
    printed = run_together([[*common, "--device=cuda", "--rank", i] for i in range(cards)], {})
    return list(map(Result.parse, printed[0].splitlines()))


def peer_rates(arguments: Command, cards: int) -> list[float]:
    """In float32, with cuDNN's TF32 as PyTorch has it by default, and under autocast."""
    return [result.samples_per_second for result in peer_results("module_cuda", arguments, cards)]


def peer_name(cards: int) -> str:
    return "eager PyTorch" if cards == 1 else "DDP"


def race(
    bench: Bench,
    work: workloads.Workload,
    ours: Callable[..., Result],
    arguments: Command,
    cards: int,
) -> None:
    devices = devices_of(cards)
    rounds = [
        peer_rates(arguments, cards)
        + [ours(devices=devices, precision=p).samples_per_second for p in ["fp32", "bf16"]]
        for _ in range(bench.runs)
    ]
    plain, autocast, rate, half = map(statistics.median, zip(*rounds, strict=True))
    title, peer = f"{work.title}, on {devices}", peer_name(cards)
    bench.race(title, rate, plain, peer, 1.3 if work == workloads.GRU_SMALL and cards == 1 else 1)
    bench.race(f"{title}, bf16", half, autocast, f"{peer} with autocast")


def duel(
    bench: Bench, title: str, ours: Callable[[], Result], peer: str, theirs: Callable[[], Result]
) -> None:
    results = bench.medians(title, {"Abreast": ours, peer: theirs})
    bench.race(
        title, results["Abreast"].samples_per_second, results[peer].samples_per_second, peer, 1.25
    )


def llama(bench: Bench, cards: int, shrink: int) -> None:
    batch, steps = max(cards, 16 * cards // shrink), max(3, 200 // shrink)
    ours, common = loops.llama(bench, devices_of(cards), "small", batch, steps)
    title, arguments = f"{loops.LLAMA}, on {devices_of(cards)}", [*common, "small:DDP"]
    duel(
        bench,
        title,
        ours,
        peer_name(cards),
        lambda: peer_results("llama_loop", arguments, cards)[0],
    )


def pipeline(bench: Bench, shrink: int) -> None:
    steps = max(3, 200 // shrink)
    job, arguments = planning.two_stages(bench, devices_of(2), max(8, 1024 // shrink), steps)
    duel(
        bench,
        f"{planning.TWO_STAGES}, on {devices_of(2)}",
        lambda: bench.abreast(job),
        "torch.distributed.pipelining",
        lambda: peer_results("dense_pipeline", [*arguments, "--steps", steps], 2)[0],
    )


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
    if title in (None, loops.LLAMA) and find_spec("transformers") is None:
        bench.skip(loops.LLAMA, "this Python has no transformers")
    elif title in (None, loops.LLAMA):
        for cards in sorted({1, len(names)}):
            llama(bench, cards, shrink)
    if title in (None, planning.TWO_STAGES) and len(names) == 1:
        bench.skip(planning.TWO_STAGES, "there is one card")
    elif title in (None, planning.TWO_STAGES):
        pipeline(bench, shrink)
    if len(names) == 1 and title is None:
        bench.skip("Each workload on several cards, against DDP", "there is one card")
