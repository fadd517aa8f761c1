"""The Python package beside the real TensorFlow, which only `make test-slow` installs."""

import os
import sys

import pytest

from harness import BUILD, ROOT

pytestmark = pytest.mark.skipif(not os.environ.get("ABREAST_SLOW"), reason="see `make test-slow`")

SCRIPT = """
import abreast, keras, numpy as np, tensorflow as tf
from modules import on

assert keras.backend.backend() == "tensorflow"
x, y = np.random.default_rng(0).standard_normal((2, 48, 4), "float32")

def made(*more):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "tanh"), *more])
    model.compile("sgd", "mse")
    return model

def pipeline():
    return tf.data.Dataset.from_tensor_slices((x, y)).map(lambda a, b: (2 * a, b)).batch(16)

ours, theirs = made(), made()
abreast.fit(ours, pipeline, epochs=2, **on(2))
theirs.fit(pipeline(), epochs=2, shuffle=False, verbose=0)
for mine, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
    np.testing.assert_allclose(mine, expected, atol=1e-5)

class Scaled(keras.layers.Layer):
    def __init__(self, gain, **options):
        super().__init__(**options)
        self.gain = gain

    def call(self, inputs):
        return self.gain * keras.ops.tanh(inputs)

class Whole(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.inner, self.scaled = keras.layers.Dense(4), Scaled(3.0)

    def call(self, inputs):
        return self.scaled(self.inner(inputs))

def whole():
    keras.utils.set_random_seed(0)
    (model := Whole())(x)
    model.compile("sgd", keras.losses.Huber(0.1))
    return model

for make in (lambda: made(Scaled(0.5)), whole):
    ours, theirs = make(), make()
    abreast.fit(ours, x, y, shuffle=False, **on(2))
    theirs.fit(x, y, shuffle=False, verbose=0)
    for mine, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(mine, expected, atol=1e-5)

class Gate(keras.layers.Layer):
    def call(self, inputs):
        return inputs * tf.nn.sigmoid(inputs)

try:
    abreast.fit(made(Gate()), x, y, **on(2))
except abreast.InputError as error:
    print(error)
"""


def test_its_back_end_its_pipelines_and_a_layer_that_calls_it(scripts):
    (script := scripts.folder / "train.py").write_text(SCRIPT)
    (theirs,) = BUILD.glob("tensorflow/lib/python*/site-packages")
    paths = [theirs, BUILD / "python", ROOT / "tests" / "support", ROOT, ROOT / "tools"]
    variables = {"PYTHONPATH": ":".join(map(str, paths)), "KERAS_BACKEND": "tensorflow"}
    said = scripts.runner.spawn([sys.executable, script], variables).finish(seconds=300)
    assert "Gate" in said
    assert "TensorFlow" in said
