"""Runs the real programs, as a user would."""

import ctypes
import hashlib
import io
import itertools
import json
import os
import zipfile
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest

import emulator
from basics import CORES, assert_close
from bench import processes
from bench.background import Background

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("ABREAST_BUILD", ROOT / "build"))
DATA = Path(os.environ.get("ABREAST_DATA", ROOT.parent / "shared" / "data"))

# Under CI its absence is a failure.
needs_data = pytest.mark.skipif(
    not DATA.is_dir() and not os.environ.get("CI"), reason=f"{DATA} is absent"
)


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def classes(count, *shape, seed=0):
    return np.random.default_rng(seed).integers(0, count, shape)


def assert_all_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], name)


def stored_arrays(model_file, group="layers"):
    """The arrays in a .keras file, read without Keras."""
    arrays = {}

    def visit(name, item):
        if isinstance(item, h5py.Dataset):
            arrays[name] = item[()]

    with zipfile.ZipFile(model_file) as archive:
        h5py.File(io.BytesIO(archive.read("model.weights.h5")))[group].visititems(visit)
    assert arrays
    return arrays


def architecture(input_shape, *layers, **compiled):
    """The JSON of a Sequential model, from (class name, options) pairs."""
    listed = [("InputLayer", {"batch_shape": [None, *input_shape]}), *layers]
    configs = [
        {"module": "keras.layers", "class_name": name, "config": {"name": f"layer_{i}", **options}}
        for i, (name, options) in enumerate(listed)
    ]
    config = {"name": "model", "layers": configs}
    return {
        "module": "keras",
        "class_name": "Sequential",
        "config": config,
        "compile_config": {"optimizer": "sgd", "loss": "mse", **compiled},
    }


@dataclass
class Run:
    out: Path
    stdout: str
    stderr: str

    @property
    def model(self):
        return self.out / "model.keras"

    @property
    def weights(self):
        return stored_arrays(self.model)

    @property
    def optimizer_state(self):
        return stored_arrays(self.model, "optimizer")

    @property
    def report(self):
        return json.loads((self.out / "report.json").read_text())


def real_card_count():
    """By NVML, which opens no context. Under a rehearsal these are the emulator's."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # There is no driver, so there is no need to load PyTorch.
        return 0
    import torch

    return torch.cuda.device_count()


class Abreast:
    """Arguments may be arrays, Keras models or architectures: they are saved to files first.

    `hardware` is "cpu", "gpu", or "emulated", which begins with four cards.
    """

    def __init__(self, folder, hardware):
        self.folder = folder
        self.hardware = hardware
        self.program = BUILD / "bin" / "abreast"
        self.numbers = itertools.count()
        self.variables = {"XDG_STATE_HOME": str(folder / "state")}
        self.started = []
        self.emulators = []
        self.cards = real_card_count() if hardware == "gpu" else 0
        # Left to itself, the planner would rightly give a model this small to one device.
        self.pins_shares = True
        if hardware == "emulated":
            self.emulate(4)

    def emulate(self, cards, **machine):
        """Later jobs run on a new machine with these cards, or with so many A100s."""
        if not emulator.LIBRARY.exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(emulator.ABSENT)
        cards = [emulator.CARDS["A100"]] * cards if isinstance(cards, int) else cards
        self.emulators.append(emulator.Emulator(self.path(), emulator.Machine(cards, **machine)))
        self.variables |= self.emulators[-1].variables
        self.cards = len(cards)
        return self.emulators[-1]

    def devices(self, count):
        """Workers share a core or a card where there are too few."""
        if self.hardware == "cpu":
            return {"devices": ",".join(f"cpu:{CORES[i % len(CORES)]}" for i in range(count))}
        return {"devices": ",".join(f"gpu:{i % self.cards}" for i in range(count))}

    def arm(self, faults):
        """See tests/support/faults.h."""
        self.variables["TEST_FAULTS"] = faults

    def spawn(self, command, variables=None):
        self.started.append(Background(command, self.variables | (variables or {})))
        return self.started[-1]

    def start(self, model, x, y, **options):
        out = options.pop("out", None) or self.path()
        job = self.spawn(self.command("train", model, x=x, y=y, out=out, **options))
        job.out = out
        return job

    def close(self):
        for job in self.started:
            job.close()
        assert [line for each in self.emulators for line in each.violations()] == []

    def path(self, suffix=""):
        return self.folder / f"file-{next(self.numbers)}{suffix}"

    def as_argument(self, value):
        if isinstance(value, np.ndarray):
            np.save(path := self.path(".npy"), value)
        elif isinstance(value, dict):
            (path := self.path(".json")).write_text(json.dumps(value))
        elif hasattr(value, "save"):
            value.save(path := self.path(".keras"))
        else:
            return str(value)
        return str(path)

    def command(self, name, model, workers=1, **options):
        """`workers=None` leaves the devices to Abreast."""
        if workers and workers > 1 and self.pins_shares:
            options = {"shares": "even"} | options
        words = [str(self.program), name, self.as_argument(model)]
        for key, given in ((self.devices(workers) if workers else {}) | options).items():
            for value in given if isinstance(given, list) else [given]:
                if value is not None:
                    words.append("--" + key.replace("_", "-"))
                    words += [] if value is True else [self.as_argument(value)]
        return words

    def run(self, name, model, status=0, **options):
        words = self.command(name, model, **options)
        inputs = [Path(word) for word in words[2:] if Path(word).is_file()]
        before = [hashlib.sha256(file.read_bytes()).digest() for file in inputs]
        result = processes.run(
            words,
            text=True,
            timeout=300,
            env=os.environ | self.variables,
        )
        assert result.returncode == status, result.stderr
        assert [hashlib.sha256(file.read_bytes()).digest() for file in inputs] == before
        return Run(options.get("out"), result.stdout, result.stderr)

    def train(self, model, x, y, **options):
        return self.run("train", model, x=x, y=y, **({"out": self.path()} | options))

    def evaluate(self, model, x, y, **options):
        return json.loads(self.run("evaluate", model, x=x, y=y, json=True, **options).stdout)

    def predict(self, model, x, **options):
        return np.load(self.run("predict", model, x=x, out=self.path(".npy"), **options).out)

    def refusal(self, model, x, y, **options):
        """The one error with which two workers refuse to train."""
        run = self.train(model, x, y, status=2, **({"workers": 2} | options))
        assert run.stdout == ""
        assert run.stderr.startswith("error: ")
        assert run.stderr.count("error: ") == 1, run.stderr
        assert "out" in options or not run.out.exists()
        return run.stderr
