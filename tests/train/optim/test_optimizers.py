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
}
WITH_STATE = ["momentum", "amsgrad", "adamw", "rmsprop-momentum", *list(CASES)[-6:]]


def in_keras_own_arithmetic(optimizer):
    """On its torch back end Keras swaps in other classes. These are the ones it documents."""
    portable = next(c for c in type(optimizer).__mro__ if ".backend." not in c.__module__)
    plain = object.__new__(portable)
    plain.__init__(**optimizer.get_config())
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


@pytest.mark.parametrize("case", WITH_STATE)
def test_training_moves_from_keras_and_back(abreast, case):
    model = sequential((3,), layers.Dense(13, "tanh"), layers.Dense(13), layers.Dense(2))
    model.compile(in_keras_own_arithmetic(CASES[case]()), "mse")
    x, y = random(BATCH, 3), random(BATCH, 2, seed=1)
    model.fit(x, y, batch_size=16, shuffle=False, verbose=0)

    run = abreast.train(model, x, y, batch_size=16, no_shuffle=True, workers=2)
    model.fit(x, y, batch_size=16, shuffle=False, verbose=0)
    expected = abreast.as_argument(model)
    for group in ("layers", "optimizer"):
        assert_all_close(stored_arrays(run.model, group), stored_arrays(expected, group))
    assert int(keras.models.load_model(run.model).optimizer.iterations) == 6
