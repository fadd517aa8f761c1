"""fit() trains the very objects that the user has built, and checks that it does."""

import dataclasses
import functools
import importlib
import sys

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import abreast
from abreast._keras import archive
from abreast._keras.rebuild import LayerConfig
from harness import assert_close, random
from keras_reference import assert_same, to_numpy, twins
from modules import assert_same_state, on, seeded

X, Y = random(48, 6), 3 * random(48, 2, seed=1)
IN_ORDER = {"epochs": 2, "batch_size": 16, "shuffle": False}


def assert_trains_as_keras(make, x=X, y=Y, **options):
    ours, theirs = twins(make)
    abreast.fit(ours, x, y, **IN_ORDER, **on(2) | options)
    theirs.fit(x, y, verbose=0, **IN_ORDER)
    assert_same(ours, theirs)
    return ours


def test_what_a_config_omits_stays_on_the_built_in_path(tmp_path, capfd):
    def make():
        base = keras.Sequential([keras.Input((6,)), layers.Dense(8), layers.Dense(8, "tanh")])
        head = [layers.LayerNormalization(), layers.Dense(2)]
        model = keras.Sequential([keras.Input((6,)), base, *head])
        base.trainable = False
        base.layers[1].trainable = True
        optimizer = keras.optimizers.AdamW(0.01, weight_decay=2)
        optimizer.exclude_from_weight_decay([head[1].kernel], ["bias", "gamma"])
        model.compile(optimizer, keras.losses.Huber(delta=0.1))
        return model

    ours = assert_trains_as_keras(make, out=tmp_path)
    assert "note:" not in capfd.readouterr().err
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(X, Y, verbose=0) == pytest.approx(ours.evaluate(X, Y, verbose=0))


def test_layers_and_losses_that_no_config_could_rebuild(capfd):
    class Scaled(layers.Layer):
        def __init__(self, function, table):  # no **kwargs, and nothing that JSON holds
            super().__init__()
            self.function, self.table = function, table
            self.inner = [layers.Dense(6), layers.Dense(6)]

        def call(self, x, training=False):
            self.steps += bool(training)
            return (
                ops.multiply(self.function(self.inner[1](self.inner[0](x))), self.table) * self.gain
            )

    def quantile(q):
        return lambda true, given: ops.mean(
            ops.maximum(q * (true - given), (q - 1) * (true - given)), -1
        )

    def powered(true, given, power):
        return ops.mean(ops.abs(true - given) ** power, -1)

    def make():
        scaled, half_frozen = Scaled(ops.tanh, np.linspace(1, 2, 6, dtype="f")), layers.Dense(6)
        scaled.gain, scaled.steps = 0.5, 0
        hidden = half_frozen(scaled(inputs := keras.Input((6,))))
        scaled.inner[0].trainable = half_frozen.kernel.trainable = False
        model = keras.Model(inputs, [layers.Dense(2)(hidden) for _ in range(3)])
        losses = [quantile(0.1), quantile(0.9), functools.partial(powered, power=1.5)]
        model.compile(keras.optimizers.SGD(0.05), losses)
        return model

    ours = assert_trains_as_keras(make, y=[Y, Y, Y], memory_limit="1GiB")  # so that it is profiled
    assert ours.layers[1].steps == 6
    assert "note:" not in capfd.readouterr().err


def small(optimizer="sgd", loss="mse"):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(2)])
    model.compile(optimizer, loss)
    return model


def test_layers_whose_configs_have_no_names():
    class Gain(layers.Layer):
        def __init__(self, gain, **options):
            super().__init__(**options)
            self.gain = gain

        def call(self, x):
            return self.gain * x

    def make():
        model = keras.Sequential([keras.Input((6,)), Gain(0.5), layers.Dense(2), Gain(3)])
        model.compile("sgd", "mse")
        return model

    assert_trains_as_keras(make)


def test_the_check_takes_the_general_path_past_a_planted_fault(monkeypatch, capfd):
    def make():
        model = small()
        model.layers[0].kernel.regularizer = keras.regularizers.L2(0.5)  # which no config has
        return model

    assert_trains_as_keras(make)
    assert "the loss of a few samples is" in capfd.readouterr().err

    monkeypatch.setattr(archive, "has_state_outside_config", lambda _: False)
    hooked = small()
    hooked.layers[0].kernel.value.register_hook(lambda gradient: 2 * gradient)
    with pytest.raises(abreast.InputError, match=r"the gradient of .*kernel.* is off"):
        abreast.fit(hooked, X, Y, **on(1))


def test_the_check_stops_what_no_path_reproduces():
    optimizer = keras.optimizers.SGD(0.1)
    optimizer._clip_gradients = lambda gradients: [0.5 * each for each in gradients]
    with pytest.raises(abreast.InputError, match=r"the update of .*kernel.* is off"):
        abreast.fit(small(optimizer), X, Y, **on(1))

    def penalized(true, given):
        return ops.mean((true - given) ** 2, -1) + ops.sum(model.layers[0].kernel ** 2)

    model = small(loss=penalized)
    with pytest.raises(abreast.InputError, match=r"the gradient of .*kernel.* is off"):
        abreast.fit(model, X, Y, **on(1))


