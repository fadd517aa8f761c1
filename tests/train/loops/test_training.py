"""Weights, clipping, schedules, monitoring and transfer, against Keras' own fit()."""

import json

import keras
import numpy as np
import pytest
from keras import callbacks, layers, optimizers
from keras.optimizers import schedules
from numpy.linalg import norm

from harness import assert_all_close, assert_close, classes, random
from jobs import assert_identical, kinds
from keras_reference import (
    assert_same_history,
    assert_same_training,
    assert_same_weights,
    sequential,
)

pytestmark = pytest.mark.filterwarnings("error:Skipping variable loading")

X, Y = random(100, 5), classes(3, 100)


def classifier(optimizer=None, head="head", units=3):
    keras.utils.set_random_seed(1)
    body = [layers.Dense(13, "tanh", name="a"), layers.Dense(13, "tanh", name="b")]
    model = sequential((5,), *body, layers.Dense(units, "softmax", name=head))
    model.compile(
        optimizer or optimizers.SGD(0.5),
        "sparse_categorical_crossentropy",
        weighted_metrics=["acc"],
    )
    return model


def test_class_weights(anywhere):
    given = {"class_weight": "0=0.5,2=4"}
    assert_same_history(
        *assert_same_training(anywhere, classifier(), X, Y, given, class_weight={0: 0.5, 2: 4})
    )


def test_balanced_class_weights(abreast):
    balanced = dict(enumerate(85 / (3 * np.bincount(Y[:85]))))
    assert_same_training(
        abreast, classifier(), X, Y, {"class_weight": "balanced"}, class_weight=balanced
    )


def spread_out(abreast, model):
    """A layer split over two stages, each on two replicas with the optimizer sharded."""
    plan = json.loads(
        (abreast.train(model, X, Y, batch_size=37, steps=1).out / "plan.json").read_text()
    )
    nodes = [["a", "a:2", "b[0]"], ["b[1]", "b[all]", "b:2", "head", "head:2"]]
    plan["stages"] = [
        {
            "nodes": own,
            "recompute": False,
            "replicas": [{"device": d, "share": 20}, {"device": d + 1, "share": 17}],
        }
        for own, d in zip(nodes, (0, 1), strict=True)
    ]
    plan["rewrites"]["splits"] = {"b": 2}
    return {
        "plan": plan | {"devices": plan["devices"] * 3, "shard_optimizer": True},
        "workers": None,
    }


@pytest.mark.parametrize("kind", ["clipvalue", "clipnorm", "global_clipnorm"])
def test_clipping_is_by_whole_weights_however_they_are_spread(abreast, kind):
    model = classifier(optimizers.SGD(2.0, **{kind: 0.02}))
    assert_same_training(
        abreast, model, X, Y, spread_out(abreast, model) if kind == "clipnorm" else {}
    )


def test_larc_and_the_gradient_norm_are_of_whole_weights_however_they_are_spread(abreast):
    model, eta = classifier(), 0.15
    model.set_weights([array + 0.1 * (array.ndim == 1) for array in model.get_weights()])
    options = {"steps": 1, "batch_size": 37, "no_shuffle": True} | spread_out(abreast, model)
    run = abreast.train(model, X, Y, larc=eta, show_gradient_norm=True, **options)
    before = model.get_weights()
    model.train_on_batch(X[:37], Y[:37])
    steps = [after - first for after, first in zip(model.get_weights(), before, strict=True)]
    allowed = [eta * norm(w) / norm(step) for w, step in zip(before, steps, strict=True)]
    assert min(allowed) < 1 < max(allowed)
    model.set_weights([w + min(1, a) * s for w, a, s in zip(before, allowed, steps, strict=True)])
    assert_same_weights(run.model, model)
    assert_close(run.report["history"][0]["gradient_norm"], norm(list(map(norm, steps))) / 0.5)


SCHEDULES = [
    schedules.ExponentialDecay(0.5, 2, 0.5, staircase=True),
    schedules.InverseTimeDecay(0.5, 2, 0.5),
    schedules.PiecewiseConstantDecay([1, 3], [0.5, 0.1, 0.3]),
    schedules.PolynomialDecay(0.5, 3, 0.1, 2.0, cycle=True),
    schedules.CosineDecay(0.1, 3, 0.1, warmup_target=0.5, warmup_steps=2),
    schedules.CosineDecayRestarts(0.5, 2, 1.7, 0.8, 0.1),
]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: type(schedule).__name__)
def test_schedules(abreast, schedule):
    assert_same_training(abreast, classifier(optimizers.SGD(schedule, 0.5)), X, Y, {"workers": 1})


