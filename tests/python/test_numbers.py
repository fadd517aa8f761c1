"""Types reach a model as they are, random streams never repeat, and a batch is normalised whole."""

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import abreast
from harness import assert_close, random
from keras_reference import assert_same, sequential, twins
from modules import Cnn, assert_same_state, images, on, seeded, sgd, train_plainly

BIG = 2**53 + 1


class Typed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 4)

    def forward(self, seconds, pixels, ids, plain):
        exact = [seconds - 1.7e9, (pixels.dtype == torch.uint8) * pixels, ids - BIG]
        return torch.cat([x.float() for x in exact], 1) + 0 * self.linear(plain)[:, :3]


@pytest.mark.parametrize("kind", ["arrays", "a data set"])
def test_arrays_keep_their_types_unless_the_module_cannot_take_them(kind, capfd):
    small = np.arange(6)[:, None]
    x = (1.7e9 + small / 8, small.astype("uint8"), BIG + small, np.ones((6, 2)))
    y = 1.7e9 + small / 8

    def loss(output, labels):
        return (output[:, :1].double() - (labels - 1.7e9)).abs().mean() + (
            output[:, 1:].mean() - 2.5
        )

    if kind == "arrays":
        scores = abreast.evaluate(Typed(), x, y, loss=loss, **on(2))
    else:
        rows = [(tuple(part[i] for part in x), y[i]) for i in range(6)]
        scores = abreast.evaluate(
            Typed(), torch.utils.data.Subset(rows, range(6)), loss=loss, **on(2)
        )
    assert scores["loss"] == pytest.approx(0, abs=1e-6)
    assert capfd.readouterr().err.count("gets float64 as float32") == 1


def test_large_ids_keep_their_digits_through_keras_operations():
    def make():
        ids = keras.Input((2,), dtype="int64")
        rows = layers.Embedding(10, 3)(layers.Lambda(lambda x: x % 10)(ids - 2**40))
        model = keras.Model(ids, layers.Flatten()(rows))
        model.compile("sgd", "mse")
        return model

    ours, theirs = twins(make)
    ids, y = 2**40 + np.arange(32).reshape(16, 2), random(16, 6)
    abreast.fit(ours, ids, y, **on(2))
    theirs.fit(ids, y, verbose=0)
    assert_same(ours, theirs)


def test_the_command_refuses_ids_that_a_built_in_layer_would_round(abreast):
    ids = keras.Input((1,), dtype="int64")
    model = keras.Model(ids, layers.Dense(1)(ids - 2**24))
    error = abreast.refusal(model, 2**24 + np.arange(4)[:, None], random(4), loss="mse")
    assert "only of whole numbers below 2^24" in error


def test_each_call_of_fit_draws_anew_and_a_script_repeats():
    def losses():
        keras.utils.set_random_seed(1)
        model = sequential((6,), layers.Dropout(0.5, name="drop"), layers.Dense(1))
        model.compile(keras.optimizers.SGD(0.0), "mse")
        reports = [abreast.fit(model, random(32, 6), random(32), seed=3, **on(1)) for _ in range(2)]
        return [report["history"][0]["loss"] for report in reports]

    first = losses()
    assert first[0] != first[1]
    assert losses() == first


def test_a_data_sets_draws_do_not_repeat_in_a_long_epoch(scripts):
    printed = scripts.start("""
        import numpy as np
        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 600
            def __getitem__(self, index):
                return np.array([torch.rand((), dtype=torch.float64).item(), np.random.rand()])
        model = nn.Linear(2, 1)
        loop = abreast.Loop(model, sgd(model), **on(1))
        drawn = torch.cat([x for _ in range(2) for x in loop.shares(DataLoader(Noise(), 2))])
        print(*(len(column.unique()) for column in drawn.T))
        """).finish()
    assert printed.split()[:2] == ["1200", "1200"]


def normalised(count, **options):
    blocks = [
        (nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6, **options), nn.Tanh()) for _ in range(count)
    ]
    return nn.Sequential(*(module for block in blocks for module in block), nn.Linear(6, 3))


@pytest.mark.parametrize(
    ("make", "options", "is_traced"),
    [
        (Cnn, on(2, [3, 1]), False),
        (lambda: normalised(5), on(1), True),
        (lambda: normalised(2, track_running_stats=False), on(1), False),
    ],
    ids=["whole", "traced", "with no running statistics"],
)
def test_a_modules_micro_batches_share_their_statistics(tmp_path, make, options, is_traced):
    model, (x, y) = seeded(make), images(35)
    if make is not Cnn:
        x, y = x[:, 0, 0, :6], y % 3
    expected = train_plainly(model, x, y, 20)
    abreast.fit(
        model,
        TensorDataset(x, y),
        loss=functional.cross_entropy,
        optimizer=sgd(model),
        batch_size=20,
        micro_batches=4,
        shuffle=False,
        out=tmp_path,
        **options,
    )
    assert_same_state(model, expected)
    assert ('"traced": true' in (tmp_path / "plan.json").read_text()) == is_traced


def test_local_statistics_are_each_micro_batchs_own(abreast):
    model = sequential((3,), layers.BatchNormalization(), layers.Dense(1))
    x, y = random(8, 3), random(8, 1)
    options = {"batch_size": 8, "micro_batches": 2, "no_shuffle": True, "loss": "mse"}
    file = abreast.as_argument(model)
    run = abreast.train(file, x, y, batch_norm="local", **options)
    errors = [model(x[i : i + 4], training=True).detach().numpy() - y[i : i + 4] for i in (0, 4)]
    assert_close(run.report["history"][0]["loss"], np.square(errors).mean())
    options |= {"micro_batches": 4, "epochs": 2, "batch_norm": "local", "out": run.out}
    assert "has used micro-batches of 4" in abreast.train(file, x, y, status=2, **options).stderr
