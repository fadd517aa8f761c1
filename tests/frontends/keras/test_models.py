"""Whole Keras models: in, through training, and out again."""

import json

import keras
import numpy as np
import pytest
from keras import initializers, layers

from harness import ROOT, assert_all_close, assert_close, classes, random
from keras_reference import BATCH, assert_same_weights, randomize, sequential, to_numpy

# A warning is how Keras says that it skipped part of a file.
pytestmark = pytest.mark.filterwarnings("error:Skipping variable loading")

X, Y = random(100, 6, 3), classes(4, 100)


def stack():
    return sequential(
        (6, 3),
        layers.Rescaling(0.5),
        layers.GRU(13, return_sequences=True),
        layers.GRU(19),
        layers.BatchNormalization(momentum=0.9),
        layers.Dense(4, "softmax"),
    )


def branches():
    keras.utils.set_random_seed(1)
    inputs = keras.Input((None, 3))
    twice = layers.GRU(13, return_sequences=True)
    first = layers.Dense(13, "tanh", name="z")(inputs)
    x = layers.Add()([twice(layers.Dense(13, name="a")(twice(first))), first])
    x = layers.Concatenate()([layers.GRU(5)(x), layers.GRU(3, reset_after=False)(inputs)])
    x = layers.Dense(4)(layers.BatchNormalization()(x))
    return randomize(keras.Model({"in": inputs}, [layers.Activation("softmax")(x)]))


@pytest.mark.parametrize("make", [stack, branches])
def test_agrees_with_keras_after_six_steps(anywhere, make):
    model = make()
    sgd = keras.optimizers.SGD(0.1, momentum=0.9)
    model.compile(sgd, "sparse_categorical_crossentropy", metrics=["accuracy"])
    options = {"epochs": 2, "batch_size": BATCH, "validation_split": 0.15}
    run = anywhere.train(model, X, Y, no_shuffle=True, workers=2, **options)

    x = {"in": X} if make is branches else X
    history = model.fit(x, Y, shuffle=False, verbose=0, **options).history
    loaded = assert_same_weights(run.model, model)
    epochs = run.report["history"]
    assert_all_close({name: [epoch[name] for epoch in epochs] for name in history}, history)
    assert_close(anywhere.predict(run.model, X, workers=2), loaded.predict(x, verbose=0))


class Descent(keras.optimizers.Optimizer):
    def __init__(self):
        super().__init__(0.1)


def test_options_replace_what_was_compiled_and_are_saved(abreast):
    model = stack()
    model.compile(Descent(), "ctc", metrics=[keras.metrics.PearsonCorrelation()])
    replaced = {"loss": "sparse_categorical_crossentropy", "optimizer": "sgd"}
    run = abreast.train(model, X, Y, metrics="acc", learning_rate=0.25, no_shuffle=True, **replaced)

    model.compile(keras.optimizers.SGD(0.25), replaced["loss"], metrics=["acc"])
    model.fit(X, Y, shuffle=False, verbose=0)
    loaded = assert_same_weights(run.model, model)
    assert float(loaded.optimizer.learning_rate.value) == 0.25
    scores = loaded.evaluate(X, Y, verbose=0, return_dict=True)
    assert_all_close(abreast.evaluate(run.model, X, Y), scores)


def test_the_demos_model_goes_into_keras(abreast):
    x = classes(256, 40, 28, 28).astype("uint8")
    run = abreast.train(ROOT / "examples" / "fashion-gru.json", x, classes(10, 40))
    assert_close(abreast.predict(run.model, x), keras.models.load_model(run.model).predict(x))


def test_weights_for_json_come_from_its_initializers(abreast):
    named = "glorot_uniform glorot_normal he_uniform he_normal lecun_uniform lecun_normal"
    chosen = [
        *named.split(),
        initializers.VarianceScaling(3.0, "fan_out", "untruncated_normal"),
        initializers.RandomUniform(1, 2),
        initializers.RandomNormal(1, 2),
        initializers.TruncatedNormal(1, 2),
        initializers.Orthogonal(2.0),
        initializers.Constant(0.5),
        "ones",
    ]
    inputs = keras.Input((300,))
    dense = [layers.Dense(500, kernel_initializer=start)(inputs) for start in chosen]
    model = keras.Model(inputs, layers.Add()(dense))

    def start(seed, workers):
        data = random(2, 300), random(2, 500)
        options = {"loss": "mse", "learning_rate": 0, "seed": seed, "workers": workers}
        run = abreast.train(json.loads(model.to_json()), *data, **options)
        return keras.models.load_model(run.model).get_weights()[::2]

    kernels = start(seed=1, workers=1)
    quantiles = np.linspace(0.01, 0.99, 99)
    for name, ours, theirs in zip(chosen, kernels, model.trainable_weights[::2], strict=True):
        expected = np.quantile(to_numpy(theirs.value), quantiles)
        assert_close(np.quantile(ours, quantiles), expected, name, tolerance=0.03, floor=0.03)
    assert_close(kernels[10] @ kernels[10].T, 4 * np.eye(300))
    assert all(map(np.array_equal, kernels, start(seed=1, workers=2)))
    assert not np.array_equal(kernels[0], start(seed=2, workers=1)[0])


class Dense(layers.Dense):
    """A user's layer with a built-in one's name."""


def with_layer(layer):
    return lambda: sequential((6, 3), layer, layers.Flatten(), layers.Dense(1))


def compiled(**arguments):
    def make():
        model = with_layer(layers.Dense(2))()
        model.compile(**({"optimizer": "sgd", "loss": "mse"} | arguments))
        return model

    return make


def functional(call):
    def make():
        inputs = keras.Input((6, 3))
        return keras.Model(inputs, call(inputs))

    return make


UNSUPPORTED = {
    "ConvLSTM1D: conv\n  Lambda (custom Python code): doubled": lambda: sequential(
        (6, 3, 1),
        layers.Lambda(lambda x: 2 * x, name="doubled"),
        keras.Sequential([layers.ConvLSTM1D(2, 2, name="conv")]),
    ),
    "Dense (custom Python code)": with_layer(Dense(2)),
    "kernel_regularizer=OrthogonalRegularizer": with_layer(
        layers.Dense(2, kernel_regularizer="orthogonal_regularizer")
    ),
    'activation="sparsemax"': with_layer(layers.Activation("sparsemax")),
    "dtype=float16": with_layer(layers.Dense(2, dtype="float16")),
    "renorm=true": with_layer(layers.BatchNormalization(renorm=True)),
    "ops.Cumsum": functional(lambda x: keras.ops.cumsum(x, 1)),
    "axis=0 is not an axis of its samples": functional(lambda x: x - keras.ops.mean(x, 0, True)),
    "Descent": compiled(optimizer=Descent()),
    "(CTC)": compiled(loss=keras.losses.CTC()),
    "multi_label=true": compiled(metrics=[keras.metrics.AUC(multi_label=True)]),
    "no loss": with_layer(layers.Dense(2)),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_what_is_not_supported_is_refused_by_name(abreast, name):
    assert name in abreast.refusal(UNSUPPORTED[name](), X, Y)
