"""What the tests of pooled memory share with their scripts."""

import torch
from torch import nn

from modules import on

MIB = 2**20


def with_ballast(model, mib):
    """Adds frozen weights, which devices with a limit of this size hold only in shards."""
    ballast = nn.ParameterList(nn.Parameter(torch.ones(MIB // 4), False) for _ in range(mib))
    return nn.ModuleList([model, ballast])


def shard_everything(loop, optimizer):
    """Has the plan made before the model is called, so that it cannot tell how little would do."""
    for _ in loop.batches([torch.ones(7)]):
        optimizer.step()


def within(limit, count=2, shares="even"):
    return on(count, shares) | {"memory_limit": limit}


class Blocks(nn.Module):
    """Residual layers of 1 MiB each, with a branch that no tracer can follow."""

    def __init__(self, count, dtype=torch.float32):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512, dtype=dtype) for _ in range(count))

    def forward(self, x):
        for layer in self.layers:
            x = x + 0.1 * layer(x.to(layer.weight.dtype)).tanh()
            if x.abs().max() > 4:
                x = x / 2
        return x


def rows(*sizes):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(size, 512, generator=generator) for size in sizes]


def adamw(parameters, **options):
    """The default epsilon would turn the rounding in a gradient of 0 into a full update."""
    return torch.optim.AdamW(parameters, 1e-3, eps=1e-4, **options)


def descend(model, optimizer, batches, loss_of=lambda model, x: model(x).square().mean()):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        (loss := loss_of(model, batch)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
    return losses


def llama(**sizes):
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    config = {"vocab_size": 100, "num_attention_heads": 2, "tie_word_embeddings": True} | sizes
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))


def language_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def texts(vocabulary, length, *sizes):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocabulary, (size, length), generator=generator) for size in sizes]


def assert_peaks_as_planned(report):
    assert "replanned" not in [event["kind"] for event in report["events"]]
    for device in report["devices"]:
        peak, planned = device["peak_memory_bytes"], device["predicted_memory_bytes"]
        print(f"{device['name']}: a peak of {peak / MIB:.1f} MiB, planned {planned / MIB:.1f}")
        assert peak <= device["memory_limit_bytes"]
        assert abs(peak - planned) <= 0.1 * planned
