"""Whole well-known networks, with random weights, on each kind of plan."""

import os

import keras
import numpy as np
import pytest
from keras import applications, layers

from harness import CORES, assert_close, classes, random
from judge import to_numpy

SLOW = pytest.mark.skipif(not os.environ.get("ABREAST_SLOW"), reason="slow: make test-slow")


def u_net():
    def block(x, filters):
        x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
        return layers.ReLU()(layers.BatchNormalization()(x))

    x = image = keras.Input((16, 16, 3))
    skips = []
    for filters in (4, 8):
        skips.append(block(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 16)
    for filters in (8, 4):
        x = block(
            layers.Concatenate()([layers.Conv2DTranspose(filters, 2, 2)(x), skips.pop()]), filters
        )
    return keras.Model(image, layers.Conv2D(5, 1, activation="softmax")(x))


def transformer():
    x = sequence = keras.Input((12, 16))
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(16)(layers.Dense(32, "gelu")(x)))
    return keras.Model(sequence, layers.Dense(5, "softmax")(layers.GlobalAveragePooling1D()(x)))


def application(name):
    def make():
        model = getattr(applications, name)(weights=None, input_shape=(64, 64, 3), classes=5)
        for layer in model.layers:
            if isinstance(layer, layers.Dropout):  # Keras would draw other masks
                layer.rate = 0.0
            if isinstance(
                layer, layers.BatchNormalization
            ):  # or the output would hardly depend on the input
                layer.momentum = 0.0
        model(random(8, 64, 64, 3, seed=2), training=True)
        return model

    return pytest.param(make, id=name, marks=SLOW)


NETWORKS = [
    u_net,
    transformer,
    *map(application, ["ResNet50", "MobileNetV2", "EfficientNetB0", "DenseNet121"]),
]


def distances(actual, expected):
    """Of each layer's change, as a fraction of that change."""
    return np.array(
        [np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in zip(actual, expected, strict=True)]
    )


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
@pytest.mark.parametrize("make", NETWORKS)
def test_agrees_with_keras_in_output_and_after_one_step(abreast, make):
    keras.utils.set_random_seed(1)
    model = make()
    model.compile(keras.optimizers.SGD(64.0), "categorical_crossentropy")
    x, y = random(8, *model.input.shape[1:]), np.eye(5)[classes(5, 8, *model.output.shape[1:-1])]
    file, output, start = abreast.as_argument(model), to_numpy(model(x)), model.get_weights()

    def by_layer(model):
        learners = [layer for layer in model.layers if layer.trainable_weights]
        return [np.concatenate([w.ravel() for w in layer.get_weights()]) for layer in learners]

    def change(trained):
        return [after - first for after, first in zip(by_layer(trained), before, strict=True)]

    def in_keras(inputs):
        model.set_weights(start)
        return model.train_on_batch(inputs, y), change(model)

    before = by_layer(model)
    loss, expected = in_keras(x)
    # In a deep random network, rounding tips some ReLUs over, and that shows in every gradient
    # before them. So the measure is what Keras makes of inputs that are off by a millionth.
    nudged = [x * (1 + 1e-6 * random(*x.shape, seed=seed)) for seed in (1, 2, 3)]
    noise = max(distances(in_keras(inputs)[1], expected).max() for inputs in nudged)

    middle = model.layers[len(model.layers) // 2].name
    stages = [f"*=cpu:{CORES[0]}", f"{middle}..{model.layers[-1].name}=cpu:{CORES[1]}"]
    for plan in [
        {},
        {"workers": 2},
        {"workers": 2, "shares": None, "place": stages, "micro_batches": 1},
    ]:
        assert_close(abreast.predict(file, x, batch_size=8, **plan), output)
        run = abreast.train(file, x, y, batch_size=8, no_shuffle=True, **plan)
        assert_close(run.report["history"][0]["loss"], loss)
        errors = distances(change(keras.models.load_model(run.model)), expected)
        assert errors[-1] <= 1e-4, "no ReLU comes after the last layer"
        assert errors.max() <= max(1e-4, 3 * noise)
