"""A script cannot tell that its weights, gradients and optimizer state are sharded."""

import json

import pytest
import torch

from families import FAMILIES
from loop_cases import CASES
from modules import assert_same_state
from pooling import within
from scripts import Scripts

# The loops alone run afterwards in the same script, and so on the same kind of device.
START = """
    import json
    from pooling import *
    mib, names = int(sys.argv[2]), sys.argv[3:]
    abreast.start(shares="1,2,4", memory_limit=mib * MIB, max_restarts=0, **json.loads(sys.argv[1]))
    from torch.utils._pytree import tree_map
    from abreast._native import engine

    def sharded_loop(models, optimizers):
        loop = abreast.Loop(with_ballast(models, mib), optimizers)
        shard_everything(loop, optimizers[0])
        assert all(engine.is_pooled(x) for x in models.parameters() if x.numel() >= 64)
        return loop

    def plain_batches(batches, training=True):
        return (tree_map(lambda x: x.to(loop.device), batch) for batch in batches)
"""
EVERY_CASE = """
    from loop_cases import build, train_all
    cases, optimizers = build(names)
    loop = sharded_loop(cases, optimizers)
    logs = train_all(cases, optimizers, loop.batches)
    loop.finish()

    alone, optimizers = build(names)
    runs = (cases, logs), (alone, train_all(alone.to(loop.device), optimizers, plain_batches))
    states = {n: [x[n].cpu().state_dict() | {"log": log[n]} for x, log in runs] for n in cases}
    torch.save(states, "states.pt")
"""
EVERY_FAMILY = """
    from families import FAMILIES, batches_of, build

    def train(models, optimizers, batches):
        for name in names:
            for batch in batches(batches_of(name)):
                FAMILIES[name].step(models[name], optimizers[name], batch)

    models, optimizers = build(names)
    loop = sharded_loop(models, sum(optimizers.values(), []))
    train(models, optimizers, loop.batches)
    loop.finish()
    alone, optimizers = build(names)
    train(alone, optimizers, plain_batches)
    states = {name: [x[name].state_dict() for x in (models, alone)] for name in names}
    torch.save(states, "states.pt")
"""
EVERY_OPTIMIZER = """
    OPTIONS = {"SGD": {"momentum": 0.9, "nesterov": True}, "Adam": {"amsgrad": True, "eps": 1e-4},
               "AdamW": {"eps": 1e-4}, "RMSprop": {"eps": 1e-3}, "Adagrad": {"eps": 1e-3},
               "NAdam": {"eps": 1e-4}}

    def build(device):
        torch.manual_seed(0)
        models, optimizers = nn.ModuleDict(), []
        for name in names:
            kind, _, way = name.partition(" ")
            models[name] = model = nn.Sequential(
                nn.Linear(12, 20, bias=False), nn.Tanh(), nn.Linear(20, 9, bias=False)).to(device)
            groups = [{"params": model[0].parameters(), "lr": 0.02},
                      {"params": model[2].parameters()}]
            options = OPTIONS.get(kind, {}) | ({way: True} if way else {})
            make = getattr(torch.optim, kind)
            optimizers.append(make(groups, lr=0.01, weight_decay=0.1, **options))
        return models, optimizers

    def train(models, optimizers, batches):
        for model, optimizer in zip(models.values(), optimizers):
            descend(model, optimizer, batches([x[:, :12] for x in rows(14, 14, 2)]))

    models, optimizers = build("cpu")
    loop = sharded_loop(models, optimizers)
    train(models, optimizers, loop.batches)
    loop.finish()
    alone, optimizers = build(loop.device)
    train(alone, optimizers, plain_batches)
    states = {name: [x[name].cpu().state_dict() for x in (models, alone)] for name in names}
    torch.save(states, "states.pt")
"""
OPTIMIZERS = [
    *(f"{kind} {way}".strip() for kind in ("SGD", "AdamW") for way in ("", "foreach", "fused")),
    *("Adam", "Adafactor", "Adagrad", "Muon", "NAdam foreach", "RMSprop"),
]


def failures_of(runner, script, names, mib=40, loose=None):
    job = Scripts(runner).start(START + script, json.dumps(runner.devices(3)), mib, *names)
    job.finish(seconds=600)
    states, failures = torch.load(runner.folder / "states.pt"), {}
    assert list(states) == list(names)
    for name, (ours, alone) in states.items():
        try:
            assert_same_state(ours, alone, **(loose or {}).get(name, {}))
        except AssertionError as error:
            failures[name] = str(error).partition("\n")[0]
    return failures


def test_each_loop_gets_one_devices_weights_and_numbers(anywhere):
    assert failures_of(anywhere, EVERY_CASE, CASES) == {}


def test_each_family_gets_one_devices_weights(abreast):
    assert failures_of(abreast, EVERY_FAMILY, FAMILIES, mib=300) == {}


