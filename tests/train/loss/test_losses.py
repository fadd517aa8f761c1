"""Each loss and metric, against Keras'."""

import keras
import numpy as np
import pytest
from keras import layers, losses, metrics

from harness import architecture, assert_all_close, classes, random
from keras_reference import BATCH, assert_same_gradients, sequential

LABELS = classes(13, BATCH, 4)
ONE_HOT = np.eye(13, dtype="float32")[LABELS]
BITS = classes(2, BATCH, 4, 13).astype("float32")

# The loss, the last activation, and the labels. After the activation that suits it, a
# cross-entropy works on the logits; after another, on the probabilities.
CASES = {
    "mse": ("mean_squared_error", "linear", random(BATCH, 4, 13)),
    "binary": ("binary_crossentropy", "sigmoid", BITS),
    "binary-probabilities": (losses.BinaryCrossentropy(label_smoothing=0.2), "softmax", BITS),
    "binary-logits": (losses.BinaryCrossentropy(from_logits=True), "linear", BITS),
    "categorical": (losses.categorical_crossentropy, "softmax", ONE_HOT),
    "categorical-probabilities": ("categorical_crossentropy", "sigmoid", ONE_HOT),
    "categorical-logits": (losses.CategoricalCrossentropy(True, 0.1), "linear", ONE_HOT),
    "sparse": ("sparse_categorical_crossentropy", "softmax", LABELS),
    "sparse-probabilities": ("sparse_categorical_crossentropy", "sigmoid", LABELS[..., None]),
    "sparse-logits": (losses.SparseCategoricalCrossentropy(True), "linear", LABELS),
    "sparse-ignoring": (
        losses.SparseCategoricalCrossentropy(ignore_class=-1),
        "softmax",
        np.where(LABELS < 4, -1, LABELS),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_value_and_gradients(anywhere, case):
    loss, activation, y = CASES[case]
    model = sequential((4, 3), layers.Dense(13, activation))
    assert_same_gradients(anywhere, model, loss, random(BATCH, 4, 3), y)


@pytest.mark.parametrize(
    ("units", "activation", "loss", "y", "wanted"),
    [
        (1, "sigmoid", "mse", classes(2, BATCH), ["acc", metrics.BinaryAccuracy(threshold=0.6)]),
        (13, "softmax", "categorical_crossentropy", ONE_HOT[:, 0], ["accuracy", "mse"]),
        (
            13,
            "softmax",
            "sparse_categorical_crossentropy",
            LABELS[:, :1],
            [["accuracy", metrics.SparseCategoricalCrossentropy(name="entropy")]],
        ),
    ],
    ids=["binary", "categorical", "sparse"],
)
def test_evaluate_gives_keras_scores_under_keras_names(
    anywhere, units, activation, loss, y, wanted
):
    model = sequential((3,), layers.Dense(units, activation))
    model.compile("sgd", loss, metrics=wanted)
    x = random(BATCH, 3)
    expected = model.evaluate(x, y, batch_size=16, verbose=0, return_dict=True)
    assert_all_close(anywhere.evaluate(model, x, y, batch_size=16, workers=2), expected)


OTHERS = [
    "mae",
    "mape",
    "msle",
    "huber",
    losses.LogCosh(),
    "kl_divergence",
    "poisson",
    losses.CosineSimilarity(),
    "hinge",
    "squared_hinge",
    "categorical_hinge",
    losses.BinaryFocalCrossentropy(True, 0.3, 1.5),
    losses.CategoricalFocalCrossentropy(),
    losses.MeanSquaredError("sum"),
]


def test_each_other_loss(anywhere):
    """Each has an output, and so a layer, of its own."""
    keras.utils.set_random_seed(1)
    inputs = keras.Input((3,))
    outputs = [layers.Dense(13, "sigmoid", name=f"out{i}")(inputs) for i in range(len(OTHERS))]
    y = [ONE_HOT[:, 0] + (loss == "mape") for loss in OTHERS]
    model, x = keras.Model(inputs, outputs), random(BATCH, 3)
    model.compile("sgd", OTHERS)
    expected = model.evaluate(x, y, batch_size=16, verbose=0, return_dict=True)
    assert_all_close(anywhere.evaluate(model, x, y, batch_size=16, workers=2), expected)
    assert_same_gradients(anywhere, model, OTHERS, x, y)


def test_metrics_from_counts_are_exact_over_devices(anywhere):
    wanted = [
        metrics.AUC(),
        metrics.AUC(50, "PR", name="pr"),
        metrics.Precision(0.1),
        metrics.Recall(0.1, class_id=2),
        metrics.TruePositives(0.1),
        metrics.FalseNegatives(0.1),
        metrics.F1Score("macro"),
        metrics.FBetaScore("weighted", 2.0, 0.1),
        metrics.R2Score(),
        metrics.RootMeanSquaredError(),
        metrics.TopKCategoricalAccuracy(3),
        metrics.CosineSimilarity(),
    ]
    model = sequential((3,), layers.Dense(13, "softmax"))
    weighted = [metrics.AUC(name="weighted"), metrics.Precision(0.1, name="p"), "accuracy"]
    model.compile("sgd", "categorical_crossentropy", metrics=wanted, weighted_metrics=weighted)
    x, y, weights = random(148, 3), ONE_HOT.reshape(148, 13), 1 + random(148) ** 2
    expected = model.evaluate(x, y, 64, 0, weights, return_dict=True)
    ours = anywhere.evaluate(model, x, y, sample_weight=weights, batch_size=64, workers=3)
    assert_all_close(ours, expected)


@pytest.mark.parametrize(
    ("y", "wanted"),
    [
        (LABELS, [metrics.MeanIoU(13, ignore_class=2, sparse_y_pred=False)]),
        (ONE_HOT, [metrics.OneHotIoU(13, [1, 5]), metrics.OneHotMeanIoU(13)]),
        (BITS, [metrics.BinaryIoU([1], 0.07), metrics.IoU(2, [0], name="truncated")]),
    ],
    ids=["sparse", "one-hot", "binary"],
)
def test_intersection_over_union(anywhere, y, wanted):
    model = sequential((4, 3), layers.Dense(13, "softmax"))
    model.compile(
        "sgd", "sparse_categorical_crossentropy" if y is LABELS else "mse", metrics=wanted
    )
    x = random(BATCH, 4, 3)
    expected = model.evaluate(x, y, batch_size=16, verbose=0, return_dict=True)
    assert_all_close(anywhere.evaluate(model, x, y, batch_size=16, workers=2), expected)


@pytest.mark.parametrize(
    ("loss", "plan"),
    [
        (losses.Dice(), {"workers": 3}),
        (losses.Dice(axis=(1, 2)), {"workers": 2}),
        (losses.Tversky(0.3, 0.8), {"workers": 2, "micro_batches": 2}),
    ],
    ids=["dice", "dice-by-sample", "tversky"],
)
def test_losses_of_overlap_are_those_of_the_whole_batch(anywhere, loss, plan):
    model = sequential((4, 3), layers.Dense(13, "sigmoid"))
    assert_same_gradients(anywhere, model, loss, random(BATCH, 4, 3), BITS, **plan)


def test_a_saturated_sigmoid_keeps_its_loss_and_gradient(abreast):
    start = {"class_name": "Constant", "config": {"value": 50}}
    dense = ("Dense", {"units": 1, "activation": "sigmoid", "kernel_initializer": start})
    model = architecture((1,), dense, loss="binary_crossentropy")
    run = abreast.train(model, np.ones((1, 1)), np.zeros(1), learning_rate=1)
    assert run.report["history"][0]["loss"] == pytest.approx(50)
    assert keras.models.load_model(run.model).get_weights()[0].item() == pytest.approx(49)
