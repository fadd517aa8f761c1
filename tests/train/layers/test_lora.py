"""Keras' LoRA, from a file and from Python."""

import zipfile

import h5py
import keras
import numpy as np
from keras import layers

import abreast as package
from harness import assert_close, classes, random
from keras_reference import assert_same, to_numpy, twins
from modules import on

X, Y = classes(11, 24, 5), random(24, 5, 2, seed=1)


def tuned(*more):
    adapted = [layers.Embedding(11, 4), layers.Conv1D(6, 3, padding="same"), layers.Dense(2)]
    ids = keras.Input(X.shape[1:])
    x = adapted[1](adapted[0](ids))
    for layer in more:
        x = layer(x, x)
    model = keras.Model(ids, adapted[2](x))
    for layer in [*adapted, *(attention.query_dense for attention in more)]:
        layer.enable_lora(2, lora_alpha=3)
    model.compile(keras.optimizers.SGD(0.3, momentum=0.5), "mse")
    return model


def test_a_file_gets_fresh_factors_and_is_saved_with_them_added_in(anywhere):
    keras.utils.set_random_seed(1)
    model = tuned()
    file = anywhere.as_argument(model)
    start = anywhere.train(file, X, Y, learning_rate=0)
    with zipfile.Path(start.model, "model.weights.h5").open("rb") as raw, h5py.File(raw) as stored:
        for layer, group in zip(model.layers[1:], ("embedding", "conv1d", "dense"), strict=True):
            left = stored[f"last/layers/{group}/vars/lora_a"][...]
            assert left.std() > 0.1
            layer.trainable_weights[-2].assign(left)

    run = anywhere.train(file, X, Y, workers=2, batch_size=8, no_shuffle=True)
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    loaded = keras.models.load_model(run.model)
    assert_close(loaded.predict(X, verbose=0), expected := model.predict(X, verbose=0))
    assert_close(anywhere.predict(run.model, X), expected)


def test_in_python_the_factors_stay_apart(tmp_path):
    ours, theirs = twins(lambda: tuned(layers.MultiHeadAttention(2, 3)))
    frozen = [to_numpy(x.value) for x in ours.non_trainable_weights]
    options = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
    halve = lambda x: x.assign(x / 2)  # noqa: E731
    for model, fit in ((ours, package.fit), (theirs, keras.Model.fit)):
        factor = model.trainable_weights[0]
        callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, x=factor: halve(x))
        more = {"out": tmp_path, **on(2)} if model is ours else {}
        fit(model, X, Y, callbacks=[callback], **options, **more)
    assert_same(ours, theirs)
    assert all(map(np.array_equal, frozen, (to_numpy(x.value) for x in ours.non_trainable_weights)))
    loaded = keras.models.load_model(tmp_path / "model.keras", compile=False)
    assert_close(loaded.predict(X, verbose=0), theirs.predict(X, verbose=0))
