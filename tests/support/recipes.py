"""Runs a recipe, as a user would."""

import json
import os
from contextlib import suppress

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from bench import processes
from harness import BUILD, ROOT, assert_all_close, random


class Recipe:
    def __init__(self, name, abreast):
        self.program = BUILD / "bin" / name
        self.abreast = abreast
        if not self.program.exists():
            pytest.fail(f"{name} was not built; `make test` installs its libraries")

    def command(self, name, *given, workers=1, **options):
        options = (self.abreast.devices(workers) if workers else {}) | options
        if workers > 1 and "place" not in options and "memory_limit" not in options:
            options = {"shares": "even"} | options
        flags = [
            f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}")
            for key, value in options.items()
        ]
        return [self.program, name, *given, *flags]

    def run(self, *given, status=0, **options):
        words = self.command(*given, **options)
        result = processes.run(
            words,
            text=True,
            timeout=900,
            env=os.environ | self.abreast.variables,
        )
        assert result.returncode == status, result.stderr
        return result

    def ask(self, *given, **options):
        return json.loads(self.run(*given, json=True, **options).stdout)

    def train(self, data, **options):
        out = options.pop("out", None) or self.abreast.path()
        result = self.run("train", data, out=out, **options)
        return Trained(out, result.stderr)

    def on_one_and_three(self, other, data, **options):
        """A run here, and one with the same weights on three of the `other` devices. Rounding may
        tip a ReLU over, which moves them by far more than the tolerance. That depends on the seed,
        as a fault would not."""
        for seed in range(4):
            one = self.train(data, seed=seed, **options)
            three = Recipe(self.program.name, other).train(data, workers=3, seed=seed, **options)
            with suppress(AssertionError):
                assert_all_close(three.weights, one.weights)
                break
        assert min(three.samples) > 0
        assert_all_close(three.weights, one.weights)
        for ours, theirs in zip(three.history, one.history, strict=True):
            assert_all_close(ours, theirs)
        return one

    def refusal(self, *given, **options):
        result = self.run(*given, status=2, **options)
        assert result.stdout == ""
        assert result.stderr.count("error: ") == 1, result.stderr
        return result.stderr


class Trained:
    def __init__(self, out, stderr):
        self.out = out
        self.stderr = stderr
        self.report = json.loads((out / "report.json").read_text())
        self.history = self.report["history"]
        self.samples = [device["samples"] for device in self.report["devices"]]
        with safe_open(out / "model.safetensors", "numpy") as file:
            self.weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            (self.design,) = map(json.loads, file.metadata().values())

    def left_out(self):
        return [line for line in self.stderr.splitlines() if line.startswith("left out: ")]


def stored_model(name, folder):
    """A fixture has a model's note and shapes, and what it gave with these made-up weights."""
    fixture = json.loads((ROOT / "tests" / "fixtures" / name).read_text())
    weights = {}
    for seed, (weight, shape) in enumerate(fixture["shapes"].items()):
        inputs = 100 if len(shape) == 1 or "bias" in weight else np.prod(shape[:-1])
        values = random(*shape, seed=seed) / np.sqrt(inputs, dtype="float32")
        weights[weight] = 1 + values**2 / 4 if weight.endswith(("variance", "gamma")) else values
    save_file(weights, folder / "model.safetensors", fixture["notes"])
    return folder / "model.safetensors", fixture["gives"]
