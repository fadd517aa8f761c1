"""Files from Keras 2 and legacy files from Keras 3; and saving for tf-keras."""

import os

import keras
import numpy as np
import pytest
from keras import layers

from bench import processes
from harness import BUILD, ROOT, assert_close, classes, random
from keras_reference import assert_same_training, assert_same_weights, randomize, sequential

pytestmark = pytest.mark.filterwarnings("error:Skipping variable loading")

FIXTURES = ROOT / "tests" / "fixtures" / "keras-2"
IN_TF_KERAS = """
import sys, numpy, tf_keras
model = tf_keras.models.load_model(sys.argv[1])
assert int(model.optimizer.iterations) > 0
numpy.savez(sys.argv[2], *model.predict([numpy.load(file) for file in sys.argv[3:]]))
"""


def predict(abreast, model, x):
    return list(np.load(abreast.run("predict", model, x=x, out=abreast.path(".npz")).out).values())


def assert_each_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["2.13.keras", "2.19.keras", "2.19.h5"])
def test_training_goes_on_as_in_keras_2_and_into_keras_3(abreast, name):
    saved = np.load(FIXTURES / f"{name}.npz")
    x, y, before, after = (
        [saved[f"{key}{i}"] for i in range(2)] for key in ("x", "y", "before", "after")
    )
    assert_each_close(predict(abreast, FIXTURES / name, x), before)
    run = abreast.train(FIXTURES / name, x, y, workers=2)
    assert_each_close(predict(abreast, run.model, x), after)
    loaded = keras.models.load_model(run.model)
    assert_each_close(loaded.predict(x, verbose=0), after)
    assert_close(abreast.evaluate(run.model, x, y)["loss"], loaded.evaluate(x, y, verbose=0)[0])


def test_a_legacy_file_from_keras_3_under_any_name(abreast):
    model = sequential(
        (5, 3), layers.Bidirectional(layers.GRU(3)), layers.BatchNormalization(), layers.Dense(2)
    )
    model.compile(keras.optimizers.SGD(0.1, 0.9), keras.losses.MeanSquaredError())
    x, y = random(100, 5, 3), random(100, 2)
    model.fit(x, y, verbose=0)
    model.save(file := abreast.path(".h5"))
    model.save = lambda path: file.rename(path)
    assert_same_training(abreast, model, x, y)


def for_tf_keras():
    keras.utils.set_random_seed(1)
    words, image = keras.Input((5,), dtype="int32"), keras.Input((6, 6, 2))
    body = [
        layers.Conv2D(3, 2, activation="silu"),
        layers.BatchNormalization(),
        layers.LeakyReLU(0.1),
    ]
    seen = keras.Sequential([keras.Input((6, 6, 2)), *body, layers.Reshape((25, 3))])(image)
    text = layers.Bidirectional(layers.LSTM(2))(layers.Embedding(9, 4, mask_zero=True)(words))
    seen = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 2)(seen, 1 - seen * 2))
    model = randomize(keras.Model([words, image], [layers.Dense(1)(text), layers.Dense(2)(seen)]))
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
    return model, [classes(9, 40, 5), random(40, 6, 6, 2)], [random(40, 1), random(40, 2)]


def test_what_is_saved_as_h5_comes_back_whole(abreast):
    model, x, y = for_tf_keras()
    first = abreast.train(model, x, y, save_format="h5", no_shuffle=True, workers=2)
    assert not first.model.exists()
    second = abreast.train(first.out / "model.h5", x, y, no_shuffle=True)
    model.fit(x, y, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(second.model, model)
    newer = sequential((3,), layers.Dense(1, "hard_sigmoid"))
    error = abreast.refusal(newer, random(4, 3), random(4), save_format="h5", loss="mse")
    assert 'cannot express the activation "hard_sigmoid"' in error


@pytest.mark.skipif(not os.environ.get("ABREAST_SLOW"), reason="needs tf-keras: make test-slow")
@pytest.mark.parametrize("source", ["Keras 3", "Keras 2"])
def test_tf_keras_loads_it_and_predicts_the_same(abreast, source):
    model, x, y = for_tf_keras()
    if source == "Keras 2":
        model, saved = FIXTURES / "2.19.h5", np.load(FIXTURES / "2.19.h5.npz")
        x, y = ([saved[f"{key}{i}"] for i in range(2)] for key in "xy")
    file = abreast.train(model, x, y, save_format="h5").out / "model.h5"
    python, out = BUILD / "tensorflow" / "bin" / "python", abreast.path(".npz")
    processes.run([python, "-c", IN_TF_KERAS, file, out, *map(abreast.as_argument, x)], check=True)
    assert_each_close(predict(abreast, file, x), np.load(out).values())
