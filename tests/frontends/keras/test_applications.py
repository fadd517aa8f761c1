"""Whole well-known networks, with random weights, on each kind of plan."""

import os

import keras
import numpy as np
import pytest
from keras import applications, layers

from harness import CORES, assert_close, classes, random
from keras_reference import to_numpy

SLOW = pytest.mark.skipif(not os.environ.get("ABREAST_SLOW"), reason="slow: make test-slow")
APPLICATIONS = ["ResNet50", "MobileNetV2", "EfficientNetB0", "DenseNet121"]
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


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
    model = getattr(applications, name)(weights=None, input_shape=(64, 64, 3), classes=5)
    for layer in model.layers:
        if isinstance(layer, layers.Dropout):  # Keras would draw other masks.
            layer.rate = 0.0
        if isinstance(layer, layers.BatchNormalization):  # The output must depend on the input.
            layer.momentum = 0.0
    return model


def calibrated(model):
    model(random(8, 64, 64, 3, seed=2), training=True)
    return model


def smoothed(model):
    """Returns the network without ReLUs or max pooling, so that its gradient is continuous."""

    def clone(layer):
        config = layer.get_config()
        if isinstance(layer, layers.ReLU) or config.get("activation") == "relu":
            return layers.Activation("softplus", name=layer.name)
        if isinstance(layer, layers.MaxPooling2D):
            return layers.AveragePooling2D.from_config(config)
        return type(layer).from_config(config)

    return keras.models.clone_model(model, clone_function=clone)


def weights_by_layer(model):
    trainable = [layer for layer in model.layers if layer.trainable_weights]
    return [np.concatenate([w.ravel() for w in layer.get_weights()]) for layer in trainable]


class OneStep:
    """Compares a step of SGD with Keras'. The rate is large, so that the gradients show in full."""

    def __init__(self, model):
        model.compile(keras.optimizers.SGD(64.0), "categorical_crossentropy")
        self.model, self.start, self.before = model, model.get_weights(), weights_by_layer(model)
        self.x = random(8, *model.input.shape[1:])
        self.y = np.eye(5)[classes(5, 8, *model.output.shape[1:-1])]
        self.loss = model.train_on_batch(self.x, self.y)
        self.expected = weights_by_layer(model)

    def errors(self, trained):
        """Returns the error in each layer's update, as a fraction of that update."""
        rows = zip(weights_by_layer(trained), self.expected, self.before, strict=True)
        return np.array([np.linalg.norm(a - e) / np.linalg.norm(e - b) for a, e, b in rows])

    def errors_in_keras(self, x):
        self.model.set_weights(self.start)
        self.model.train_on_batch(x, self.y)
        return self.errors(self.model)

    def errors_on_each_plan(self, abreast):
        """Also checks the output and the loss."""
        model = self.model
        model.set_weights(self.start)
        file, output = abreast.as_argument(model), to_numpy(model(self.x))
        middle = model.layers[len(model.layers) // 2].name
        stages = [f"*=cpu:{CORES[0]}", f"{middle}..{model.layers[-1].name}=cpu:{CORES[1]}"]
        errors = []
        for plan in [
            {},
            {"workers": 2},
            {"workers": 2, "shares": None, "place": stages, "micro_batches": 1},
        ]:
            assert_close(abreast.predict(file, self.x, batch_size=8, **plan), output)
            run = abreast.train(file, self.x, self.y, batch_size=8, no_shuffle=True, **plan)
            assert_close(run.report["history"][0]["loss"], self.loss)
            errors.append(self.errors(keras.models.load_model(run.model)))
        return np.array(errors)


@pytest.mark.parametrize("make", [u_net, transformer])
def test_agrees_with_keras_in_output_and_after_one_step(abreast, make):
    keras.utils.set_random_seed(1)
    assert OneStep(make()).errors_on_each_plan(abreast).max() <= 1e-4


@SLOW
@pytest.mark.parametrize("name", APPLICATIONS)
def test_a_deep_network_with_smooth_activations_agrees_in_every_layer(abreast, name):
    keras.utils.set_random_seed(1)
    step = OneStep(calibrated(smoothed(application(name))))
    assert step.errors_on_each_plan(abreast).max() <= 1e-4


@SLOW
@pytest.mark.parametrize("name", APPLICATIONS)
def test_with_its_relus_it_agrees_as_well_as_keras_does_with_itself(abreast, name):
    """Among millions of ReLUs, rounding flips a few, which changes the gradients before them."""
    keras.utils.set_random_seed(1)
    step = OneStep(calibrated(application(name)))
    nudged = [step.x * (1 + 1e-6 * random(*step.x.shape, seed=seed)) for seed in (1, 2, 3)]
    noise = max(step.errors_in_keras(x).max() for x in nudged)
    errors = step.errors_on_each_plan(abreast)
    assert errors[:, -1].max() <= 1e-4, "no ReLU comes after the last layer"
    assert errors.max() <= max(1e-4, 3 * noise)
