"""One plain loop over a Llama: under DDP or FSDP2, or with Abreast's two lines."""

import argparse
import json
import resource
import time
from collections.abc import Iterable

import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import abreast
from bench.peers.common import WARM_UP_STEPS, parse_arguments
from bench.peers.torch_common import join_peers, leave_peers

SIZES = {
    "small": {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4},
    "large": {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 12},
}
CONFIG = {"vocab_size": 4000, "num_attention_heads": 4, "use_cache": False}


def llama(size: str) -> nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**CONFIG, **SIZES[size])  # type: ignore[arg-type]
    return transformers.LlamaForCausalLM(config)


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[torch.Tensor]
) -> float:
    """Returns the seconds of each step after the warm-up."""
    times = []
    for tokens in batches:
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        loss.item()
        times.append(time.perf_counter())
    return (times[-1] - times[WARM_UP_STEPS - 1]) / (len(times) - WARM_UP_STEPS)


def wrap(model: nn.Module, way: str, workers: int) -> nn.Module:
    if way == "DDP":
        return nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
        )
    mesh = init_device_mesh("cpu", (workers,))
    for block in model.get_submodule("model.layers").children():
        fully_shard(block, mesh=mesh, reshard_after_forward=way == "FSDP2")
    fully_shard(model, mesh=mesh)
    return model


def main(arguments: argparse.Namespace) -> None:
    """`--module` is a size and a way, as in "small:DDP"."""
    size, way = arguments.module.split(":")
    model = llama(size)
    batches = torch.load(arguments.x).split(arguments.batch_size)[: WARM_UP_STEPS + arguments.steps]
    if way == "Abreast":
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        seconds = train(model, optimizer, abreast.Loop(model, optimizer).batches(batches))
    else:
        join_peers(arguments)
        model.to(arguments.device)
        if arguments.compile:
            model.compile()
        if len(arguments.ports) > 1:
            model = wrap(model, way, len(arguments.ports))
        shares = (
            x.chunk(len(arguments.ports))[arguments.rank].to(arguments.device) for x in batches
        )
        seconds = train(model, torch.optim.AdamW(model.parameters(), fused=True), shares)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    rate = arguments.batch_size / seconds
    print(json.dumps({"samples_per_second": rate, "peak_resident_bytes": peak}), flush=True)
    if way != "Abreast":
        leave_peers()


if __name__ == "__main__":
    main(parse_arguments())
