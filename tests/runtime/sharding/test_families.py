"""Twelve families of models in unchanged loops, against the same loops alone."""

import json

import torch

from families import FAMILIES
from modules import assert_same_state
from scripts import Scripts

# The loops alone run afterwards in the same script, and so on the same kind of device.
SCRIPT = """
    import json
    abreast.start(shares="1,2,4", **json.loads(sys.argv[1]))
    from torch.utils._pytree import tree_map
    from abreast._native import engine
    from families import FAMILIES, batches_of, build

    names = sys.argv[2:]
    models, optimizers = build(names)
    loop = abreast.Loop(models, sum(optimizers.values(), []))
    divided = {}
    for name in names:
        meter = engine.WorkMeter()
        for batch in loop.batches(batches_of(name)):
            with meter:
                FAMILIES[name].step(models[name], optimizers[name], batch)
        divided[name] = meter.divided_fraction()
        if abreast.rank() == 0:
            print(name, *meter.describe(), sep="\\n  ", file=sys.stderr)
    loop.finish()

    alone, optimizers = build(names)
    alone.to(loop.device)
    for name in names:
        for batch in tree_map(lambda x: x.to(loop.device), list(batches_of(name))):
            FAMILIES[name].step(alone[name], optimizers[name], batch)
    states = {name: [x[name].cpu().state_dict() for x in (models, alone)] for name in names}
    torch.save(states, "states.pt")
    print(json.dumps(divided))
"""
MOSTLY_DIVIDED = ("BERT", "Llama", "T5", "Whisper", "ViT", "ResNet")
NEED_TORCHVISION = ("ResNet", "Faster R-CNN")


def test_each_family_gets_one_devices_weights(anywhere):
    names = list(FAMILIES)
    if anywhere.hardware == "gpu":  # The kit for a machine with a GPU has no torchvision.
        names = [name for name in names if name not in NEED_TORCHVISION]
    if anywhere.hardware == "emulated":  # It has no histogram of integers.
        names.remove("Mixtral")
    job = Scripts(anywhere).start(SCRIPT, json.dumps(anywhere.devices(3)), *names)
    divided = json.loads(job.finish(seconds=600).partition("\n")[0])
    print(job.stderr)
    failures = {}
    for name, (ours, alone) in torch.load(anywhere.folder / "states.pt").items():
        try:
            assert_same_state(ours, alone)
        except AssertionError as error:
            failures[name] = str(error).partition("\n")[0]
        if divided[name] < (0.95 if name in MOSTLY_DIVIDED else 0.8):
            failures[name] = f"only {divided[name]:.0%} is divided"
    assert (failures, list(divided)) == ({}, names)
