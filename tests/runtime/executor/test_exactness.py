"""The plan does not change the mathematics."""

import numpy as np
import pytest

from harness import CORES, Abreast, architecture, assert_all_close, assert_close, classes, random

MODEL = architecture(
    (5, 3),
    ("GRU", {"units": 13, "return_sequences": True, "dropout": 0.1}),
    ("BatchNormalization", {"momentum": 0.9}),
    ("Dropout", {"rate": 0.3}),
    ("GRU", {"units": 9}),
    ("BatchNormalization", {}),
    ("Dense", {"units": 4, "activation": "softmax"}),
    optimizer={"class_name": "SGD", "config": {"learning_rate": 0.1, "momentum": 0.9}},
    loss="sparse_categorical_crossentropy",
    metrics=["accuracy"],
)
X, Y = random(130, 5, 3), classes(4, 130)
OPTIONS = {"epochs": 2, "batch_size": 37, "validation_split": 0.1, "seed": 3}


def assert_same_run(run, expected):
    assert_all_close(run.weights, expected.weights)
    for ours, theirs in zip(run.report["history"], expected.report["history"], strict=True):
        assert_all_close(ours, theirs)


def samples(run):
    return [device["samples"] for device in run.report["devices"]]


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    return Abreast(tmp_path_factory.mktemp("one"), "cpu").train(MODEL, X, Y, **OPTIONS)


@pytest.mark.parametrize(
    ("shares", "counts"),
    [
        ("1", [234]),
        ("1,1", [120, 114]),
        ("30,7", [190, 44]),
        ("0,1", [0, 234]),
        ("1,1,1", [82, 76, 76]),
        ("0.7,0.2,0.1", [164, 44, 26]),
        ("3,0,1", [178, 0, 56]),
        ("0,0,1", [0, 0, 234]),
    ],
)
def test_any_shares_give_the_run_of_one_device(anywhere, one_device, shares, counts):
    run = anywhere.train(MODEL, X, Y, workers=len(counts), shares=shares, **OPTIONS)
    assert_same_run(run, one_device)
    assert samples(run) == counts
    # Workers that share a card share its name, and an event is told once.
    idle = {device["name"] for device in run.report["devices"] if device["samples"] == 0}
    assert [event["kind"] for event in run.report["events"]] == ["idle"] * len(idle)


def test_over_gloo(abreast, one_device):
    run = abreast.train(MODEL, X, Y, workers=3, shares="2,0,1", transport="gloo", **OPTIONS)
    assert_same_run(run, one_device)
    assert run.report["transport"] == "gloo"


def test_on_a_gpu_with_a_cpu(anywhere, one_device):
    devices = f"{anywhere.devices(1)['devices']},cpu:{CORES[0]}"
    assert_same_run(
        anywhere.train(MODEL, X, Y, devices=devices, shares="even", **OPTIONS), one_device
    )


def test_on_one_device_of_two_cores(abreast, one_device):
    if CORES[:2] != [CORES[0], CORES[0] + 1]:
        pytest.skip("needs two neighbouring cores")
    run = abreast.train(MODEL, X, Y, devices=f"cpu:{CORES[0]}-{CORES[1]}", **OPTIONS)
    assert_same_run(run, one_device)


def test_a_plan_and_a_seed_repeat_bit_for_bit(abreast):
    first, again, other = (
        abreast.train(MODEL, X, Y, workers=3, optimizer="adam", seed=seed) for seed in (1, 1, 2)
    )
    assert first.report["history"] == again.report["history"] != other.report["history"]
    for name, weights in first.weights.items():
        assert weights.tobytes() == again.weights[name].tobytes()


def test_local_batch_norm_uses_each_devices_own_samples(anywhere):
    norm = ("BatchNormalization", {"momentum": 0.0, "epsilon": 0.5})
    x, y = random(12, 2) + np.arange(12)[:, None], random(12, 2, seed=1)
    options = {"workers": 3, "shares": "3,0,1", "batch_norm": "local", "no_shuffle": True}
    run = anywhere.train(architecture((2,), norm), x, y, batch_size=12, learning_rate=1, **options)

    parts = x[:9], x[9:]
    normal = np.concatenate([(p - p.mean(0)) / np.sqrt(p.var(0) + 0.5) for p in parts])
    gamma, _, mean, variance = run.weights.values()
    assert_close(run.report["history"][0]["loss"], np.mean((normal - y) ** 2))
    assert_close(gamma, 1 - np.mean((normal - y) * normal, 0))
    assert_close(mean, x.mean(0))
    assert_close(variance, 0.75 * parts[0].var(0) + 0.25 * parts[1].var(0))


