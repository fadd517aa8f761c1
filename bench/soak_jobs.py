"""The small jobs that the soak disturbs. Each has dropout, a shuffle, statistics and momentum."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.runner import BUILD, Command

STEPS_AN_EPOCH = 10
LAYERS = [
    ("InputLayer", {"name": "x", "batch_shape": [None, 4, 3]}),
    ("GRU", {"name": "gru", "units": 8}),
    ("BatchNormalization", {"name": "norm"}),
    ("Dropout", {"name": "drop", "rate": 0.2}),
    ("Dense", {"name": "head", "units": 1}),
]


def samples() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((400, 4, 3), "float32"), rng.standard_normal((400, 1), "float32")


def command_line(folder: Path) -> Command:
    """Writes the job's files."""
    layers = [{"class_name": name, "config": config} for name, config in LAYERS]
    model = {
        "class_name": "Sequential",
        "config": {"name": "model", "layers": layers},
        "compile_config": {"optimizer": "adam", "loss": "mse"},
    }
    (folder / "model.json").write_text(json.dumps(model))
    words: list[object] = [BUILD / "bin" / "abreast", "train", folder / "model.json"]
    for name, array in zip("xy", samples(), strict=True):
        np.save(folder / f"{name}.npy", array)
        words += [f"--{name}", folder / f"{name}.npy"]
    return [*words, "--validation-split", 0.25, "--forget-links", "--max-restarts", 1000]


def script(form: str) -> Command:
    """`form` is fit, loop or pooled. The script takes --devices, --out and --epochs."""
    return [sys.executable, "-m", "bench.soak_jobs", form]


def train(form: str, words: Sequence[str]) -> None:
    import torch
    from torch import nn

    import abreast

    given = dict(zip(words[::2], words[1::2], strict=True))
    options: dict[str, Any] = {
        "devices": given["--devices"],
        "out": given["--out"],
        "shares": "3,2",
    }
    options |= {"forget_links": True} | ({"memory_limit": "24MiB"} if form == "pooled" else {})
    options["checkpoint_every"] = given.get("--checkpoint-every")
    epochs = int(given["--epochs"])
    if form != "fit":
        abreast.start(**options)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(12, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.Linear(64, 1)
    )
    x, y = (torch.from_numpy(array[:300]) for array in samples())
    if form == "pooled":
        for _ in range(6):
            model.insert(4, nn.Sequential(nn.Linear(64, 2048), nn.Tanh(), nn.Linear(2048, 64)))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    if form == "fit":
        abreast.fit(model, x, y, loss="mse_loss", optimizer=optimizer, epochs=epochs, **options)
        return
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 32, shuffle=True)
    loop, recent = abreast.Loop(model, optimizer), 1.0
    for _ in loop.epochs(epochs):
        for inputs, labels in loop.batches(loader):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), labels)
            recent = 0.9 * recent + 0.1 * loss.item()
            torch.autograd.backward(loss / recent)
            optimizer.step()
            schedule.step()
    loop.finish()


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2:])
