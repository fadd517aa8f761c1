"""Placement, memory and measuring, on emulated cards."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from emulator import CARDS, GIB, MIB, Intruder
from harness import ROOT, architecture, assert_all_close, random
from jobs import kinds
from modules import assert_same_state, deep, seeded, train_plainly
from scripts import Scripts

MOMENTUM = {"class_name": "SGD", "config": {"learning_rate": 0.1, "momentum": 0.9}}


def dense(width, count, shape=()):
    layers = [("Dense", {"units": width, "activation": "tanh"})] * count
    return architecture((*shape, width), *layers, optimizer=MOMENTUM)


def plan_of(out):
    return json.loads((out / "plan.json").read_text())


def test_the_placement_case(emulated):
    machine = emulated.emulate(3)
    devices = ["gpu:2", "gpu:0", "gpu:1"]
    printed = Scripts(emulated).start_file(ROOT / "examples" / "placement.py", *devices).finish()
    layers = ["dense", "dense_1", "dense_2"]
    assert printed.splitlines()[3:] == [
        f"{a} ran {b}" for a, b in zip(devices, layers, strict=True)
    ]
    assert {connection.cards for connection in machine.connections()} == {(0, 1), (0, 2), (1, 2)}


def test_the_memory_case(emulated):
    """Cards of 6 and 8 GiB, at a sixteenth. Its weights, gradients and momentum take 576 MiB."""
    emulated.emulate([CARDS[name].scaled_down(16) for name in ("RTX2060", "RTX2070")])
    script = """
    model, x = seeded(deep, 1024, 48), torch.randn(16, 1024)
    loop = abreast.Loop(model, sgd(model), out="run")
    for a in loop.batches(x.split(8)):
        loop.step(functional.mse_loss, a, a.flip(1))
    """
    Scripts(emulated).start(script).finish(seconds=300)
    report = json.loads((emulated.folder / "run" / "report.json").read_text())
    small, large = (device["weight_bytes"] for device in report["devices"])
    assert 0 < small < large
    assert "replanned" not in [event["kind"] for event in report["events"]]
    model, x = seeded(deep, 1024, 48), torch.randn(16, 1024)
    expected = train_plainly(model, x, x.flip(1), 8, loss=torch.nn.functional.mse_loss)
    assert_same_state(load_file(emulated.folder / "run" / "model.safetensors"), expected)


def test_a_limit_counts_on_nothing_that_the_libraries_take(emulated):
    """The limit is all that the card has. cuDNN takes its part only when it is first used."""
    card = CARDS["RTX2060"]
    emulated.emulate([card] * 3)
    model, x = architecture((4, 3), ("LSTM", {"units": 4})), random(8, 4, 3)
    run = emulated.train(model, x, random(8, 4), workers=3, memory_limit="6GiB")
    # It has one group so far, and a plan may add two.
    taken = card.context_bytes + card.cublas_bytes + card.cudnn_bytes + 3 * card.communicator_bytes
    for device in run.report["devices"]:
        assert 0 <= 6 * GIB - taken - device["memory_limit_bytes"] < 64 * MIB


@pytest.mark.parametrize("after_waits", [0, 150], ids=["in the allocator", "outside it"])
def test_running_out_of_memory_leads_to_a_tighter_plan(emulated, after_waits):
    """Something else takes most of the card, before the start or well into the run."""
    model, x, y = dense(16, 8, (256,)), random(512, 256, 16), random(512, 256, 16, seed=1)
    options = {"batch_size": 512, "epochs": 30 if after_waits else 2}
    expected = emulated.train(model, x, y, **options)
    card = CARDS["T4"]
    left = card.context_bytes + card.cublas_bytes + 100 * MIB
    emulated.emulate([card], intruders=[Intruder(0, card.memory_bytes - left, after_waits)])
    run = emulated.train(model, x, y, checkpoint_every="5steps", **options)
    assert ("CUDA out of memory" in kinds(run, "replanned")[0]["message"]) == (after_waits == 0)
    assert (kinds(run, "restarted")[0]["step"] == 0) == (after_waits == 0)
    assert_all_close(run.weights, expected.weights)
    assert_all_close(run.optimizer_state, expected.optimizer_state)
    assert [epoch["epoch"] for epoch in run.report["history"]] == [*range(1, options["epochs"] + 1)]
    assert run.report["devices"][0]["samples"] == 512 * options["epochs"]


@pytest.mark.parametrize(
    "change",
    [
        {"shard_optimizer": True},
        {"micro_batch_size": 4, "eager": True, "stages": [[0, 1], [2, 3]]},
        {"micro_batch_size": 4, "recompute": True, "stages": [[3], [0, 1, 2]]},
    ],
    ids=["sharded optimizer", "pipeline of replicas", "uneven stages that recompute"],
)
def test_each_kind_of_plan(gpus, on_cpu, change):
    model, x = dense(16, 4), random(40, 16)
    expected = on_cpu.train(model, x, x, batch_size=16)
    plan = plan_of(expected.out)
    nodes = plan["stages"][0]["nodes"]
    change, size = dict(change), change.get("micro_batch_size", 16)
    recompute, teams = change.pop("recompute", False), change.pop("stages", [[0, 1, 2, 3]])
    plan["stages"] = [
        {
            "nodes": list(map(str, own)),
            "recompute": recompute,
            "replicas": [
                {"device": device, "share": len(share)}
                for device, share in zip(team, np.array_split(range(size), len(team)), strict=True)
            ],
        }
        for team, own in zip(teams, np.array_split(nodes, len(teams)), strict=True)
    ]
    plan |= change | {"devices": gpus.devices(4)["devices"].split(","), "overlap": True}
    run = gpus.train(model, x, x, workers=None, plan=plan)
    assert all(device["samples"] > 0 for device in run.report["devices"])
    assert_all_close(run.weights, expected.weights)
    assert_all_close(run.optimizer_state, expected.optimizer_state)


def test_warming_up_does_not_cut_the_profile_short(emulated):
    """As cuDNN does, the model takes its time over each shape that is new."""
    script = """
    import time

    class Slow(nn.Linear):
        def forward(self, x):
            if len(x) not in self.known:
                self.known.add(len(x))
                print(len(x), flush=True)
                time.sleep(0.5)
            return super().forward(x)

    model, x = Slow(4, 4), torch.randn(256, 4)
    model.known = set()
    abreast.plan(model, x, x, loss="mse", batch_size=256, devices="gpu:0")
    """
    assert "256" in Scripts(emulated).start(script).finish().split()