class TestWrongResultsThatOtherToolsGive:
    def test_a_replica_with_no_samples_leaves_the_loss_finite(self, abreast):
        runs = [abreast.train(MODEL, X[:40], Y[:40], workers=n, batch_size=20, shares=s)
                for n, s in [(3, "1,0,1"), (1, "1")]]  # fmt: skip
        assert np.isfinite(runs[0].report["history"][0]["loss"])
        assert_same_run(*runs)

    def test_a_last_batch_of_one_sample_leaves_batch_norm_finite(self, abreast):
        dense = ("Dense", {"units": 5, "activation": "tanh"})
        model = architecture((3,), dense, ("BatchNormalization", {}), ("Dense", {"units": 1}))
        data = random(1825, 3), random(1825, seed=1)
        two, one = (abreast.train(model, *data, batch_size=16, workers=n) for n in (2, 1))
        assert samples(two) == [913, 912]
        assert all(np.isfinite(weights).all() for weights in two.weights.values())
        assert_same_run(two, one)

    def test_a_short_last_batch_does_not_end_the_run(self, abreast):
        run = abreast.train(MODEL, X[:34], Y[:34], workers=3, epochs=3)
        assert (run.report["status"], run.report["steps"]) == ("finished", 6)
        assert sum(samples(run)) == 3 * 34

    def test_validation_does_not_depend_on_the_number_of_devices(self, abreast, one_device):
        probabilities = abreast.predict(one_device.model, X[:101])
        expected = {
            "loss": -np.log(probabilities[np.arange(101), Y[:101]]).mean(),
            "accuracy": (probabilities.argmax(1) == Y[:101]).mean(),
        }
        for workers in (1, 2, 3):
            options = {"workers": workers, "batch_size": 25}
            scores = abreast.evaluate(one_device.model, X[:101], Y[:101], **options)
            assert_all_close(scores, expected)

    def test_each_epoch_has_its_own_shuffle(self, abreast):
        """A bias that halves its distance to each batch's mean remembers the last batches."""
        model = architecture((1,), ("Dense", {"units": 1}))
        data = np.zeros((200, 1)), 1 + random(200)
        options = {"workers": 2, "batch_size": 2, "learning_rate": 0.25}

        def bias(epochs, **more):
            run = abreast.train(model, *data, epochs=epochs, **options, **more)
            return run.weights["dense/vars/1"].item()

        assert bias(1, no_shuffle=True) == pytest.approx(bias(2, no_shuffle=True), abs=1e-5)
        assert abs(bias(1) - bias(2)) > 1e-2

    def test_the_loss_is_the_mean_over_tokens_and_not_over_devices(self, abreast):
        loss = {"class_name": "SparseCategoricalCrossentropy", "config": {"ignore_class": -1}}
        model = architecture((5, 3), ("Dense", {"units": 4, "activation": "softmax"}), loss=loss)
        x, y = X[:12], classes(4, 12, 5)
        y[:4, 1:] = y[8:] = -1  # the devices get 4, 20 and 0 tokens
        options = {"batch_size": 12, "no_shuffle": True, "learning_rate": 1}
        three, one = (abreast.train(model, x, y, workers=n, **options) for n in (3, 1))
        assert_same_run(three, one)
        picked = np.take_along_axis(abreast.predict(model, x), y[..., None], -1)[y >= 0]
        assert_close(three.report["history"][0]["loss"], -np.log(picked).mean())

    def test_fewer_files_and_samples_than_workers_stop_nobody(self, abreast):
        model = architecture((5, 3), ("GRU", {"units": 4}), ("BatchNormalization", {}))
        data = X[:2], random(2, 4)
        three, one = (abreast.train(model, *data, workers=n, epochs=3) for n in (3, 1))
        assert three.report["steps"] == 3
        assert sorted(samples(three)) == [0, 3, 3]
        assert_same_run(three, one)
