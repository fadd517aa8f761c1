"""fit() gives a module, a custom layer and a loss the whole batch, under every kind of plan."""

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops
from torch import nn
from torch.nn import functional

import abreast
from harness import assert_close, random
from modules import assert_same_state, on, seeded, sgd, train_plainly

PLANS = {
    "shares": on(3, [1, 2, 4]),
    "micro-batches": on(2, [1, 2]) | {"micro_batches": 3},
}


class Mixing(nn.Module):
    """It has a branch on the batch, a running mean, and a size of the batch in its arithmetic."""

    def __init__(self):
        super().__init__()
        self.trunk, self.norm, self.head = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, x):
        h = self.trunk(x).tanh()
        self.centre.lerp_(h.detach().mean(0), 0.5)
        if (x[:, 0] > 0).sum() > 4:
            h = self.norm(h).sin()
        return self.head(h - self.centre + h.roll(1, 0) / len(x))


def whole_batch_loss(model):
    def loss(output, y):
        wanted = functional.one_hot(y, 3)
        dice = 1 - 2 * (output.sigmoid() * wanted).sum() / (output.sigmoid() + wanted).sum()
        pairs = functional.cross_entropy(output @ output.T, torch.arange(len(y)))
        return dice + pairs + 0.01 * output.square().sum() + 0.1 * model.head.weight.abs().sum()

    return loss


def data():
    """In batches of 14, the last leaves a device without a sample."""
    return seeded(torch.randn, 30, 4), torch.randint(3, (30,))


def fit(model, x, y, loss, **options):
    how = {"batch_size": 14, "epochs": 2, "shuffle": False}
    return abreast.fit(model, x, y, loss=loss, optimizer=sgd(model), **how, **options)


def is_layerwise(report):
    return any("layer by layer" in event["message"] for event in report["events"])


@pytest.mark.parametrize("plan", PLANS)
def test_a_module_and_a_loss_that_mix_the_samples(plan):
    model, alone, (x, y) = seeded(Mixing), seeded(Mixing), data()
    report = fit(model, x, y, whole_batch_loss(model), **PLANS[plan])
    optimizer, losses = sgd(alone), []
    for inputs, labels in [*zip(x.split(14), y.split(14), strict=True)] * 2:
        optimizer.zero_grad()
        (loss := whole_batch_loss(alone)(alone(inputs), labels)).backward()
        optimizer.step()
        losses.append(loss.item() * len(labels) / len(y))
    assert_same_state(model, alone)
    assert_close(report["history"][-1]["loss"], sum(losses[3:]))
    assert is_layerwise(report) == (plan == "micro-batches")


def padded_loss(output, y):
    terms = functional.cross_entropy(output, y.masked_fill(y == 0, -100), reduction="mean") / 2
    return terms + 0.01 * output.square().sum() + output.abs().mean()


def test_micro_batches_follow_each_other_where_the_loss_is_linear_in_its_sums():
    model, (x, y) = (
        seeded(lambda: nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))),
        data(),
    )
    y[-1] = 1
    expected = train_plainly(model, x, y, 14, 2, padded_loss)
    assert not is_layerwise(fit(model, x, y, padded_loss, **PLANS["micro-batches"]))
    assert_same_state(model, expected)


def test_evaluation_in_micro_batches_sees_the_whole_batch():
    model, (x, y) = seeded(Mixing).eval(), data()
    how = {"batch_size": 30, **PLANS["micro-batches"]}
    scores = abreast.evaluate(model, x, y, loss=whole_batch_loss(model), **how)
    model.centre.zero_()
    assert_close(scores["loss"], whole_batch_loss(model)(model(x), y).item())


class Noisy(nn.Sequential):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) + np.random.rand())


def test_a_module_draws_the_same_numbers_under_every_plan():
    states = []
    for options in (on(1, None), *PLANS.values()):
        model = seeded(lambda: Noisy(nn.Linear(4, 9), nn.Dropout(0.5), nn.Linear(9, 3)))
        fit(model, *data(), functional.cross_entropy, **options)
        states.append(model.state_dict())
    for state in states[1:]:
        assert_same_state(state, states[0])


class Changing(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x - x.mean(0) if self.calls > 1 and len(x) > 4 else x)


def test_code_that_mixes_samples_only_after_its_trial_is_refused():
    with pytest.raises(abreast.UserCodeError, match="needs the whole batch"):
        fit(Changing(4, 3), *data(), functional.cross_entropy, **PLANS["micro-batches"])


class Centred(layers.Layer):
    def build(self, shape):
        self.norm = layers.BatchNormalization()
        self.norm.build(shape)

    def call(self, x, training=None):
        self.add_loss(ops.sqrt(ops.mean(ops.square(x))))
        return self.norm(x, training=training) - ops.max(x, 0)


def dice(true, predicted):
    return 1 - 2 * ops.sum(true * predicted) / (ops.sum(true) + ops.sum(predicted))


@pytest.mark.parametrize("plan", PLANS)
def test_a_keras_layer_and_loss_that_mix_the_samples(plan):
    def build():
        keras.utils.set_random_seed(1)
        body = [layers.Dense(5, "tanh"), Centred(), layers.Dense(1, "sigmoid")]
        model = keras.Sequential([keras.Input((6,)), *body])
        model.compile(keras.optimizers.SGD(0.2), dice)
        return model

    x, ours, theirs = random(30, 6), build(), build()
    how = {"epochs": 2, "batch_size": 14, "shuffle": False}
    theirs.fit(x, y := (x[:, :1] > 0).astype("float32"), verbose=0, **how)
    abreast.fit(ours, x, y, **how, **PLANS[plan])
    for got, wanted in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        assert_close(got, wanted)


def test_a_later_batch_that_is_larger_than_the_first_is_still_whole(scripts):
    scripts.start(f"""
    model, (x, y) = seeded(Cnn), images(18)
    expected = train_plainly(model, x, y, [6, 12])
    loop = abreast.Loop(model, sgd(model), **{on(2)})
    for a, b in loop.batches(list(zip(x.split([6, 12]), y.split([6, 12])))):
        loop.step(functional.cross_entropy, a, b)
    loop.finish()
    assert_same_state(model, expected)
    """).finish()
