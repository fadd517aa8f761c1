"""One plain loop over a small Llama: under DDP, or with Abreast's two lines."""

import argparse
import json
import resource
import time
from collections.abc import Iterable

import torch
import transformers
from torch import nn

import abreast
from bench.peers.common import WARM_UP_STEPS, parse_arguments
from bench.peers.torch_common import join_peers, leave_peers

CONFIG = {
    "vocab_size": 4000,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "use_cache": False,
}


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


def main(arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model: nn.Module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG))  # type: ignore[arg-type]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches = torch.load(arguments.x).split(arguments.batch_size)[: WARM_UP_STEPS + arguments.steps]
    if arguments.module == "Abreast":
        seconds = train(model, optimizer, abreast.Loop(model, optimizer).batches(batches))
    else:
        join_peers(arguments)
        wrapped = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
        )
        shares = (x.chunk(len(arguments.ports))[arguments.rank] for x in batches)
        seconds = train(wrapped, optimizer, shares)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    rate = arguments.batch_size / seconds
    print(json.dumps({"samples_per_second": rate, "peak_resident_bytes": peak}), flush=True)
    if arguments.module != "Abreast":
        leave_peers()


if __name__ == "__main__":
    main(parse_arguments())
