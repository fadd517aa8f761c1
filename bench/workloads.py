"""The models of the speed table, as jobs for Abreast and as arguments for PyTorch."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.modules import fit_module, made_up
from bench.planning import dense_job
from bench.runner import Bench, Command, Result


@dataclass(frozen=True)
class Workload:
    name: str
    module: str  # of bench.peers.modules
    batch: int
    multiplications: int  # in one sample's forward pass, done in the plain way
    has_batch_norm: bool = False
    least_steps: int = 3

    @property
    def title(self) -> str:
        return f"{self.name}, batch {self.batch:,}"

    @property
    def operations(self) -> int:
        """A multiplication and an addition each, in three passes."""
        return 6 * self.multiplications

    def steps_for(self, operations: float) -> int:
        return max(self.least_steps, min(2000, round(operations / self.operations / self.batch)))


RICE_GATE = 14 * (33 * 32 + 96 * 64 + 192 * 128)
GRU_LARGE = Workload("Rice GRU", "Rice", 10_000, 3 * RICE_GATE, has_batch_norm=True)
GRU_SMALL = Workload("Rice GRU", "Rice", 256, 3 * RICE_GATE, has_batch_norm=True)
LSTM_LARGE = Workload("Rice LSTM", "RiceLSTM", 10_000, 4 * RICE_GATE, has_batch_norm=True)
LSTM_SMALL = Workload("Rice LSTM", "RiceLSTM", 256, 4 * RICE_GATE, has_batch_norm=True)
RESNET = Workload("MLPerf Tiny ResNet", "ResNet", 128, 12_501_632, has_batch_norm=True)
# Its first few steps are still touching new memory, on both sides.
RESNET_18 = Workload(
    "torchvision's ResNet-18", "ResNet18", 32, 1_814_073_344, has_batch_norm=True, least_steps=6
)
TRANSFORMER = Workload("Transformer encoder", "Transformer", 32, 4 * 128 * 256 * (12 * 256 + 256))
DENSE = Workload("Eight Dense 2048", "Dense", 1024, 8 * 2048**2)


def rice_file(bench: Bench, cell: str) -> Path:
    layers: list[tuple[str, dict[str, Any]]] = [
        ("InputLayer", {"batch_shape": [None, 14, 1]}),
        *((cell, {"units": units, "return_sequences": units < 128}) for units in (32, 64, 128)),
        ("BatchNormalization", {}),
        ("Dense", {"units": 1, "activation": "sigmoid"}),
    ]
    listed = [
        {"class_name": kind, "config": {"name": f"layer{i}", **options}}
        for i, (kind, options) in enumerate(layers)
    ]
    path = bench.scratch / f"rice-{cell}.json"
    path.write_text(json.dumps({"class_name": "Sequential", "config": {"layers": listed}}))
    return path


def resnet_file(bench: Bench) -> Path:
    return bench.data / "keras" / "mlperf-tiny-resnet.h5"


def prepare(bench: Bench, work: Workload, steps: int) -> tuple[Callable[..., Result], Command]:
    """Abreast's run, which takes more options by name; and the peer's arguments."""
    x, y = (bench.scratch / f"{work.module}-{name}.npy" for name in "xy")
    # Enough for the ends of epochs to play no part, within a few hundred megabytes.
    batches = min(2 * steps, 20 if work in (DENSE, GRU_LARGE, LSTM_LARGE) else 200)
    for file, array in zip((x, y), made_up(work.module, work.batch * batches), strict=True):
        np.save(file, array)
    theirs = ["--module", work.module, "--x", x, "--y", y, "--batch-size", work.batch]
    theirs += ["--steps", steps]
    if work.module in ("Transformer", "ResNet18"):
        return partial(
            fit_module, work.module, x, y, batch_size=work.batch, steps=2 * steps
        ), theirs

    if work.module == "ResNet":
        model: Command = [resnet_file(bench), "--loss", "sparse_categorical_crossentropy"]
    elif work.module == "Dense":
        model = [dense_job(bench, [2048] * 9, work.batch, steps)[0], "--loss", "mse"]
    else:
        model = [rice_file(bench, "LSTM" if "LSTM" in work.name else "GRU"), "--loss", "mse"]
    job = [*model, "--x", x, "--y", y, "--optimizer", "adam", "--metrics", "none"]
    job += ["--batch-size", work.batch, "--steps", 2 * steps]

    def ours(**options: str) -> Result:
        more = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        return bench.abreast([*job, *more])

    return ours, theirs
