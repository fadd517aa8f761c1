"""What the check before training and the replicas' checksum cost, in a run of one minute."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

from bench import processes
from bench.modules import made_up
from bench.runner import Bench
from bench.workloads import resnet_file

RUN_SECONDS = 60
STEPS_BETWEEN_CHECKSUMS = 128
EARLY_CHECKSUMS = 7  # at steps 1, 2, 4 and so on


def seconds_in(owner: Any, method: str, work: Callable[[], object]) -> float:  # noqa: ANN401
    plain, spent = getattr(owner, method), []

    def timed(*arguments: object) -> object:
        start = time.perf_counter()
        result = plain(*arguments)
        spent.append(time.perf_counter() - start)
        return result

    with patch.object(owner, method, timed):
        work()
    return sum(spent)


def check_seconds(name: str, is_keras: bool, resnet: str) -> float:
    """In a new process, as a user's first fit() is. A module is checked in a worker too."""
    import abreast
    from abreast._torch.check import ModuleCheck
    from bench.peers.modules import MODULES, optimizer_for

    x, y = made_up(name, 8)
    if not is_keras:
        make, loss = MODULES[name]
        optimizer = optimizer_for(model := make())
        fit = partial(abreast.fit, model, x, y, loss=loss, optimizer=optimizer, devices="cpu:0")
        return 2 * seconds_in(ModuleCheck, "compute", fit)
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    from abreast._keras.adapter import KerasAdapter

    if name == "Rice":
        cells = [keras.layers.GRU(units, return_sequences=units < 128) for units in (32, 64, 128)]
        head = [keras.layers.BatchNormalization(), keras.layers.Dense(1, "sigmoid")]
        model, keras_loss = keras.Sequential([keras.Input((14, 1)), *cells, *head]), "mse"
    else:
        model = keras.saving.load_model(resnet, compile=False)
        keras_loss = "sparse_categorical_crossentropy"
    model.compile("adam", keras_loss)
    return seconds_in(KerasAdapter, "check", partial(abreast.fit, model, x, y, devices="cpu:0"))


def checksum_seconds(name: str, batch: int, devices: str) -> tuple[float, float]:
    """Of a step, and of a checksum: by how much a step with one is longer."""
    import torch

    import abreast
    from bench.peers.modules import MODULES, optimizer_for

    abreast.start(devices=devices, shares="even")
    make, loss = MODULES[name]
    loop = abreast.Loop(model := make(), optimizer_for(model))
    x, y = map(torch.from_numpy, made_up(name, batch))
    plain: list[float] = []
    with_checksum: list[float] = []
    for inputs, labels in loop.batches([(x, y)] * 66):
        start = time.perf_counter()
        loop.step(loss, inputs, labels)
        seconds = time.perf_counter() - start
        (with_checksum if loop.steps - 1 in (4, 8, 16, 32, 64) else plain).append(seconds)
    step = statistics.median(plain)
    return step, max(0, statistics.median(with_checksum) - step)


def in_new_process(call: str) -> list[float]:
    code = f"from bench.checks import *; print(*{call})"
    done = processes.run([sys.executable, "-c", code], text=True, check=True)
    return list(map(float, done.stdout.splitlines()[0].split()))


def checks(bench: Bench) -> None:
    for name, batch, is_keras in [
        ("Rice", 256, True),
        ("ResNet", 128, True),
        ("MLP", 256, False),
        ("Transformer", 32, False),
    ]:
        costs = []
        for _ in range(bench.runs):
            (check,) = in_new_process(
                f"[check_seconds({name!r}, {is_keras}, {str(resnet_file(bench))!r})]"
            )
            step, checksum = in_new_process(
                f"checksum_seconds({name!r}, {batch}, {bench.devices(0, 1)!r})"
            )
            count = EARLY_CHECKSUMS + RUN_SECONDS / step / STEPS_BETWEEN_CHECKSUMS
            costs.append((check + count * checksum, check, checksum))
        total, check, checksum = sorted(costs)[len(costs) // 2]
        title = f"{name} {'in Keras' if is_keras else 'as a module'}"
        bench.at_most(
            f"{title}: % of a minute in a check of {check:.2f} s and sums of {checksum:.4f} s",
            100 * total / RUN_SECONDS,
            1,
        )