def test_on_another_back_end_a_config_must_hold_all():
    class Gain(layers.Layer):
        def __init__(self, gain=1, **options):
            super().__init__(**options)
            self.gain, self.inner = gain, layers.Dense(2)

        def call(self, x):
            return self.gain * self.inner(x)

    def rebuilt(layer):
        return LayerConfig.of(
            layer, keras.saving.serialize_keras_object(layer), {"Gain": Gain}
        ).make()

    (layer := Gain(3, name="gain"))(X)
    layer.inner.trainable = False
    assert (rebuilt(layer).gain, rebuilt(layer).inner.trainable) == (3, False)
    layer.gain = 5
    with pytest.raises(abreast.InputError, match=r"gain\.gain is 5, but its config makes it 3"):
        rebuilt(layer)


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 2, bias=False), nn.BatchNorm1d(2, momentum=None)
        self.calls, self.sizes, self.tally = 0, [], Tally()
        self.register_buffer("seen", torch.tensor(2**40))
        self.register_buffer("average", torch.zeros(2, 6))
        self.register_buffer("mask", torch.tensor([True, True]))
        self.register_buffer("scale", torch.tensor(1 + 2**-40, dtype=torch.float64))

    def forward(self, x):
        self.calls += 1
        self.tally.count += 2
        self.seen += 1
        self.sizes.append(self.calls)
        self.average = 0.5 * self.average + self.linear.weight.detach()
        return self.norm(self.linear(x)) * min(1, self.calls / 4) * self.mask + self.average.mean()


class Clipped(torch.optim.SGD):
    def __init__(self, parameters, limit):
        super().__init__(parameters, 0.1, momentum=0.5)
        self.limit = limit

    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], self.limit)
        self.limit *= 0.9
        super().step()


def train_alone(model, optimizer, scheduler, x, y):
    for inputs, labels in [*zip(x.split(16), y.split(16), strict=True)] * 2:
        optimizer.zero_grad()
        functional.mse_loss(model(inputs), labels).backward()
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("plan", [on(2, [0, 1]), on(2, [1, 2]) | {"micro_batches": 2}])
def test_hooks_attributes_and_a_scheduler_go_and_come_back(tmp_path, plan):
    def make():
        model = seeded(Counting)
        model.linear.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        model.norm.bias.register_post_accumulate_grad_hook(lambda x: x.grad.mul_(3) is None or None)
        optimizer = Clipped(model.parameters(), 1)

        def shrink(optimizer, *_):
            optimizer.param_groups[0]["params"][0].data.mul_(0.95)

        optimizer.register_step_post_hook(shrink)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    alone, optimizer, scheduler = make()
    train_alone(alone, optimizer, scheduler, x, y)

    model, own, own_scheduler = make()
    options = IN_ORDER | plan | {"loss": "mse_loss", "optimizer": own, "out": tmp_path}
    with pytest.raises(abreast.InputError, match=r"StepLR, and fit.. cannot know when"):
        abreast.fit(model, x, y, **options)
    for epochs in (1, 2):
        abreast.fit(model, x, y, scheduler_interval="step", **options | {"epochs": epochs})
    assert (model.calls, model.sizes, int(model.seen)) == (6, alone.sizes, 2**40 + 6)
    assert model.tally.count == 12
    assert (own.limit, own_scheduler.state_dict()) == (optimizer.limit, scheduler.state_dict())
    assert own.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
    (fresh := Counting()).load_state_dict(saved := load_file(tmp_path / "model.safetensors"))
    assert (saved["seen"].item(), saved["scale"].item()) == (2**40 + 6, 1 + 2**-40)
    for trained in (model, fresh):
        trained.mask = alone.mask = torch.ones(2)
        assert_same_state(trained, alone)


def test_a_worker_has_the_scripts_globals_or_the_check_stops_it(tmp_path, monkeypatch):
    (tmp_path / "own_layers.py").write_text(
        "import torch\nGAIN = 1\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x): return GAIN * super().forward(x)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own_layers", raising=False)
    own_layers = importlib.import_module("own_layers")
    own_layers.GAIN, model = 3, own_layers.Net(6, 2)
    assert_close(abreast.predict(model, X, **on(1)), to_numpy(model(torch.from_numpy(X))))

    with (
        nn.modules.module.register_module_forward_hook(lambda _, __, output: output + 1),
        pytest.raises(abreast.InputError, match="a worker does not compute what your process does"),
    ):
        abreast.fit(model, X, Y, loss="mse_loss", **on(1))


class MaxNorm(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.3)
        return super().forward(x)


class Wrapping(torch.optim.Optimizer):
    """As SAM and Lookahead do, it shares its groups with the one inside."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.inner = torch.optim.SGD(self.param_groups, momentum=0.5)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()
        for weight in self.param_groups[0]["params"]:
            weight.data = 0.98 * weight.data


def test_rebound_data_a_wrapping_optimizer_and_a_patched_step():
    def make():
        model = seeded(lambda: nn.Sequential(MaxNorm(6, 4), nn.Tanh(), nn.Linear(4, 2)))
        optimizer = Wrapping(model.parameters())
        scheduler, plain = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), optimizer.step

        def clip_and_step():
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            plain()

        optimizer.step = clip_and_step
        return model, optimizer, scheduler

    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    alone, optimizer, scheduler = make()
    train_alone(alone, optimizer, scheduler, x, y)

    model, own, _scheduler = make()
    options = IN_ORDER | on(2, [1, 3]) | {"scheduler_interval": "step"}
    abreast.fit(model, x, y, loss="mse_loss", optimizer=own, **options)
    assert_same_state(model, alone)
    assert own.inner.param_groups[0]["lr"] == optimizer.inner.param_groups[0]["lr"] < 0.05