def test_each_optimizer_gets_one_devices_weights(anywhere):
    # Muon rounds its update to bfloat16, which magnifies the last bit of a gradient.
    loose = {"Muon": {"tolerance": 2e-3, "floor": 2e-3}}
    assert failures_of(anywhere, EVERY_OPTIMIZER, OPTIMIZERS, loose=loose) == {}


# The table of 16 MiB is tied to the head, and no device has room for it with its gradient.
LANGUAGE = """
    import json, transformers
    from pooling import *
    from abreast._native import engine
    abreast.start(memory_limit="30MiB", max_restarts=0, **json.loads(sys.argv[1]))

    def run(folder, make_loop):
        model = llama(vocab_size=2**16, hidden_size=64, intermediate_size=128, num_hidden_layers=2)
        model.model.norm.requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.5, fused=True)
        batches, prompt = make_loop(model, optimizer), torch.tensor([[5, 7]], device=device)
        losses = descend(model, optimizer, batches(texts(2**16, 2, 3, 3)), language_loss)
        assert engine.is_pooled(model.lm_head.weight) == (folder == "together")
        torch.save(model.state_dict(), f"{folder}.pt")
        losses += descend(model, optimizer, batches(texts(50, 2, 3)), language_loss)
        model.load_state_dict(torch.load(f"{folder}.pt", mmap=True))
        with torch.no_grad():
            model.lm_head.weight[5, 3:9] *= 2
        losses += descend(model, optimizer, batches(texts(9, 2, 3)), language_loss)
        model.save_pretrained(folder)
        words = model.generate(prompt, max_new_tokens=3, do_sample=False)
        return {"losses": torch.tensor(losses), "words": words.cpu()}

    def together(model, optimizer):
        global loop, device
        loop = abreast.Loop(model, optimizer)
        device = loop.device
        return loop.batches

    def alone(model, _):
        model.to(device)
        return lambda batches: [x.to(device) for x in batches]

    ours = run("together", together)
    loop.finish()
    assert_same_state(ours, run("alone", alone))
    assert_same_state(*(torch.load(f"{name}.pt", "cpu") for name in ("together", "alone")))
    load = transformers.LlamaForCausalLM.from_pretrained
    assert_same_state(load("together"), load("alone"))
"""


def test_a_table_too_large_for_a_device_is_trained_saved_and_loaded(anywhere):
    Scripts(anywhere).start(LANGUAGE, json.dumps(anywhere.devices(3))).finish(seconds=300)


def test_averaged_weights_and_the_optimizers_state_resume_and_outlive_the_workers(scripts):
    script = """
    import json
    from pooling import *
    is_alone = sys.argv[1] == "alone"
    if not is_alone:
        abreast.start(out="run", **json.loads(sys.argv[1]))
    model = seeded(Blocks, 12)
    optimizer = adamw(model.parameters())
    loop = None if is_alone else abreast.Loop(model, optimizer)
    sums = {}
    for epoch in range(int(sys.argv[2])):
        for number, x in enumerate(loop.batches(rows(6, 6, 6)) if loop else rows(6, 6, 6)):
            model(x).square().mean().backward()
            if number == 1:  # The last batch's gradients wait for the next epoch.
                optimizer.step()
                optimizer.zero_grad()
            for name, weight in list(model.state_dict().items())[:2]:
                sums[name] = sums.get(name, 0) + weight
    state = model.state_dict() if sys.argv[2] == "4" else {}
    if loop:
        optimizer.load_state_dict(optimizer.state_dict())
        loop.finish()
    moments = {f"moment {key}": x["exp_avg"] for key, x in optimizer.state_dict()["state"].items()}
    torch.save(state | moments | {f"sum {k}": x for k, x in sums.items()}, "state.pt")
    """
    scripts.start(script, "alone", 4).finish()
    expected = torch.load(scripts.folder / "state.pt")
    plans = [within("40MiB"), within("30MiB,40MiB,30MiB", 3), within("1GiB", 1), within("40MiB")]
    for epochs, options in enumerate(plans, 1):
        (job := scripts.start(script, json.dumps(options), epochs)).finish()
        assert ("are sharded" in job.stderr) == (len(options["devices"]) > 1)
        assert ("going on from" in job.stderr) == (epochs > 1)
    assert_same_state(torch.load(scripts.folder / "state.pt"), expected, floor=1e-4)


@pytest.mark.parametrize(
    ("mistake", "status", "words"),
    [
        ("if abreast.rank() == 0: torch.save(model.state_dict(), 'w')", 6, "must run any code"),
        ("next(loop.shares([x], training=False))", 2, "loop.batches(loader, training=False)"),
    ],
)
def test_a_mistake_with_sharded_weights_is_named(scripts, mistake, status, words):
    job = scripts.start(f"""
    from pooling import *
    model = Blocks(12)
    loop = abreast.Loop(model, adamw(model.parameters()), **within("40MiB"))
    for x in loop.batches(rows(6, 6)):
        model(x).mean().backward()
        {mistake}
    """)
    job.finish(status)
    assert words in job.stderr
