"""Plain training loops, which must train alike with and without abreast.Loop.

Each case is a class. Its `train` gets a function that stands for `loop.batches`, and returns what
the script would log.
"""

import copy
import io
import random
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

import abreast

SIZES = (14, 14, 14, 2, 1)  # The last two leave some of three devices without a sample.


def mlp(*widths):
    layers = [x for a, b in pairwise(widths) for x in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class Case(nn.Module):
    sizes = SIZES

    def __init__(self):
        super().__init__()
        self.net = self.make()

    def make(self):
        return mlp(6, 130, 130, 3)  # The middle layer is large enough for our kernel.

    @property
    def device(self):
        return next(self.parameters()).device

    def data(self):
        return [(torch.randn(n, 6), torch.randint(3, (n,))) for n in self.sizes]

    def loss(self, x, y):
        return functional.cross_entropy(self.net(x), y)

    def step(self, optimizer, batch):
        optimizer.zero_grad()
        loss = self.loss(*batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    def train_on(self, batches, optimizer):
        return [self.step(optimizer, batch) for batch in batches(self.data())]


class Contrastive(Case):
    def loss(self, x, y):
        a, b = functional.normalize(self.net(torch.cat([x, x.flip(1)])), dim=1).chunk(2)
        return functional.cross_entropy(a @ b.T / 0.5, torch.arange(len(a), device=x.device))


class MixedTerms(Case):
    def loss(self, x, y):
        found, wanted = self.net(x).sigmoid(), functional.one_hot(y, 3)
        dice = 1 - 2 * (found * wanted).sum() / (found.sum() + wanted.sum())
        terms = [dice, functional.mse_loss(found, wanted.float()).sqrt(), found.std(), found.max()]
        return torch.stack(terms).sum() + 1e-3 * sum(w.square().sum() for w in self.parameters())


class BranchAndBuffer(Case):
    def make(self):
        self.register_buffer("centre", torch.zeros(6))
        return nn.ModuleList(
            [mlp(6, 6), nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6))]
        )

    def loss(self, x, y):
        h, picked = self.net[0](x).tanh(), x[:, 0] > 0.3
        self.centre.lerp_(h.detach().mean(0), 0.5)
        loss = (h - self.centre).square().mean()
        return loss + self.net[1](h[picked]).sin().mean() if picked.sum() > 3 else loss


