"""Both recipes, on each kind of device."""

import os

import pytest

from corpora import PLAIN, TINY, write_corpus, write_folder
from recipes import Recipe

pytestmark = pytest.mark.parametrize("seed", range(12 if os.environ.get("ABREAST_SLOW") else 1))


def test_speech_on_three_workers_gives_the_weights_of_one(anywhere, on_cpu, tmp_path, seed):
    """With speed changes, noise, dropout, a worker without samples, and a short last batch."""
    speech = Recipe("abreast-speech", on_cpu)
    data, options = write_corpus(tmp_path)
    options |= {
        "seed": seed,
        "optimizer": "sgd",
        "learning_rate": 0.02,
        "batch_size": 4,
        "epochs": 2,
        "val_data": data,
    }
    one = speech.on_one_and_three(anywhere, data, **options)
    plain = speech.train(data, **options, **PLAIN)
    assert plain.history[0]["loss"] != one.history[0]["loss"]


def test_detection_on_three_workers_gives_the_weights_of_one(anywhere, on_cpu, tmp_path, seed):
    """In ImageAI's layout, with augmentation."""
    detect = Recipe("abreast-detect", on_cpu)
    for name, count in [("train", 7), ("validation", 2)]:
        write_folder(tmp_path / "data" / name, count, ("images", "annotations"))
    options = TINY | {
        "seed": seed,
        "optimizer": "sgd",
        "batch_size": 5,
        "schedule": "CosineDecay()",
        "learning_rate": 1e-4,
    }
    assert "val_loss" in detect.on_one_and_three(anywhere, tmp_path / "data", **options).history[0]
