"""PyTorch models, and plain one-process training of them as the reference."""

import copy

import torch
from torch import nn
from torch.nn import functional

from basics import CORES, assert_close


def on(count, shares="even"):
    """Options for that many workers."""
    devices = [f"cpu:{CORES[i % len(CORES)]}" for i in range(count)]
    return {"devices": devices, "shares": shares}


def seeded(make, *arguments):
    torch.manual_seed(0)
    return make(*arguments)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.Conv2d(8, 8, 3),
            nn.InstanceNorm2d(8),
            nn.Tanh(),
        )
        self.head = nn.Sequential(
            nn.Linear(200, 130, bias=False), nn.BatchNorm1d(130), nn.Tanh(), nn.Linear(130, 5)
        )

    def forward(self, x):
        x = self.features(x)
        return self.head(x.view(x.size(0), -1))


def images(count):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 3, 9, 9, generator=generator) + 2, torch.randint(
        5, (count,), generator=generator
    )


class Language(nn.Module):
    """A Transformer whose embedding is its head too. It works time-major."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(31, 16)
        self.positions = nn.Parameter(torch.randn(7, 1, 16))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(16, 2, 32, dropout=0) for _ in range(2)
        )
        self.head = nn.Linear(16, 31, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens).transpose(0, 1) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(7, tokens.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x).permute(1, 2, 0)


def sentences(count):
    """Of unlike lengths, so that a mean of the shares' means would be wrong."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(31, (count, 8), generator=generator)
    is_padding = torch.arange(7) > torch.arange(count).remainder(7).unsqueeze(1)
    return tokens[:, :-1], tokens[:, 1:].masked_fill(is_padding, -100)


class Experts(nn.Module):
    """Each sample goes to one expert, and an expert with no samples is not run."""

    def __init__(self, make=lambda: nn.Linear(4, 2)):
        super().__init__()
        self.experts = nn.ModuleList(make() for _ in range(3))

    def forward(self, x):
        output = x.new_zeros(len(x), 2)
        for number, expert in enumerate(self.experts):
            if (chosen := x[:, 0] == number).any():
                output[chosen] = expert(x[chosen])
        return output


def routed():
    """In batches of 6, a half or the whole of a batch often leaves an expert out."""
    x = seeded(torch.randn, 24, 4)
    x[:, 0] = torch.tensor([0, 0, 0, 1, 1, 2] + [0] * 6 + [1, 1, 1, 1, 2, 2] + [0, 1] * 3)
    return x, torch.randn(24, 2)


def deep(width, count):
    layers = [nn.Linear(width, width) for _ in range(count)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=width**-0.5)
    return nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh())))


def train_plainly(model, x, y, batch_size, epochs=1, loss=functional.cross_entropy, optimizer=None):
    """Trains a copy, and returns it."""
    model = copy.deepcopy(model)
    own = (optimizer or sgd)(model)
    for _ in range(epochs):
        for inputs, labels in zip(x.split(batch_size), y.split(batch_size), strict=True):
            own.zero_grad()
            loss(model(inputs), labels).backward()
            own.step()
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)


def assert_same_state(actual, expected, **bounds):
    actual, expected = (x if isinstance(x, dict) else x.state_dict() for x in (actual, expected))
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype, name
        assert_close(actual[name].cpu(), value, name, **bounds)
