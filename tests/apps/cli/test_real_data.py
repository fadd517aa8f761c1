"""Other people's models and real data, from the folder `shared/data` beside the checkout."""

import json

import keras
import numpy as np
import pytest

from harness import DATA, assert_close, needs_data

pytestmark = needs_data


def test_learns_the_crop_data_and_goes_back_into_keras(abreast):
    x, y, val_x, val_y = (DATA / "crop" / f"{s}-{a}.npy" for s in ("train", "val") for a in "xy")
    options = {"val_x": val_x, "val_y": val_y, "epochs": 12, "batch_size": 64, "workers": 2}
    run = abreast.train(DATA / "crop" / "crop-gru.keras", x, y, **options)
    accuracy = run.report["history"][-1]["val_accuracy"]
    assert accuracy >= 0.63

    expected = keras.models.load_model(run.model).predict(np.load(val_x), 400, verbose=0)
    assert_close(abreast.predict(run.model, val_x, workers=2), expected)
    assert accuracy == pytest.approx(np.mean(expected.argmax(1) == np.load(val_y)), abs=1e-3)


def test_the_planner_gives_the_rice_model_to_both_devices(abreast):
    abreast.pins_shares = False
    options = {"workers": 2, "batch_size": 10_000, "json": True}
    plan = json.loads(abreast.run("plan", DATA / "keras" / "rice-gru.keras", **options).stdout)
    assert [replica["device"] for replica in plan["stages"][0]["replicas"]] == [0, 1]


OTHER_PEOPLES = [
    "emg-gru.keras",
    "mlperf-tiny-resnet.h5",
    "nlf-keras215.keras",
    "sleepecg-gru.keras",
    "traffic-gru.h5",
]


@pytest.mark.parametrize("name", OTHER_PEOPLES)
def test_predicts_trains_and_goes_back_into_keras(abreast, name):
    model = DATA / "keras" / name
    x, y = (model.with_suffix(end) for end in (".x.npy", ".y.npy"))
    assert_close(abreast.predict(model, x, workers=2), np.load(y))
    run = abreast.train(model, x, np.load(y)[::-1].clip(0, 1), workers=2, steps=1)
    assert "starts afresh" not in run.stderr
    assert ("hard_sigmoid" in run.stderr) == (name == "traffic-gru.h5")
    loaded = keras.models.load_model(run.model)
    assert_close(abreast.predict(run.model, x), loaded.predict(np.load(x), verbose=0))
    assert int(loaded.optimizer.iterations) > 0


def test_the_crop_table_is_sorted_by_class_and_counts_from_1(abreast):
    options = {"data": DATA / "crop" / "Crop_TRAIN.tsv", "label": "first", "workers": 2}
    run = abreast.train(
        DATA / "crop" / "crop-gru.keras", None, None, validation_split=0.2, epochs=3, **options
    )
    assert run.report["history"][-1]["val_accuracy"] > 0.15, "whole classes held out would give 0"
    assert json.loads((run.out / "classes.json").read_text())["classes"] == [
        str(n) for n in range(1, 25)
    ]
