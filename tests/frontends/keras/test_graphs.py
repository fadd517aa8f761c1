"""Several inputs and outputs, nested models, masks, regularizers and constraints."""

import json

import keras
import numpy as np
import pytest
from keras import constraints, layers, regularizers

from harness import CORES, assert_all_close, assert_close, classes, random
from keras_reference import assert_same_history, assert_same_training, randomize, sequential

pytestmark = pytest.mark.filterwarnings("error:Skipping variable loading")


def two_by_two(as_dictionary):
    keras.utils.set_random_seed(1)
    inside = keras.Input((5,))
    tower = keras.Model(
        inside, layers.BatchNormalization()(layers.Dense(5, "tanh")(inside)), name="tower"
    )
    frozen = keras.Sequential([layers.Dense(5), layers.BatchNormalization()], name="frozen")
    frozen.trainable = False
    words, numbers = (
        keras.Input((None,), dtype="int32", name="words"),
        keras.Input((5,), name="numbers"),
    )
    text = layers.GRU(5)(layers.Embedding(9, 4, mask_zero=True)(words))
    x = layers.Concatenate()([tower(text), tower(frozen(numbers))])
    kind, size = layers.Dense(3, "softmax", name="kind")(x), layers.Dense(1, name="size")(x)
    outputs = {"size": size, "kind": kind} if as_dictionary else [size, kind]
    model = randomize(keras.Model([words, numbers], outputs))
    losses = {"kind": "sparse_categorical_crossentropy", "size": "mse"}
    model.compile(
        keras.optimizers.SGD(0.1, 0.5),
        losses,
        {"kind": 2.0, "size": 0.25},
        {"kind": ["acc"], "size": ["mae"]},
    )
    return model


X, Y = [classes(9, 100, 6), random(100, 5)], [random(100, 1), classes(3, 100)]


def test_several_inputs_and_outputs_by_order(anywhere):
    model = two_by_two(as_dictionary=False)
    run, history = assert_same_training(anywhere, model, X, Y)
    assert_same_history(run, history)
    predicted = np.load(
        anywhere.run("predict", run.model, x=X, out=anywhere.path(".npz"), workers=2).out
    )
    assert_all_close(
        dict(predicted), dict(zip(["size", "kind"], model.predict(X, verbose=0), strict=True))
    )
    assert ".npz" in anywhere.run("predict", run.model, 2, x=X, out=anywhere.path(".npy")).stderr


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_by_name_with_a_nested_model_placed(abreast):
    model = two_by_two(as_dictionary=True)
    x = [f"numbers={abreast.as_argument(X[1])}", f"words={abreast.as_argument(X[0])}"]
    y = [f"size={abreast.as_argument(Y[0])}", f"kind={abreast.as_argument(Y[1])}"]
    place = [f"*=cpu:{CORES[0]}", f"tower,kind=cpu:{CORES[1]}"]
    run = abreast.train(
        model, x, y, workers=2, shares=None, place=place, micro_batches=1, no_shuffle=True
    )
    assert_same_history(
        run, model.fit(X, {"size": Y[0], "kind": Y[1]}, shuffle=False, verbose=0).history
    )
    assert (
        len([name for name in run.report["devices"][1]["layers"] if name.startswith("tower/")]) == 2
    )
    assert "has nothing for the input 'words'" in abreast.refusal(model, x[:1], y)
    assert "did you mean 'kind'" in abreast.refusal(
        model, x, [y[0], y[1].replace("kind=", "kinds=")]
    )
    assert "takes whole numbers" in abreast.refusal(model, [X[0] + 0.5, X[1]], Y[::-1])


def test_padding_stays_out_of_the_loss_over_any_parts(anywhere):
    model = sequential(
        (6,),
        layers.Embedding(9, 4, mask_zero=True),
        layers.LSTM(5, return_sequences=True),
        layers.Dense(3, "softmax"),
    )
    model.compile(
        keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", weighted_metrics=["acc"]
    )
    x = X[0] * (np.arange(6) <= classes(6, 100, 1))
    weights = 1 + random(100, 6) ** 2
    ours = {"sample_weight": weights, "micro_batches": 3, "shares": "3,1"}
    run, history = assert_same_training(
        anywhere, model, x, classes(3, 100, 6), ours, sample_weight=weights
    )
    # Keras weighs each batch by its own share of padding, so it is exact only on a single one.
    assert_same_history(run, {name: history[name] for name in ("val_loss", "val_acc")})
    y = classes(3, 100, 6)
    whole = model.evaluate(x, y, 100, 0, weights.copy(), return_dict=True)
    assert_all_close(
        anywhere.evaluate(run.model, x, y, sample_weight=weights, batch_size=37, workers=2), whole
    )


def test_regularizers_and_constraints(anywhere):
    model = sequential(
        (5,),
        layers.Dense(
            13, "tanh", kernel_regularizer=regularizers.L1L2(0.01, 0.02), bias_constraint="non_neg"
        ),
        layers.Dense(7, activity_regularizer="l2", kernel_constraint=constraints.MaxNorm(0.5)),
        layers.Dense(7, kernel_regularizer="l2", trainable=False),
        layers.Dense(
            7, bias_regularizer="l1", kernel_constraint=constraints.MinMaxNorm(0.9, 1.0, 0.5, 1)
        ),
        layers.Dense(1, kernel_constraint="unit_norm"),
    )
    model.compile(keras.optimizers.SGD(0.1), "mse")
    assert_same_history(*assert_same_training(anywhere, model, X[1], Y[0], {"micro_batches": 2}))


def test_a_sequential_model_without_an_input_goes_into_keras(abreast):
    unbuilt = json.loads(keras.Sequential([layers.Dense(3), layers.Dense(1)]).to_json())
    run = abreast.train(unbuilt, X[1], Y[0], loss="mse")
    assert_close(abreast.predict(run.model, X[1]), keras.models.load_model(run.model).predict(X[1]))


def test_the_data_settles_an_open_image_size(abreast):
    model = sequential(
        (None, None, 1), layers.Conv2D(2, 3, 2, "same"), layers.Conv2DTranspose(1, 2, 2)
    )
    for x in (random(3, 8, 6), random(3, 5, 9)):
        assert_close(abreast.predict(model, x), model.predict(x[..., None], verbose=0))
