"""Each optimizer against Keras', on supplied gradients."""

import json

import keras
import numpy as np
import pytest
from keras import layers, optimizers

from harness import BUILD, assert_all_close, assert_close, random, stored_arrays
from keras_reference import BATCH, sequential, to_numpy

CASES = {
    "sgd": lambda: optimizers.SGD(),
    "momentum": lambda: optimizers.SGD(0.1, momentum=0.9, weight_decay=0.1),
    "nesterov": lambda: optimizers.SGD(0.1, momentum=0.9, nesterov=True),
    "adam": lambda: optimizers.Adam(),
    "amsgrad": lambda: optimizers.Adam(0.01, 0.8, 0.6, epsilon=1e-3, amsgrad=True),
    "adamw": lambda: optimizers.AdamW(0.01, weight_decay=0.3),
    "rmsprop": lambda: optimizers.RMSprop(),
    "rmsprop-centered": lambda: optimizers.RMSprop(0.01, 0.8, centered=True, weight_decay=0.1),
    "rmsprop-momentum": lambda: optimizers.RMSprop(momentum=0.5, centered=True),
    "adadelta": lambda: optimizers.Adadelta(1.0, 0.9, weight_decay=0.1),
    "adagrad": lambda: optimizers.Adagrad(0.1, 0.2),
    "adamax": lambda: optimizers.Adamax(0.01, 0.8, 0.9),
    "ftrl": lambda: optimizers.Ftrl(0.1, -0.4, 0.2, 1e-12, 0.1, 0.05, beta=0.3),
    "lion": lambda: optimizers.Lion(0.01, 0.8),
    "nadam": lambda: optimizers.Nadam(0.01),
    "schedule-free": lambda: optimizers.ScheduleFreeAdamW(0.01, warmup_steps=2, weight_decay=0.1),
}
WITH_STATE = {
    name: CASES[name]
    for name in ("momentum", "amsgrad", "adamw", "rmsprop-momentum", *list(CASES)[-7:])
}
DECAY = optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)
# These need a model: they treat each parameter as a whole, or do more than update it.
ON_MODELS = {
    "adafactor": lambda: optimizers.Adafactor(0.05, weight_decay=0.1),
    "lamb": lambda: optimizers.Lamb(0.02, weight_decay=0.1),
    "muon": lambda: optimizers.Muon(0.02, exclude_layers=["la.t"], adam_lr_ratio=0.5),
    "muon-plain": lambda: optimizers.Muon(0.02, nesterov=False, rms_rate=None, ns_steps=3),
    "averaged": lambda: optimizers.Adam(0.01, use_ema=True, ema_momentum=0.7),
    "accumulated": lambda: optimizers.Nadam(DECAY, gradient_accumulation_steps=2, clipnorm=0.3),
    "both": lambda: optimizers.SGD(
        0.1,
        use_ema=True,
        ema_momentum=0.5,
        ema_overwrite_frequency=2,
        gradient_accumulation_steps=2,
    ),
}


def in_keras_own_arithmetic(optimizer):
    """On its torch back end Keras swaps in other classes. These are the ones it documents."""
    portable = next(c for c in type(optimizer).__mro__ if ".backend." not in c.__module__)
    rate = optimizer._learning_rate
    rate = rate if callable(rate) else float(rate)
    plain = object.__new__(portable)
    plain.__init__(**optimizer.get_config() | {"learning_rate": rate})
    return plain


@pytest.mark.parametrize("case", CASES)
def test_on_supplied_gradients(anywhere, case):
    optimizer = in_keras_own_arithmetic(CASES[case]())
    # Down to 1e-9, where it matters how epsilon comes in. Each size is judged on its own.
    sizes = 10.0 ** -np.arange(10)
    gradients = (random(12, 10, BATCH) * sizes[:, None]).astype("float32")
    start = (random(10, BATCH, seed=1) * sizes[:, None] / 100).astype("float32")

    weights = keras.Variable(start.copy())
    for gradient in gradients:
        optimizer.apply([keras.ops.convert_to_tensor(gradient)], [weights])

    config = json.dumps(keras.optimizers.serialize(optimizer))
    rows = anywhere.as_argument(np.concatenate([start[None], gradients]))
    program = BUILD / "tests" / "apply-gradients"
    printed = anywhere.spawn([program, "gpu" if anywhere.cards else "cpu", config, rows]).finish()
    actual = np.array(printed.split(), "float32").reshape(start.shape)
    for size, ours, theirs in zip(
        sizes, actual - start, to_numpy(weights.value) - start, strict=True
    ):
        assert_close(ours, theirs, f"gradients of {size}")


def assert_moves_from_keras_and_back(runner, optimizer, **options):
    first, last = layers.LayerNormalization(), layers.Dense(2, name="last")
    model = sequential((3,), first, layers.Dense(13, "tanh"), layers.Dense(7), last)
    model.compile(in_keras_own_arithmetic(optimizer), "mse")
    x, y = random(BATCH, 3), random(BATCH, 2, seed=1)
    model.fit(x, y, batch_size=16, shuffle=False, verbose=0)

    run = runner.train(model, x, y, batch_size=16, no_shuffle=True, workers=2, **options)
    model.fit(x, y, batch_size=16, shuffle=False, verbose=0)
    expected = runner.as_argument(model)
    for group in ("layers", "optimizer"):
        assert_all_close(stored_arrays(run.model, group), stored_arrays(expected, group))
    assert int(keras.models.load_model(run.model).optimizer._iterations) == 6


@pytest.mark.parametrize("case", WITH_STATE)
def test_training_moves_from_keras_and_back(abreast, case):
    assert_moves_from_keras_and_back(abreast, WITH_STATE[case]())


@pytest.mark.parametrize("case", ON_MODELS)
def test_whole_parameters_averages_and_accumulation(anywhere, case):
    assert_moves_from_keras_and_back(anywhere, ON_MODELS[case]())


def test_averages_and_accumulators_may_be_sharded_and_whole_parameters_may_not(abreast):
    x = random(BATCH, 3)
    model = sequential((3,), layers.Dense(40, "tanh"), layers.Dense(3))
    model.compile(ON_MODELS["both"](), "mse")
    options = {"batch_size": 8, "workers": 2}
    whole = abreast.train(model, x, x, **options)
    plan = json.loads((whole.out / "plan.json").read_text()) | {"shard_optimizer": True}
    options |= {"plan": plan, "shares": None}
    sharded = abreast.train(model, x, x, **options)
    assert_all_close(sharded.weights, whole.weights)
    assert_all_close(sharded.optimizer_state, whole.optimizer_state)
    assert "which Lamb needs whole" in abreast.refusal(model, x, x, optimizer="lamb", **options)


def test_a_longer_run_goes_on_from_the_weights_and_not_their_averages(abreast):
    x = random(BATCH, 3)
    model = sequential((3,), layers.Dense(3))
    model.compile(ON_MODELS["averaged"](), "mse")
    file = abreast.as_argument(model)
    first = abreast.train(file, x, x, epochs=1)
    longer = abreast.train(file, x, x, epochs=2, out=first.out)
    assert_all_close(longer.weights, abreast.train(file, x, x, epochs=2).weights)
