"""Tells rice from other crops by 14-step series, with one .npy file for each class.

    python cluster.py other.npy,rice.npy run/

The same command runs in each pod of a TFJob, or under Slurm, torchrun or MPI. Each device gets a
share that suits its speed, and a pod that is started again goes on from the checkpoint.
"""

import sys

import keras
from keras import layers

import abreast

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((14, 1)),
        layers.GRU(32, return_sequences=True),
        layers.GRU(64, return_sequences=True),
        layers.GRU(128),
        layers.BatchNormalization(),
        layers.Dense(1, "sigmoid"),
    ],
    name="rice",
)
model.compile("adam", "binary_crossentropy", metrics=["accuracy"])

files, out = sys.argv[1:]
report = abreast.fit(
    model, files, label_by_file=True, validation_split=0.3, epochs=3, batch_size=256, out=out
)
if report:  # only the chief has one
    print(f"validation accuracy: {report['history'][-1]['val_accuracy']:.3f}")
