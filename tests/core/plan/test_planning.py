"""Placement, memory and measured plans, through the real programs."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import keras
import numpy as np
import pytest
from keras import layers

from bench.processes import Job
from harness import CORES, ROOT, architecture, assert_all_close, assert_close, classes, random
from keras_reference import assert_same_weights, randomize, sequential

MIB = 2**20
FIXTURES = ROOT / "tests" / "fixtures"


def dense(units, **options):
    return ("Dense", {"units": units, "activation": "tanh", **options})


SMALL = architecture(
    (5, 3),
    ("GRU", {"units": 7, "return_sequences": True, "name": "g0"}),
    ("GRU", {"units": 9, "name": "g1"}),
    ("BatchNormalization", {"name": "norm"}),
    ("Dropout", {"rate": 0.2, "name": "drop"}),
    ("Dense", {"units": 4, "activation": "softmax", "name": "head"}),
    optimizer={"class_name": "SGD", "config": {"learning_rate": 0.1, "momentum": 0.9}},
    loss="sparse_categorical_crossentropy",
)
X, Y = random(90, 5, 3), classes(4, 90)
MOMENTUM = {"class_name": "SGD", "config": {"learning_rate": 0.5, "momentum": 0.9}}


@pytest.fixture(autouse=True)
def free_shares(request):
    for name in {"abreast", "anywhere"} & set(request.fixturenames):
        request.getfixturevalue(name).pins_shares = False


def names(abreast, count):
    found = abreast.devices(count)["devices"].split(",")
    if len(set(found[:2])) < 2:
        pytest.skip("needs two devices with different names")
    return found


def layers_of(run):
    return [device["layers"] for device in run.report["devices"]]


def plan_of(run):
    return json.loads((run.out / "plan.json").read_text())


def assert_same_state(run, expected):
    assert_all_close(run.weights, expected.weights)
    assert_all_close(run.optimizer_state, expected.optimizer_state)


def assert_within(run, limit):
    assert all(device["peak_memory_bytes"] <= limit for device in run.report["devices"])
    assert "replanned" not in [event["kind"] for event in run.report["events"]]


@pytest.mark.parametrize("workers", [2, 4])
def test_placement_is_obeyed_with_a_return_and_repeats_as_replicas(anywhere, workers):
    first, second, *_ = names(anywhere, workers)
    place = [f"g0={second}", f"g1..drop={first}", f"h*={second}"]
    options = {"batch_size": 37, "micro_batches": 3, "validation_split": 0.1, "epochs": 2}
    run = anywhere.train(SMALL, X, Y, workers=workers, place=place, **options)
    one = anywhere.train(SMALL, X, Y, **options | {"micro_batches": 1})
    assert_same_state(run, one)
    assert_all_close(run.report["history"][1], one.report["history"][1])
    assert layers_of(run) == [["g1", "norm", "drop"], ["g0", "head"]] * (workers // 2)
    sizes = [device["weight_bytes"] for device in run.report["devices"][:2]]
    assert sizes == [4 * (486 + 36), 4 * (252 + 40)]
    assert "needs all 37 samples, so the micro-batches go layer by layer" in run.stderr

    split = {"workers": workers, "place": place, "batch_size": 16, "micro_batches": 4}
    assert_close(anywhere.predict(run.model, X, **split), anywhere.predict(run.model, X))
    assert_all_close(
        anywhere.evaluate(run.model, X, Y, **split), anywhere.evaluate(run.model, X, Y)
    )


def test_the_planner_fills_in_what_placement_leaves_open(abreast):
    run = abreast.train(SMALL, X, Y, workers=2, place=[f"head={names(abreast, 2)[1]}"])
    assert "head" in layers_of(run)[1]
    assert "head" not in layers_of(run)[0]
    assert_same_state(run, abreast.train(SMALL, X, Y))


@pytest.mark.parametrize(
    ("rule", "hint"),
    [("haed=cpu:{}", "'head'"), ("g0..nrom=cpu:{}", "'norm'"), ("g0=cpy:{}", "'cpu:")],
)
def test_an_unknown_layer_or_device_suggests_the_nearest(abreast, rule, hint):
    assert f"did you mean {hint}" in abreast.refusal(SMALL, X, Y, place=[rule.format(CORES[0])])


def test_a_functional_graph_in_stages_agrees_with_keras(abreast):
    first, second = names(abreast, 2)
    inputs = keras.Input((3,))
    tied = layers.Dense(13, "tanh", name="tied")
    start = layers.Dense(13, name="start")(inputs)
    middle = layers.Dense(13, "relu", name="middle")(tied(start))
    joined = layers.Concatenate(name="join")([start, tied(middle), inputs])
    model = randomize(keras.Model(inputs, layers.Dense(2, name="end")(joined)))
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    x, y = random(90, 3), random(90, 2, seed=1)
    place = [f"*={first}", f"tied,end={second}"]
    run = abreast.train(model, x, y, workers=2, place=place, no_shuffle=True, micro_batches=4)
    model.fit(x, y, shuffle=False, verbose=0)
    assert_same_weights(run.model, model)


# Each needs more than the limit on any one device.
TOO_LARGE = {
    "stages": (architecture((512,), *[dense(512)] * 8, optimizer=MOMENTUM), 512, 20),
    "one layer": (architecture((1024,), dense(2047), optimizer=MOMENTUM), 1024, 20),
    "three layers on two": (architecture((724,), *[dense(724)] * 3, optimizer=MOMENTUM), 724, 13),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_memory_is_pooled_with_no_other_flag(anywhere, case):
    model, width, mebibytes = TOO_LARGE[case]
    x, y = random(48, width), random(48, model["config"]["layers"][-1]["config"]["units"], seed=1)
    options = {"batch_size": 16, "memory_limit": f"{mebibytes}MiB"}
    run = anywhere.train(model, x, y, workers=2, **options)
    assert_within(run, mebibytes * MIB)
    assert bool(plan_of(run)["rewrites"]["splits"]) == (case != "stages")
    one = anywhere.train(model, x, y, batch_size=16)
    assert_same_state(run, one)

    # The weights and the optimizer's state stream back in, too.
    again = anywhere.train(run.model, x, y, workers=2, **options)
    assert_same_state(again, anywhere.train(run.model, x, y, batch_size=16))
    assert "error: the model needs" in anywhere.train(model, x, y, status=3, **options).stderr


def test_an_embedding_too_large_for_one_device_is_split(abreast):
    model = sequential((4,), layers.Embedding(30_000, 101), layers.Flatten(), layers.Dense(2))
    model.compile(keras.optimizers.SGD(0.5), "mse")
    x, y = classes(30_000, 70, 4), random(70, 2)
    run = abreast.train(model, x, y, workers=2, memory_limit="20MiB", no_shuffle=True)
    assert_within(run, 20 * MIB)
    model.fit(x, y, shuffle=False, verbose=0)
    assert_same_weights(run.model, model)
    outputs = abreast.predict(run.model, x, workers=2, memory_limit="10MiB", batch_size=32)
    assert_close(outputs, model.predict(x, verbose=0))
    assert "whole numbers from 0 to 29999" in abreast.refusal(model, x + 29_000, y)


def test_a_sharded_optimizer_is_saved_and_loaded_whole(abreast):
    model, width, _ = TOO_LARGE["stages"]
    x, y = random(48, width), random(48, width, seed=1)
    options = {"workers": 3, "shares": "even", "memory_limit": "23MiB", "batch_size": 6}
    run = abreast.train(model, x, y, **options)
    assert plan_of(run)["shard_optimizer"]
    assert_within(run, 23 * MIB)
    assert_same_state(run, abreast.train(model, x, y, batch_size=6))
    again = abreast.train(run.model, x, y, **options)
    assert_same_state(again, abreast.train(run.model, x, y, batch_size=6))


@pytest.mark.parametrize("normalises", [True, False])
def test_large_activations_are_recomputed_or_accumulated(abreast, normalises):
    norm = [("BatchNormalization", {})] * normalises
    model = architecture((64, 16), *[dense(16), *norm] * 24, optimizer=MOMENTUM)
    x, y = random(256, 64, 16), random(256, 64, 16, seed=1)
    options = {"batch_size": 128, "learning_rate": 0.01}
    run = abreast.train(model, x, y, memory_limit="24MiB", **options)
    assert_within(run, 24 * MIB)
    plan = plan_of(run)
    assert plan["stages"][0]["recompute"] == (plan["micro_batch_size"] == 128) == normalises
    assert_all_close(run.weights, abreast.train(model, x, y, **options).weights)


def test_when_nothing_fits_it_says_so_first_with_the_sums(abreast):
    model = architecture((2048,), *[dense(2048)] * 8, optimizer="adam")
    x = random(4, 2048)
    run = abreast.train(model, x, x, workers=2, memory_limit="200MiB", status=3)
    assert run.stderr.splitlines() == [
        "error: the model needs 512 MiB to train, and the 2 devices have 400 MiB together",
        "  parameters 128 MiB, gradients 128 MiB, Adam state 256 MiB",
        "hint: add a device, use --optimizer sgd (256 MiB), or raise --memory-limit",
    ]


RICE = architecture(
    (14, 1),
    ("GRU", {"units": 32, "return_sequences": True}),
    ("GRU", {"units": 128}),
    ("BatchNormalization", {}),
    ("Dense", {"units": 1}),
)


def test_shares_follow_a_device_that_slows_down(abreast):
    names(abreast, 2)
    options = {"x": random(4096, 14, 1), "y": random(4096), "batch_size": 2048, "epochs": 10**6}
    # A place for every layer keeps both devices in the plan, however busy the machine is.
    place = [f"*=cpu:{CORES[0]}"]
    command = abreast.command("train", RICE, workers=2, out=abreast.path(), place=place, **options)
    hog = [sys.executable, "-c", "import time\nwhile time.process_time() < 20: pass"]
    hogs = []
    with Job(command, stderr=subprocess.PIPE, text=True) as job, ExitStack() as stack:
        assert any(line.startswith("epoch 2/") for line in job.stderr)
        for _ in range(6):
            hogs.append(stack.enter_context(Job(hog)))
            os.sched_setaffinity(hogs[-1].pid, [CORES[0]])
        for line in job.stderr:
            assert all(process.poll() is None for process in hogs)
            words = line.replace(",", "").split()
            if "the shares are now" in line and int(words[5]) < 700:
                break
        assert int(words[5]) + int(words[9]) == 2048


def test_measuring_leaves_the_run_untouched_and_its_plan_replays_bit_for_bit(anywhere):
    measured = anywhere.train(SMALL, X, Y, workers=2, shares="2,1", memory_limit="1GiB")
    assert measured.report["profile_seconds"] > 0
    replayed = anywhere.train(SMALL, X, Y, workers=2, plan=measured.out / "plan.json")
    assert replayed.report["profile_seconds"] == 0
    assert replayed.report["history"] == measured.report["history"]
    assert all(np.array_equal(w, measured.weights[name]) for name, w in replayed.weights.items())


def test_a_tiny_model_leaves_a_device_idle_and_says_why(abreast):
    model = architecture((3,), dense(2))
    options = {"workers": 2, "transport": "gloo", "batch_size": 2}
    run = abreast.train(model, random(8, 3), random(8, 2), **options)
    assert sorted(device["samples"] for device in run.report["devices"]) == [0, 8]
    assert "keeping it in step would cost more" in run.report["events"][0]["message"]
    text = abreast.run("plan", model, **options).stdout
    assert text.startswith("plan: one device\n")
    assert "replicas on all devices: it takes" in text


def test_plans_for_hardware_that_is_not_here(abreast):
    out = abreast.run("plan", RICE, workers=2, batch_size=256, out=abreast.path()).out
    assert [file.name for file in out.iterdir()] == ["profile.json"]
    profile = json.loads((out / "profile.json").read_text())
    card = {"name": "gpu:0", "kind": profile["devices"][0]["kind"], "memory_bytes": "6GiB"}
    profile["devices"] = [card | {"host": "a", "speed": 20}, card | {"host": "b", "speed": 40}]
    link = {"latency_seconds": 2e-4, "bytes_per_second": 1e9}
    profile["links"] = {"within_host": link, "between_hosts": link}

    def plan(batch_size):
        options = {"workers": None, "profile": profile, "json": True, "batch_size": batch_size}
        return json.loads(abreast.run("plan", RICE, **options).stdout)

    (idle,) = plan(64)["idle"]
    assert idle["name"] == "a/gpu:0"
    slow, fast = plan(idle["paying_batch_size"])["stages"][0]["replicas"]
    assert fast["share"] == pytest.approx(2 * slow["share"], rel=0.1)
    profile["devices"][0]["sped"] = 1
    error = abreast.run("plan", RICE, workers=None, profile=profile, status=2).stderr
    assert "devices[0].sped is not known\nhint: did you mean 'speed'?" in error


def test_files_of_format_1_still_open(abreast):
    run = abreast.train(SMALL, X, Y, workers=2, plan=FIXTURES / "plan-1.json")
    assert layers_of(run) == [["g0"], ["g1", "norm", "drop", "head"]]
    stored = json.loads((FIXTURES / "report-1.json").read_text())
    assert stored.keys() <= run.report.keys()
    assert stored["devices"][0].keys() <= run.report["devices"][0].keys()
    assert_all_close(run.report["history"][0], stored["history"][0])
    options = {"workers": None, "profile": FIXTURES / "profile-1.json"}
    assert abreast.run("plan", SMALL, **options).stdout.startswith("plan: ")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"eager": "yes"}, {}, "eager must be true or false"),
        ({"format": 2}, {}, "reads up to 1"),
        ({"micro_batch_size": 17}, {}, "add up to 16, not to the micro-batch's 17"),
        ({"rewrites": {"kept_apart": [], "splits": {}}}, {}, "where the model has 'g0+g1'"),
        ({}, {"batch_size": 7}, "--batch-size differs"),
        ({}, {"shares": "even"}, "--plan leaves nothing"),
    ],
)
def test_a_plan_that_does_not_suit_is_refused(abreast, change, options, message):
    plan = json.loads((FIXTURES / "plan-1.json").read_text()) | change
    assert message in abreast.refusal(SMALL, X, Y, plan=plan, **options)


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_replicas_that_wait_for_each_other_end_with_one_devices_weights(faulty):
    model = architecture(
        (14, 3),
        ("GRU", {"units": 128, "dropout": 0.2}),
        ("BatchNormalization", {}),
        ("Dense", {"units": 1}),
        loss="mse",
    )
    x, y = random(10_000, 14, 3), random(10_000, 1, seed=1)
    options = {"batch_size": 4096, "epochs": 8, "optimizer": "sgd", "validation_split": 0.1}
    expected = faulty.train(model, x, y, **options)
    faulty.arm("worker=1 at=compute after=30 times=1000 do=sleep:0.05")
    run = faulty.train(model, x, y, workers=2, shares=None, **options)
    print(run.stderr)
    assert "rebalanced" in [event["kind"] for event in run.report["events"]]
    assert sum(device["samples"] for device in run.report["devices"]) == 8 * 9000
    assert_all_close(run.weights, expected.weights)