class AccumulationWithPadding(Case):
    def train_on(self, batches, optimizer):
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        averaged = torch.optim.swa_utils.AveragedModel(self.net)
        for number, (x, y) in enumerate(batches(self.data()[:4])):
            loss = functional.cross_entropy(self.net(x), y.masked_fill(x[:, 0] > 1, -100)) / 2
            loss.backward()
            if number % 2:
                nn.utils.clip_grad_norm_(self.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
                schedule.step(loss.item())
                averaged.update_parameters(self.net)
        return [optimizer.param_groups[0]["lr"], *(p.sum().item() for p in averaged.parameters())]


class Scaled(Case):
    def train_on(self, batches, optimizer):
        scaler = torch.amp.GradScaler(self.device.type, 2.0**10)
        for number, (x, y) in enumerate(batches(self.data())):
            optimizer.zero_grad()
            x[-1, 0] = x[-1, 0] + (torch.inf if number == 1 else 0)
            scaler.scale(self.loss(x, y)).backward()
            scaler.step(optimizer)
            scaler.update()
        return [scaler.get_scale()]


class SecondDerivatives(Case):
    """A gradient penalty through our kernel and a batch normalisation, and MAML's inner step."""

    sizes = (14, 14, 5)

    def make(self):
        return nn.Sequential(mlp(6, 130, 130), nn.Tanh(), nn.BatchNorm1d(130), nn.Linear(130, 3))

    def loss(self, x, y):
        mixed = (x + torch.randn(x.shape).to(x.device)).requires_grad_()
        (slope,) = torch.autograd.grad(self.net(mixed).sin().sum(), mixed, create_graph=True)
        weights = dict(self.net.named_parameters())
        steps = torch.autograd.grad(super().loss(x, y), list(weights.values()), create_graph=True)
        moved = {name: w - 0.05 * g for (name, w), g in zip(weights.items(), steps, strict=True)}
        later = functional.cross_entropy(torch.func.functional_call(self.net, moved, (x,)), y)
        return later + 0.1 * (slope.norm(dim=1) - 1).square().mean()


class Hooks(Case):
    def train_on(self, batches, optimizer):
        seen = []
        self.net[0].weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        self.net[2].weight.register_post_accumulate_grad_hook(
            lambda w: seen.append(w.grad.norm().item())
        )
        self.net[4].register_full_backward_hook(lambda _, given, __: (given[0] / given[0].norm(),))
        return super().train_on(batches, optimizer) + seen


class KeptGradients(Case):
    """Gradient surgery holds one pass's gradients during the next."""

    def step(self, optimizer, batch):
        kept = []
        for loss in (self.loss(*batch), self.net(batch[0]).square().mean()):
            optimizer.zero_grad()
            loss.backward()
            kept.append([p.grad.flatten() for p in self.parameters()])
        for p, first, second in zip(self.parameters(), *kept, strict=True):
            p.grad = (first - 0.5 * second).view_as(p)
        optimizer.step()
        return sum(a @ b for a, b in zip(*kept, strict=True)).item()


class Checkpointed(Case):
    def loss(self, x, y):
        h = self.net[0](x)
        for is_reentrant in (True, False, True):
            h = checkpoint(self.net[1:3], h, use_reentrant=is_reentrant)
        return functional.cross_entropy(self.net[3:](h), y)


class Noise(Case):
    def loss(self, x, y):
        shift = torch.from_numpy(np.random.randn(*x.shape)).float().to(x.device) * random.random()
        return super().loss(x + shift + torch.randn_like(x) + torch.empty_like(x).uniform_(), y)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return torch.from_numpy(x.numpy(force=True) ** 3).to(x.device)

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


@torch.library.custom_op("loop_cases::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(np.cumsum(x.tolist(), 0), dtype=x.dtype, device=x.device)


running_sum.register_autograd(lambda _, gradient: gradient.flip(0).cumsum(0).flip(0))


class Extensions(Case):
    def loss(self, x, y):
        neighbours = torch.eye(len(x)).roll(1, 0).to_sparse()
        mixed = torch.sparse.mm(neighbours, Cube.apply(self.net(x)).cpu()).to(x.device)
        return functional.cross_entropy(running_sum(mixed) + x.new_tensor([1, 2, 3]), y)


class PerSample(Case):
    def make(self):
        return abreast.per_sample(super().make())

    def loss(self, x, y):
        def scale(rows, factor):
            assert not abreast._native.engine.is_sharded(rows)
            return {"scaled": rows * factor}

        scaled = abreast.per_sample(scale, (0, None))(self.net(x), self.net[4].bias)["scaled"]
        return functional.cross_entropy(scaled, y)


class Views(Case):
    """Writes through views that cut across the rows must reach their bases."""

    def loss(self, x, y):
        h = self.net(x).clone()
        h[0] = 0
        h[1::2].mul_(2)
        h[torch.arange(len(h)), y] += 1
        h[h > 0.9] = 0.5
        return sum(row.square().sum() for row in h[-3:]) + h.T.reshape(-1)[::2].sum()


class Validation(Case):
    def train_on(self, batches, optimizer):
        log, held_out = (
            [],
            DataLoader(TensorDataset(torch.randn(23, 6), torch.randint(3, (23,))), 10),
        )
        for _ in range(2):
            found = []
            with torch.inference_mode():
                for x, y in batches(held_out, training=False):
                    found.append(self.net(x).argmax(1) == y)
                    log += [self.loss(x, y).item(), float(self.net(x).cpu().numpy().max())]
            log += [torch.cat(found).float().mean().item(), *super().train_on(batches, optimizer)]
        return log


class Reading(Case):
    def step(self, optimizer, batch):
        x, output = batch[0], self.net(batch[0]).detach()
        torch.save(output * 2, file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()))
        assert str(x * 2) == str(abreast.whole(x) * 2)
        copies = [saved, copy.deepcopy(output + 1), torch.tensor((output + 2).tolist())]
        return super().step(optimizer, batch) + sum(x.sum().item() for x in copies)


class Samples(Dataset):
    def __init__(self, noise=lambda index: 0):
        self.x, self.y, self.noise = torch.randn(45, 6), torch.randint(3, (45,)), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise(index), self.y[index]


class Loaded(Case):
    def train_on(self, batches, optimizer):
        loader = self.data()
        return [self.step(optimizer, batch) for _ in range(2) for batch in batches(loader)]

    def loss(self, x, y):
        return super().loss(x + torch.randn(x.shape).to(x.device), y)


class DroppingCollate(Loaded):
    def data(self):
        def readable(samples):
            return default_collate([x for x in samples if x[1] != 1] or samples)

        return DataLoader(Samples(), 8, shuffle=True, collate_fn=readable)


class RandomCollate(Loaded):
    def data(self):
        def mixup(samples):
            (x, y), weight = default_collate(samples), np.random.beta(1, 1)
            return weight * x + (1 - weight) * x[torch.randperm(len(x))], y

        return DataLoader(Samples(lambda _: random.random()), 8, shuffle=True, collate_fn=mixup)


class LateNoise(Loaded):
    def data(self):
        return DataLoader(Samples(lambda index: torch.randn(6) if index == 20 else 0), 8)


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.randn(6), index % 3) for index in range(20))


class Streamed(Loaded):
    def data(self):
        return DataLoader(Stream(), 8)


class TimeFirst(Case):
    def make(self):
        return nn.GRU(4, 3, 2, bidirectional=True)

    def data(self):
        return [(torch.randn(12, n, 4), torch.randn(12, n, 6)) for n in SIZES]

    def loss(self, x, y):
        return functional.mse_loss(self.net(x)[0], y)


class Transcribed(Case):
    def data(self):
        return [
            (torch.randn(n, 9, 6), torch.randint(1, 3, (n, 3)), torch.randint(1, 4, (n,)))
            for n in SIZES
        ]

    def loss(self, x, y, lengths):
        return functional.ctc_loss(
            self.net(x).log_softmax(2).transpose(0, 1), y, 2 * lengths + 3, lengths
        )


def subclasses(kind):
    return [x for each in kind.__subclasses__() for x in (each, *subclasses(each))]


CASES = {kind.__name__: kind for kind in subclasses(Case) if kind is not Loaded}


def build(names):
    torch.manual_seed(0)
    cases = nn.ModuleDict({name: CASES[name]() for name in names})
    return cases, [torch.optim.SGD(x.parameters(), 0.05, momentum=0.9) for x in cases.values()]


def train_all(cases, optimizers, batches):
    logs = {}
    for (name, case), optimizer in zip(cases.items(), optimizers, strict=True):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(1)
        logs[name] = torch.tensor(case.train_on(batches, optimizer))
    return logs
