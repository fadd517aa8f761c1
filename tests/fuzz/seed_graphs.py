"""Writes the models of the layers' tests into a folder, as seeds for the reader of graphs."""

import json
import os
import sys
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"
ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / name) for name in ("", "tools", "tests/support", "tests/train/layers")]

import keras  # noqa: E402
from test_layers import CASES  # noqa: E402


def without_noise(value):
    """Mutations are wasted on what the reader passes over."""
    if isinstance(value, list):
        return [without_noise(item) for item in value]
    if not isinstance(value, dict):
        return value
    noise = {"build_config", "dtype", "registered_name"}
    return {key: without_noise(item) for key, item in value.items() if key not in noise}


for number, build in enumerate(CASES.values()):
    inputs = keras.Input((5, 3))
    model = keras.Model(inputs, build(keras.layers.Dense(7)(inputs)))
    model.compile("adam", "mse", metrics=["mae"])
    text = json.dumps(without_noise(json.loads(model.to_json())), separators=(",", ":"))
    (Path(sys.argv[1]) / f"seed-{number}").write_text(text)
