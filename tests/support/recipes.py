"""Runs a recipe, as a user would."""

import json
import os

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from basics import is_close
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
        """Checks that one worker here and three on `other` train alike, and returns the first run.

        The gradient jumps where a ReLU's input is 0 or a pooling window has a tie. In about one run
        in ten some value lies within rounding of such a point, and the plans round it to different
        sides. A fault differs from that in two ways: it may not repeat, or else it stays when the
        initial weights move slightly. So a pair that disagrees must repeat bit for bit, and must
        agree from nearby weights, with the same seed and so the same batches, noise and dropout.
        """
        there = Recipe(self.program.name, other)
        first = one = self.train(data, **options)
        three = there.train(data, workers=3, **options)
        for nudge in range(3):
            if all(is_close(three.weights[name], x) for name, x in one.weights.items()):
                break
            again = there.train(data, workers=3, **options)
            assert all(np.array_equal(again.weights[name], x) for name, x in three.weights.items())
            options |= {"weights": self.nudged_start(data, options, nudge)}
            one, three = self.train(data, **options), there.train(data, workers=3, **options)
        assert min(three.samples) > 0
        assert_all_close(three.weights, one.weights)
        for ours, theirs in zip(three.history, one.history, strict=True):
            assert_all_close(ours, theirs)
        return first

    def nudged_start(self, data, options, seed):
        """Returns a file of the run's initial weights, each moved by about 100 times rounding."""
        start = self.train(data, **options | {"learning_rate": 0, "steps": 1, "freeze": "*norm*"})
        moved = {n: x * (1 + 1e-5 * random(*x.shape, seed=seed)) for n, x in start.weights.items()}
        save_file(moved, path := self.abreast.path(".safetensors"), start.metadata)
        return path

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
            self.metadata = file.metadata()
        (self.design,) = map(json.loads, self.metadata.values())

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
