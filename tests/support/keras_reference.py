"""Keras' own answers, and the comparisons with them."""

import keras
import numpy as np

from harness import assert_all_close, assert_close, random

BATCH = 37


def to_numpy(tensor):
    return tensor.detach().numpy().copy()


def sequential(input_shape, *layers):
    keras.utils.set_random_seed(1)
    return randomize(keras.Sequential([keras.Input(input_shape), *layers]))


def randomize(model):
    """Biases start at 0 and scales at 1, which would hide mistakes in their use."""
    for seed, weight in enumerate(model.weights):
        noise = 0.1 * random(*weight.shape, seed=seed)
        weight.assign(to_numpy(weight.value) + np.float32(noise))
    return model


def assert_same_weights(model_file, expected):
    loaded = keras.models.load_model(model_file)
    for ours, theirs in zip(loaded.weights, expected.weights, strict=True):
        assert_close(to_numpy(ours.value), to_numpy(theirs.value), theirs.path)
    return loaded


def assert_same_training(abreast, model, x, y, ours=None, **theirs):
    """Two epochs of three steps, with validation. `ours` are options of Abreast's alone."""
    common = {"epochs": 2, "batch_size": BATCH, "validation_split": 0.15}
    run = abreast.train(model, x, y, no_shuffle=True, **common, **({"workers": 2} | (ours or {})))
    history = model.fit(x, y, shuffle=False, verbose=0, **common, **theirs).history
    assert_same_weights(run.model, model)
    assert set(run.report["history"][0]) == {"epoch", *history}
    return run, history


def assert_same_history(run, history):
    epochs = run.report["history"]
    assert_all_close({name: [epoch[name] for epoch in epochs] for name in history}, history)


def assert_same_gradients(abreast, model, loss, x, y, **options):
    """One step of SGD shows the gradients. Its rate is large, so that rounding does not."""
    rate = 1024
    model.compile(keras.optimizers.SGD(float(rate)), loss)
    run = abreast.train(model, x, y, batch_size=len(x), **options)
    trained = keras.models.load_model(run.model)

    expected_loss = model.compute_loss(x, y, model(x, training=True))
    expected_loss.backward()
    assert_close(run.report["history"][0]["loss"], to_numpy(expected_loss), "loss")
    for after, before in zip(trained.weights, model.weights, strict=True):
        if before.trainable:
            gradient = (to_numpy(before.value) - to_numpy(after.value)) / rate
            if before.path.endswith("key/bias"):  # it moves all scores alike, so this is rounding
                assert np.abs(gradient).max() < 1e-6
                continue
            assert np.any(gradient), before.path
            assert_close(gradient, to_numpy(before.value.grad), before.path)
        else:  # Keras has just moved its own statistics too
            assert_close(to_numpy(after.value), to_numpy(before.value), before.path)


def twins(make):
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(1)
        models.append(randomize(make()))
    return models


def assert_same(ours, theirs):
    for mine, other in zip(ours.weights, theirs.weights, strict=True):
        assert_close(to_numpy(mine.value), to_numpy(other.value), other.path)
