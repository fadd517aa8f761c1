"""Layers that augment or resize images, against Keras'."""

import keras
import numpy as np
import pytest
from keras import layers

import abreast as package
from harness import assert_close, random
from keras_reference import assert_same_gradients, sequential, to_numpy
from modules import on

IMAGES = random(5, 6, 9, 2)
FIRST = {"data_format": "channels_first"}


def beside(makers, shape):
    """Each layer on images that have been through weights, so that their gradients count too."""
    keras.utils.set_random_seed(1)
    images = keras.Input(shape)
    mixed = layers.Dense(shape[-1])(images)
    # Each has a copy, since Keras' RandomBrightness changes its input.
    outputs = [layers.Flatten()(make()(mixed + 0)) for make in makers]
    return keras.Model(images, layers.Concatenate()(outputs))


def test_with_nothing_left_to_chance_they_are_keras_arithmetic(anywhere):
    fills = ("reflect", "wrap", "nearest", "constant")
    makers = [
        *(lambda x=x: layers.RandomRotation((0.1, 0.1), x, fill_value=0.5) for x in fills),
        lambda: layers.RandomRotation((-0.2, -0.2), interpolation="nearest", **FIRST),
        lambda: layers.RandomTranslation((0.3, 0.3), (-0.45, -0.45)),
        lambda: layers.RandomZoom((0.4, 0.4)),
        lambda: layers.RandomZoom((-0.3, -0.3), (0.9, 0.9), "constant"),
        lambda: layers.RandomBrightness((0.1, 0.1), value_range=(-1, 1)),
        lambda: layers.RandomContrast(0, value_range=(-1, 1)),
        lambda: layers.CenterCrop(3, 4),
        lambda: layers.CenterCrop(8, 4),
        lambda: layers.Resizing(4, 13),
        lambda: layers.Resizing(4, 4, "nearest", crop_to_aspect_ratio=True),
        lambda: layers.Resizing(3, 5, "bicubic", antialias=True),
    ]
    model = beside(makers, IMAGES.shape[1:])
    assert_close(anywhere.predict(model, IMAGES, workers=2), model.predict(IMAGES, verbose=0))
    y = random(len(IMAGES), model.output.shape[1], seed=1)
    assert_same_gradients(anywhere, model, "mse", IMAGES, y, workers=2)


RANDOM = {
    "flip": lambda: layers.RandomFlip(),
    "flip-across": lambda: layers.RandomFlip("horizontal"),
    "rotation": lambda: layers.RandomRotation(0.1),
    "translation": lambda: layers.RandomTranslation(0.2, (0, 0.3)),
    "zoom": lambda: layers.RandomZoom(0.5, 0.2),
    "brightness": lambda: layers.RandomBrightness(0.2, value_range=(-3, 3)),
    "contrast": lambda: layers.RandomContrast((0.2, 0.6), value_range=(-9, 9)),
}


def test_they_have_keras_distributions_and_follow_the_sample(abreast):
    """One step of SGD on a PReLU of negative values shows each pixel's mean square."""
    keras.utils.set_random_seed(1)
    count = 1500
    x = np.repeat(random(1, 4, 5, 1), count, 0)
    images = keras.Input(x.shape[1:])
    changed = layers.Concatenate()([make()(images + 0) for make in RANDOM.values()])
    model = keras.Model(images, layers.PReLU("ones")(changed - 10))
    y = np.full((count, *changed.shape[1:]), -10, "float32")
    model.compile(keras.optimizers.SGD(1.0), keras.losses.MeanSquaredError())

    def gradient(workers):
        (after,) = abreast.train(model, x, y, batch_size=count, workers=workers).weights.values()
        return (1 - after) * y[0].size / 2

    values = to_numpy(model(x, training=True))
    terms = values * (values + 10)
    error = 5 * np.sqrt(2 / count) * terms.std(0) + 1e-3
    ours, unchanged = gradient(1), (x[0] - 10) * x[0]
    assert (np.abs(ours - terms.mean(0)) < error).all()
    assert (np.abs(ours - unchanged) > error).any((0, 1)).sum() >= 4
    assert_close(gradient(3), ours)


@pytest.mark.parametrize("pads", [False, True])
def test_python_runs_what_the_engine_lacks(pads):
    model = sequential(IMAGES.shape[1:], layers.Resizing(4, 4, pad_to_aspect_ratio=pads))
    assert_close(package.predict(model, IMAGES, **on(2)), model.predict(IMAGES, verbose=0))
