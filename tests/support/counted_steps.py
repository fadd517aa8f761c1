"""counted_steps.py MODEL WAY: trains on two emulated GPUs, and notes what a step asks of each."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import abreast
import emulator

# DDP times its first ten steps, and waits for the GPU to do so.
WARM_UP, COUNTED = 11, 5
BATCH, SAMPLES = 8, 8 * (WARM_UP + COUNTED + 1)
# On a slow machine, a timed checkpoint would fall among the counted steps.
OPTIONS = {"devices": "gpu:0,gpu:1", "shares": "even", "checkpoint_every": "1000steps"}


class Counting(nn.Module):
    """It notes the emulator's counts whenever it begins a step."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **named):
        if self.training and next(self.parameters()).is_cuda:
            ledger = Path(os.environ["EMULATED_MACHINE"], "processes", str(os.getpid()))
            with Path(f"counts-{os.getpid()}").open("a") as file:
                print(list(emulator.read_ledger(ledger)), file=file)
        return self.inner(*arguments, **named)


def per_step(folder):
    """The median of the last steps, in the busiest process. One of them has a replica check."""
    steps = []
    for path in folder.glob("counts-*"):
        rows = torch.tensor([json.loads(line) for line in path.read_text().splitlines()])
        if len(rows) > COUNTED:
            steps.append(rows.diff(dim=0)[-COUNTED:].median(0).values)
        path.unlink()
    assert len(steps) == 2
    return dict(zip(emulator.COUNTERS, torch.stack(steps).amax(0).tolist(), strict=True))


def resnet():
    import torchvision

    data = torch.randn(SAMPLES, 3, 32, 32), torch.randint(10, (SAMPLES,))
    return torchvision.models.resnet18(num_classes=10), data


def llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=256, intermediate_size=704, num_hidden_layers=4,
        num_attention_heads=4, use_cache=False,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config), (torch.randint(256, (SAMPLES, 8)),)


def wrapped(model, way):
    torch.cuda.set_device(int(os.environ["RANK"]))
    torch.distributed.init_process_group("nccl")
    if way == "DDP":
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model.cuda())
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    from torch.distributed.fsdp import fully_shard

    for block in model.inner.model.layers:
        fully_shard(block)
    return fully_shard(model)


def train(model, optimizer, batches):
    for x, *y in batches:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), *y) if y else model(input_ids=x, labels=x).loss
        loss.backward()
        if not y:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


def main(name, way):
    torch.manual_seed(0)
    model, data = {"resnet": resnet, "llama": llama}[name]()
    model = Counting(model)
    batches = list(zip(*(x.split(BATCH) for x in data), strict=True))
    if way in ("DDP", "FSDP2"):
        model, rank = wrapped(model, way), torch.distributed.get_rank()
        batches = (
            [x.chunk(2)[rank].pin_memory().cuda(non_blocking=True) for x in batch]
            for batch in batches
        )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if way == "fit":
        options = {"batch_size": BATCH, "micro_batches": 1, "optimizer": optimizer} | OPTIONS
        abreast.fit(model, *data, loss=functional.cross_entropy, **options)
    elif way in ("loop", "sharded"):
        limit = {"memory_limit": "48MiB", "out": "run"} if way == "sharded" else {}
        loop = abreast.Loop(model, optimizer, **OPTIONS, **limit)
        train(model, optimizer, loop.batches(batches))
    else:
        train(model, optimizer, batches)
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
