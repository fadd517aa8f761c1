"""Half precision, against float32 and against Keras."""

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch.nn import functional

import abreast as package
from harness import architecture, assert_close, classes, random
from keras_reference import randomize, sequential, to_numpy
from modules import Cnn, images, on, seeded, sgd

MODEL = architecture(
    (6, 6, 3),
    ("Conv2D", {"filters": 8, "kernel_size": 3, "padding": "same"}),
    ("BatchNormalization", {}),
    ("Activation", {"activation": "tanh"}),
    ("AveragePooling2D", {}),
    ("Reshape", {"target_shape": [9, 8]}),
    ("LayerNormalization", {}),
    ("LSTM", {"units": 8}),
    ("Dropout", {"rate": 0.1}),
    ("Dense", {"units": 16, "activation": "tanh"}),
    ("Dense", {"units": 4, "activation": "softmax"}),
    optimizer={"class_name": "SGD", "config": {"learning_rate": 0.1}},
    loss="sparse_categorical_crossentropy",
)
X, Y = random(48, 6, 6, 3), classes(4, 48)


def distance(first, second):
    return np.sqrt(sum(np.sum((first[name] - second[name]) ** 2) for name in first))


def test_steps_differ_from_float32_by_their_rounding(anywhere):
    def weights(**options):
        return anywhere.train(MODEL, X, Y, batch_size=24, **options).weights

    exact = weights()
    step = distance(exact, weights(learning_rate=0))
    devices = anywhere.devices(2)["devices"].split(",")
    ways = [{"workers": 2}]
    if devices[0] != devices[1]:
        ways.append(
            {
                "workers": 2,
                "shares": None,
                "place": [f"layer_1={devices[0]}", f"layer_2..layer_10={devices[1]}"],
                "micro_batches": 1,
            }
        )
    for precision, rounding in [("bf16", 2**-8), ("fp16", 2**-11)]:
        for way in ways:
            assert (
                rounding / 20
                < distance(weights(precision=precision, **way), exact) / step
                < 10 * rounding
            )
    assert 2**-12 < distance(weights(workers=2, half_gradients=True), exact) / step < 2**-6


def test_masks_fit_float16(anywhere):
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(4, 5, mask_zero=True)(tokens)
    x = layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    scores = keras.ops.sum(layers.Dense(2)(x), -1)
    model = randomize(
        keras.Model(tokens, layers.Softmax()(scores, mask=keras.ops.not_equal(tokens, 0)))
    )
    given = classes(4, 16, 5)
    assert_close(
        anywhere.predict(model, given, precision="fp16"),
        to_numpy(model(given)),
        tolerance=0.01,
        floor=0.01,
    )


def test_all_workers_skip_a_step_that_overflows_in_one_and_the_scale_is_kept(abreast):
    """The first layer's gradient is 100 times the scale, and the second's stays small."""
    model = sequential(
        (1,), layers.Dense(1, use_bias=False, name="a"), layers.Dense(1, use_bias=False, name="b")
    )
    model.set_weights([np.full((1, 1), 2**-10), np.full((1, 1), 1.0)])
    model.compile(keras.optimizers.SGD(2**-20), "mae")
    x, y = np.full((1, 1), 100, "float32"), np.zeros(1)
    first, second = abreast.devices(2)["devices"].split(",")
    options = {
        "workers": 2,
        "shares": None,
        "place": [f"a={first}", f"b={second}"],
        "precision": "fp16",
    }
    model_file = abreast.as_argument(model)
    stopped = abreast.train(model_file, x, y, steps=6, **options)  # from 32,768 down to 512
    assert [array.item() for array in stopped.weights.values()] == [2**-10, 1]
    run = abreast.train(model_file, x, y, steps=7, out=stopped.out, **options)
    assert_close(run.weights["dense/vars/0"], [[2**-10 - 100 * 2**-20]])
    assert run.weights["dense_1/vars/0"] < 1


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_keras_policies_and_their_optimizer_state(abreast, policy):
    keras.mixed_precision.set_global_policy(policy)
    try:
        model = sequential((5,), layers.Dense(16, "tanh"), layers.Dense(2, dtype="float32"))
        model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
        x, y = random(32, 5), 0.1 * random(32, 2, seed=1)
        model.fit(x, y, verbose=0)
        run = abreast.train(model, x, y, workers=2, epochs=2)
        model.fit(x, y, epochs=2, verbose=0)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert ("in fp16" if policy == "mixed_float16" else "in bf16") in run.stderr
    loaded = keras.models.load_model(run.model)
    assert type(loaded.optimizer) is type(model.optimizer)
    for ours, theirs in zip(loaded.optimizer.variables, model.optimizer.variables, strict=True):
        assert_close(
            to_numpy(ours.value), to_numpy(theirs.value), theirs.path, tolerance=0.02, floor=0.02
        )


def test_a_module_runs_as_under_autocast():
    model, expected, (x, y) = seeded(Cnn), seeded(Cnn), images(16)
    before = seeded(Cnn).state_dict()
    with torch.autocast("cpu"):
        outputs = expected(x)
    functional.cross_entropy(outputs.float(), y).backward()
    sgd(expected).step()
    options = {"loss": functional.cross_entropy, "optimizer": sgd(model), "batch_size": 16}
    report = package.fit(model, x, y, precision="bf16", shuffle=False, **options, **on(1, None))
    exact = functional.cross_entropy(seeded(Cnn)(x), y).item()
    assert report["history"][0]["loss"] != pytest.approx(exact, 1e-6)
    ours, theirs = (
        {k: v.numpy() for k, v in m.state_dict().items() if v.ndim} for m in (model, expected)
    )
    assert distance(ours, theirs) < 0.05 * distance(
        theirs, {k: v.numpy() for k, v in before.items()}
    )
