"""Puts each layer of a Keras model on a device of its own.

python placement.py gpu:0 gpu:1 gpu:2
python placement.py cpu:0 cpu:1 cpu:0-1
"""

import sys

import keras
import numpy as np

import abreast

devices = sys.argv[1:]
inputs = keras.Input((784,))
with abreast.device(devices[0]):
    x = keras.layers.Dense(64, "relu")(inputs)
with abreast.device(devices[1]):
    x = keras.layers.Dense(64, "relu")(x)
with abreast.device(devices[2]):
    outputs = keras.layers.Dense(10, "softmax")(x)
model = keras.Model(inputs, outputs)
for layer in model.layers[1:]:
    print(f"{layer.name} is to run on {abreast.device_of(layer)}")

images = np.random.default_rng(0).random((2048, 784), dtype="float32")
labels = images[:, :10].argmax(axis=1)
report = abreast.fit(
    model, images, labels, loss="sparse_categorical_crossentropy", optimizer="adam", devices=devices
)
for device in report["devices"] if report else []:
    print(f"{device['name']} ran {', '.join(device['layers'])}")
