"""Stateful recurrent layers, against Keras'."""

import keras
import pytest
from keras import layers

import abreast as package
from harness import assert_close, random
from keras_reference import (
    assert_same,
    assert_same_history,
    assert_same_weights,
    randomize,
    to_numpy,
    twins,
)
from modules import on

SIZE = 6
X, Y = random(5 * SIZE, 4, 3), random(5 * SIZE, 2, seed=1)
OPTIONS = {"epochs": 2, "batch_size": SIZE, "validation_split": 0.2}


@pytest.fixture(autouse=True)
def _mend_keras(monkeypatch):
    """On PyTorch, Keras overwrites a state that its own backward pass still needs."""
    for kind in (layers.GRU, layers.LSTM, layers.SimpleRNN):

        def on_copies(self, sequences, initial_state, *, plain=kind.inner_loop, **named):
            return plain(self, sequences, [x.clone() for x in initial_state], **named)

        monkeypatch.setattr(kind, "inner_loop", on_copies)


def stack(*more):
    model = keras.Sequential(
        [
            keras.Input(X.shape[1:], SIZE),
            layers.LSTM(5, return_sequences=True, stateful=True, name="first"),
            *more,
            layers.Bidirectional(layers.SimpleRNN(3, return_sequences=True, stateful=True)),
            layers.GRU(4, stateful=True, name="last"),
            layers.Dense(2),
        ]
    )
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def states_of(model):
    found = [x for x in model._flatten_layers() if isinstance(x, layers.RNN)]
    return [state for layer in found for state in layer.states]


@pytest.mark.parametrize(
    ("normalises", "plan"),
    [
        (False, {"workers": 3, "shares": "2,0,1"}),
        (False, {"workers": 2, "micro_batches": 2}),
        (True, {"workers": 2, "micro_batches": 2}),
    ],
    ids=["replicas", "micro-batches", "layerwise"],
)
def test_the_state_goes_from_batch_to_batch_under_any_plan(anywhere, normalises, plan):
    keras.utils.set_random_seed(1)
    model = randomize(stack(*[layers.BatchNormalization()][:normalises]))
    run = anywhere.train(model, X, Y, no_shuffle=True, **OPTIONS, **plan)
    history = model.fit(X, Y, shuffle=False, verbose=0, **OPTIONS).history
    loaded = assert_same_weights(run.model, model)
    assert_same_history(run, history)
    outputs = anywhere.predict(run.model, X, batch_size=SIZE, workers=2)
    assert_close(outputs, loaded.predict(X, SIZE, verbose=0))


def test_a_resumed_run_has_the_state(abreast):
    file, options = abreast.as_argument(stack()), {"batch_size": SIZE, "workers": 2}
    first = abreast.train(file, X, Y, steps=2, **options)
    resumed = abreast.train(file, X, Y, steps=4, out=first.out, **options)
    for name, expected in abreast.train(file, X, Y, steps=4, **options).weights.items():
        assert_close(resumed.weights[name], expected, name)


def test_every_batch_must_have_the_models_size(abreast):
    assert "give --batch-size 6" in abreast.refusal(stack(), X, Y)
    assert "and one has 5" in abreast.refusal(stack(), X[:-1], Y[:-1], batch_size=SIZE)


def test_in_python_the_state_comes_and_goes_and_callbacks_may_reset_it():
    ours, theirs = twins(stack)

    def options(model):
        reset = lambda *_: model.get_layer("first").reset_state()  # noqa: E731
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=reset)]
        return OPTIONS | {"shuffle": False, "verbose": 0, "callbacks": callbacks}

    for model in (ours, theirs):
        model.predict(X, SIZE, verbose=0)
    package.fit(ours, X, Y, **options(ours), **on(2))
    theirs.fit(X, Y, **options(theirs))
    assert_same(ours, theirs)
    scores = package.evaluate(ours, X, Y, batch_size=SIZE, **on(2))
    assert_close(scores["loss"], theirs.evaluate(X, Y, SIZE, verbose=0))
    outputs = package.predict(ours, X[:SIZE], batch_size=SIZE, **on(2))
    assert_close(outputs, theirs.predict(X[:SIZE], SIZE, verbose=0))
    for mine, other in zip(states_of(ours), states_of(theirs), strict=True):
        assert_close(to_numpy(mine.value), to_numpy(other.value))
