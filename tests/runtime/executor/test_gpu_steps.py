"""What a steady step of Keras layers asks of a GPU."""

import keras
import pytest
from keras import layers

from harness import architecture, assert_all_close, random

X, Y = random(80, 6, 6, 2), random(80, 3, seed=1)
DRAWING = architecture(
    (6, 6, 2),
    ("Conv2D", {"filters": 4, "kernel_size": 3, "activation": "relu"}),
    ("GaussianNoise", {"stddev": 0.1}),
    ("Reshape", {"target_shape": [4, 16]}),
    ("GRU", {"units": 5}),
    *[("Dense", {"units": 8, "activation": "tanh"}), ("Dropout", {"rate": 0.3})] * 4,
    ("Dense", {"units": 3}),
)


def per_step(emulated, model, first, last, **options):
    """The mean counts of the steps between those two."""
    counts = []
    for steps in (first, last):
        machine = emulated.emulate(2)
        emulated.train(model, X, Y, batch_size=2, steps=steps, **options)
        counts.append(machine.counts())
    return {name: (counts[1][name] - counts[0][name]) / (last - first) for name in counts[0]}


@pytest.mark.parametrize("workers", [1, 2])
def test_replayed_steps_give_the_cpus_weights(gpus, workers):
    """The epochs end on a short batch, and on validation, which are not replayed."""
    options = {"batch_size": 6, "epochs": 3, "val_x": X, "val_y": Y}
    run = gpus.train(DRAWING, X, Y, workers=workers, **options)
    assert [event for event in run.report["events"] if event["kind"] == "warning"] == []
    assert_all_close(run.weights, gpus.train(DRAWING, X, Y, devices="cpu:0", **options).weights)


def test_a_steady_step_is_replayed_and_its_dropout_has_few_launches(emulated):
    plain = architecture((6, 6, 2), ("Flatten", {}), ("Dense", {"units": 3}))
    dropping = architecture(
        (6, 6, 2), ("Flatten", {}), ("Dropout", {"rate": 0.3}), ("Dense", {"units": 3})
    )
    eager = [per_step(emulated, m, 1, 2, workers=2) for m in (plain, dropping, DRAWING)]
    replayed = per_step(emulated, DRAWING, 20, 30, workers=2)
    print(eager, replayed)
    assert eager[1]["launches"] <= eager[0]["launches"] + 5
    assert replayed["launches"] <= eager[0]["launches"] + 3 < eager[2]["launches"] / 3
    assert replayed["waits"] <= 1


def test_batch_normalisations_side_by_side_share_their_collectives(emulated):
    def collectives(branches):
        x = keras.Input((6, 6, 2))
        parts = [layers.BatchNormalization()(layers.Conv2D(2, 3)(x)) for _ in range(branches)]
        y = layers.Dense(3)(layers.Flatten()(layers.Concatenate()([*parts, x[:, 2:, 2:]])))
        model = keras.Model(x, y)
        return per_step(emulated, model, 4, 8, workers=2, loss="mse", optimizer="sgd")[
            "collectives"
        ]

    assert collectives(3) == collectives(1) == collectives(0) + 2