def test_a_schedule_and_clipping_from_the_command_line_are_saved(abreast):
    given = {
        "schedule": "ExponentialDecay(decay_steps=2, decay_rate=0.5, staircase=True)",
        "clipnorm": 0.1,
    }
    run = abreast.train(classifier(), X, Y, no_shuffle=True, **given)
    model = classifier(optimizers.SGD(SCHEDULES[0], clipnorm=0.1))
    model.fit(X, Y, shuffle=False, verbose=0)
    loaded = assert_same_weights(run.model, model)
    assert_close(float(loaded.optimizer.learning_rate), float(model.optimizer.learning_rate))


def test_a_schedule_warms_up_to_the_rate_and_ends_with_the_run(abreast):
    given = {"schedule": "CosineDecay(warmup_steps=3)", "epochs": 2}
    run = abreast.train(classifier(), X, Y, no_shuffle=True, **given)
    rate = schedules.CosineDecay(0.0, 5, warmup_target=0.5, warmup_steps=3)
    model = classifier(optimizers.SGD(rate))
    model.fit(X, Y, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(run.model, model)


WATCHED = {"early_stopping": 5, "reduce_on_plateau": 2, "plateau_factor": 0.5, "keep_best": True}
LONG = {"epochs": 40, "validation_split": 0.25, "batch_size": 16}


def test_stops_lowers_the_rate_and_keeps_the_best_as_keras_does(anywhere):
    model = classifier()
    run = anywhere.train(model, X, Y, no_shuffle=True, workers=2, **WATCHED, **LONG)
    watchers = [
        callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
    ]
    history = model.fit(X, Y, shuffle=False, verbose=0, callbacks=watchers, **LONG).history
    assert len(history["loss"]) < 40
    assert history["learning_rate"][-1] < 0.5
    assert_same_history(run, history)
    assert_same_weights(run.model, model)


def test_what_they_have_seen_is_in_the_checkpoint(abreast):
    model = abreast.as_argument(classifier())
    options = WATCHED | LONG | {"workers": 2, "validate_every": 3}
    whole = abreast.train(model, X, Y, **options)
    assert [row["step"] for row in whole.report["history"][:5]] == [3, 5, 6, 9, 10]
    assert "stopping early" in kinds(whole, "monitor")[-2]["message"]
    out = abreast.path()
    for steps in (whole.report["steps"] - 2, None, None):
        run = abreast.train(model, X, Y, out=out, steps=steps, **options)
    assert_identical(run, whole)


@pytest.mark.parametrize("name", ["pretrained.keras", "pretrained.weights.h5", "pretrained.h5"])
def test_transfer_takes_what_matches_and_freezes(abreast, name):
    pretrained = classifier(head="old_head", units=7)
    pretrained.set_weights([weights + 1 for weights in pretrained.get_weights()])
    (pretrained.save_weights if "weights" in name else pretrained.save)(
        file := abreast.folder / name
    )
    model = classifier()
    run = abreast.train(model, X, Y, weights=file, freeze="a", no_shuffle=True, workers=2)
    assert "weights for 2 of 3 layers, matched by name" in run.stderr
    assert "which keep their weights: head\n" in run.stderr
    assert "are not used: old_head\n" in run.stderr

    model.set_weights(pretrained.get_weights()[:4] + model.get_weights()[4:])
    model.get_layer("a").trainable = False
    model.compile(optimizers.SGD(0.5), "sparse_categorical_crossentropy")
    model.fit(X, Y, shuffle=False, verbose=0)
    assert not assert_same_weights(run.model, model).get_layer("a").trainable


def test_weights_with_other_names_go_by_position(abreast):
    pretrained = sequential(
        (5,), layers.Dense(13, "tanh"), layers.Dense(13, "tanh"), layers.Dense(3, "softmax")
    )
    pretrained.save_weights(file := abreast.path(".weights.h5"))
    predicted = abreast.predict(json.loads(classifier().to_json()), X, weights=file)
    assert_all_close({"y": predicted}, {"y": pretrained.predict(X, verbose=0)})
    sequential((4,), layers.Dense(2)).save_weights(file)
    assert "no layer in" in abreast.refusal(classifier(), X, Y, weights=file)
