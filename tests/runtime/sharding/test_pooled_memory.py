"""What a plan does when memory is short, and that the peaks are as it says."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch.nn import Linear, Sequential, functional

import abreast
from bench.network import Network, can_make_hosts
from emulator import CARDS
from harness import CORES, assert_close
from modules import assert_same_state, seeded, train_plainly
from pooling import (
    MIB,
    Blocks,
    adamw,
    assert_peaks_as_planned,
    descend,
    language_loss,
    llama,
    rows,
    texts,
    within,
)
from scripts import Scripts

# Its arguments are the number of layers, each of which has 4 MiB of training state, and options.
BLOCKS = """
    import json
    from pooling import *
    out = os.path.join(os.path.dirname(__file__), "run")
    abreast.start(out=out, overwrite=True, **json.loads(sys.argv[2]))
    model = seeded(Blocks, int(sys.argv[1]))
    optimizer = adamw(model.parameters())
    loop = abreast.Loop(model, optimizer)
    descend(model, optimizer, loop.batches(rows(8, 6, 8)))
"""


def read(runner, name):
    return json.loads((runner.folder / "run" / name).read_text())


def assert_trained_as_alone(runner, layers):
    model = seeded(Blocks, layers)
    descend(model, adamw(model.parameters()), rows(8, 6, 8))
    assert_same_state(load_file(runner.folder / "run" / "model.safetensors"), model, floor=1e-4)


def train(runner, layers, status=0, **options):
    (job := Scripts(runner).start(BLOCKS, layers, json.dumps(options))).finish(status, 300)
    return job.stderr


def test_shards_follow_memory_while_shares_do_not(abreast):
    train(abreast, 24, **within("50MiB,90MiB", shares=[3, 1]))
    report, pooling = read(abreast, "report.json"), read(abreast, "plan.json")["pooling"]
    assert_peaks_as_planned(report)
    small, large = report["devices"]
    assert small["samples"] > 2 * large["samples"]
    assert 1.5 * small["weight_bytes"] < large["weight_bytes"]
    assert 12 < pooling["residences"].count("sharded") < 24  # of 24 matrices
    assert_trained_as_alone(abreast, 24)


def test_cards_of_unequal_size(emulated):
    """Cards of 6 and 8 GiB, at a sixteenth."""
    emulated.emulate([CARDS[name].scaled_down(16) for name in ("RTX2060", "RTX2070")])
    train(emulated, 128)
    report = read(emulated, "report.json")
    assert_peaks_as_planned(report)
    small, large = (device["weight_bytes"] for device in report["devices"])
    assert 0 < small < large < 128 * MIB
    assert_trained_as_alone(emulated, 128)


def test_four_devices_hold_more_than_three_times_what_one_does(abreast):
    train(abreast, 14, **within("64MiB", 1))
    errors = train(abreast, 15, status=3, **within("64MiB", 1))
    assert "the model needs 60" in errors
    assert "parameters 15 MiB, gradients 15 MiB, optimizer state 30" in errors
    assert "epoch" not in errors
    train(abreast, 51, **within("64MiB", 4))  # which is 3.4 times what one has refused
    assert_peaks_as_planned(read(abreast, "report.json"))


@pytest.mark.parametrize(
    ("cards", "limit", "residence"), [(1, "80MiB", "state_on_host"), (2, "20MiB", "on_host")]
)
def test_what_the_gpus_cannot_hold_waits_on_the_host(gpus, cards, limit, residence):
    errors = train(gpus, 24, memory_limit=limit, **gpus.devices(cards))
    residences = read(gpus, "plan.json")["pooling"]["residences"]
    assert 0 < residences.count(residence) < 24 * 2
    assert ("on_host" in residences) == (residence == "on_host")
    assert "between a GPU and host memory, which takes about" in errors
    assert_peaks_as_planned(read(gpus, "report.json"))
    assert_trained_as_alone(gpus, 24)


RECOMPUTED = """
    import json
    from pooling import *
    abreast.start(out="run", overwrite=True, **json.loads(sys.argv[2]))

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv1d(8, 32, 1, bias=False), nn.BatchNorm1d(32),
                                      nn.GELU(), nn.Dropout(0.2), nn.Conv1d(32, 8, 1))
            self.calls = []

        def forward(self, x):
            self.calls.append(len(x))
            return x + self.body(x) / len(self.calls)

    if sys.argv[1] == "Llama":  # It fills an attention cache even in training.
        model = llama(hidden_size=32, intermediate_size=512, num_hidden_layers=8)
        batches, loss_of = texts(100, 64, 16, 16), language_loss
    else:
        model = seeded(lambda: nn.Sequential(*(Counting() for _ in range(8))))
        batches = [torch.randn(16, 8, 1024) for _ in range(2)]
        loss_of = lambda model, x: model(x).square().mean()
    optimizer = sgd(model)
    descend(model, optimizer, abreast.Loop(model, optimizer).batches(batches), loss_of)
"""


@pytest.mark.parametrize("model", ["Llama", "blocks with state"])
def test_blocks_are_recomputed_if_their_activations_do_not_fit(scripts, model):
    weights = []
    for limit in ("1GiB", "30MiB"):
        scripts.start(RECOMPUTED, model, json.dumps(within(limit))).finish()
        weights.append(load_file(scripts.folder / "run" / "model.safetensors"))
        assert ("pooling" in read(scripts, "plan.json")) == (limit == "30MiB")
    assert 0 < len(read(scripts, "plan.json")["pooling"]["recomputed_blocks"]) < 7
    assert_peaks_as_planned(read(scripts, "report.json"))
    assert_same_state(*weights)


def test_memory_that_no_trial_showed_leads_to_a_tighter_plan(scripts):
    job = scripts.start(f"""
    from pooling import *
    model = seeded(Blocks, 12)
    optimizer = adamw(model.parameters())
    loop = abreast.Loop(model, optimizer, out="run", **{within("50MiB")})
    for x in loop.batches(rows(8, 6, 8)):
        loss_of = lambda model, x: model(x).square().mean() + torch.zeros(3 * MIB).sum()
        descend(model, optimizer, [x], loss_of)
    """)
    job.finish()
    assert "planning more tightly" in job.stderr
    assert_trained_as_alone(scripts, 12)


TYPES = """
    import json
    from pooling import *
    abreast.start(out="run", **json.loads(sys.argv[1]))

    def build():
        torch.manual_seed(0)
        kinds = (torch.bfloat16, torch.float16, torch.float64, torch.float32)
        model = nn.Sequential(*(Blocks(6, kind) for kind in kinds))
        model[0].codes = nn.Parameter(torch.randint(100, (2**21,), dtype=torch.int8), False)
        model[0].register_buffer("steps", torch.tensor(2**40 + 1))
        return model, torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)

    model, optimizer = build()
    loop = abreast.Loop(model, optimizer)
    for epoch in loop.epochs(int(sys.argv[2])):
        descend(model, optimizer, loop.batches(rows(8, 6)))
    loop.finish()
    alone, optimizer = build()
    first = {name: x.double() for name, x in build()[0].state_dict().items()}
    for epoch in range(int(sys.argv[2])):
        descend(alone.to(loop.device), optimizer, [x.to(loop.device) for x in rows(8, 6)])
    for name, ours in model.cpu().state_dict().items():
        theirs = alone.state_dict()[name].cpu()
        assert ours.dtype == theirs.dtype
        gap, moved = ((x.double() - theirs.double()).norm() for x in (ours, first[name]))
        assert gap <= (0.3 if ours.itemsize == 2 else 0.02) * moved, (name, gap, moved)
"""


def test_parameters_of_mixed_types_whole_and_sharded(anywhere):
    """Rounding to 16 bits is much of such a weight's update, so the bound on it is wide."""
    for epochs, limit in enumerate(("1GiB", "60MiB"), 1):
        options = anywhere.devices(2) | {"memory_limit": limit}
        (job := Scripts(anywhere).start(TYPES, json.dumps(options), epochs)).finish(seconds=300)
        assert ("are sharded" in job.stderr) == (limit == "60MiB")


@pytest.mark.parametrize("limit", ["1GiB", "32MiB"])
def test_fit_in_float64_on_a_module_that_cannot_be_traced(tmp_path, limit):
    model, (x,) = seeded(Blocks, 6, torch.float64), rows(24)
    x, loss = x.double(), functional.mse_loss
    expected = train_plainly(model, x, x.flip(1), 8, 2, loss, lambda m: adamw(m.parameters()))
    optimizer = adamw(model.parameters())
    how = {"loss": loss, "optimizer": optimizer, "batch_size": 8, "shuffle": False, "out": tmp_path}
    report = abreast.fit(model, x, x.flip(1), epochs=2, **how, **within(limit))
    assert_same_state(model, expected, tolerance=1e-9, floor=1e-9)
    assert all(state["exp_avg"].any() for state in optimizer.state.values())
    assert (report["devices"][0]["weight_bytes"] < 12 * MIB) == (limit == "32MiB")


def test_a_named_optimizer_clipping_and_the_best_weights_on_shards(tmp_path):
    (x,) = rows(24)
    how = {"loss": "mse", "optimizer": "adam", "global_clipnorm": 0.1, "keep_best": True}
    how |= {"batch_size": 8, "epochs": 2, "validation_data": (x, x)}
    models = [seeded(Blocks, 12) for _ in range(3)]
    abreast.fit(models[0], x, x.flip(1), **how, **within(None, 1))
    report = abreast.fit(models[1], x, x.flip(1), out=tmp_path, **how, **within("36MiB"))
    assert_peaks_as_planned(report)
    assert_same_state(models[1], models[0], floor=1e-3)  # Adam magnifies rounding near 0.
    abreast.fit(models[2], x, x.flip(1), plan=tmp_path / "plan.json", **how)
    assert_same_state(models[2], models[1], tolerance=0, floor=0)


def test_the_step_call_shards_a_module_that_cannot_be_traced(scripts):
    job = scripts.start(f"""
    from pooling import *
    model, (x,) = seeded(Blocks, 12), rows(16)
    expected = train_plainly(model, x, x.flip(1), [6, 10], loss=functional.mse_loss)
    loop = abreast.Loop(model, sgd(model), **{within("30MiB")})
    for a in loop.batches(x.split([6, 10])):
        loop.step(functional.mse_loss, a, a.flip(1))
    outputs = loop.predict(x)
    loop.finish()
    assert_same_state(model, expected)
    assert_close(outputs, expected(x).detach())
    """)
    job.finish()
    assert "are sharded" in job.stderr


FROM_FILES = """
    import json, transformers
    from pooling import *
    abreast.start(out="run", **json.loads(sys.argv[1]))

    def anonymous_mib():
        status = dict(line.split(":") for line in open("/proc/self/status"))
        return int(status["RssAnon"].split()[0]) / 1024

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained("saved"))
    for name, weight in model.named_parameters():
        weight.requires_grad_("layers.0." in name and "self_attn" in name)
    optimizer = adamw(model.parameters())
    sizes = [anonymous_mib()]
    loop = abreast.Loop(model, optimizer, init="saved")
    with torch.no_grad():
        held_out = loop.batches(texts(99, 4, 4), training=False)
        losses = [language_loss(model, x).item() for x in held_out]
    for epoch in loop.epochs(int(sys.argv[2])):
        losses += descend(model, optimizer, loop.batches(texts(99, 4, 4, 4)), language_loss)
        sizes.append(anonymous_mib())
    model.save_pretrained("tuned")
    loop.finish()
    print(json.dumps([losses[-2:], max(*sizes, anonymous_mib()) - sizes[0]]))
"""


def test_no_process_holds_a_model_that_comes_from_sharded_files(scripts):
    model = llama(hidden_size=512, intermediate_size=4096, num_hidden_layers=12)
    model.save_pretrained(scripts.folder / "saved", max_shard_size="100MB")
    size = sum(weight.nbytes for weight in model.parameters()) / MIB
    for name, weight in model.named_parameters():
        weight.requires_grad_("layers.0." in name and "self_attn" in name)
    optimizer = adamw(model.parameters())
    expected = descend(model, optimizer, texts(99, 4, 4, 4) * 2, language_loss)
    for epochs, options in enumerate((within("160MiB", 3), within("130MiB", 4)), 1):
        printed = scripts.start(FROM_FILES, json.dumps(options), epochs).finish(seconds=300)
        losses, growth = json.loads(printed.partition("\n")[0])
        assert_close(losses, expected[2 * epochs - 2 : 2 * epochs])
        print(f"a process grew by {growth:.0f} MiB, for a model of {size:.0f}")
        assert growth < 0.7 * size
    assert_peaks_as_planned(read(scripts, "report.json"))
    assert_same_state(type(model).from_pretrained(scripts.folder / "tuned"), model, floor=1e-4)


def test_lora_adapters_on_a_meta_model_start_from_the_pretrained_one(scripts):
    model = llama(hidden_size=256, intermediate_size=2048, num_hidden_layers=6)
    model.save_pretrained(scripts.folder / "saved")
    job = scripts.start(f"""
    import peft, transformers
    from pooling import *
    abreast.start(**{within("34MiB")})
    kind, batches = transformers.LlamaForCausalLM, texts(99, 4, 4) * 3
    with torch.device("meta"):
        model = kind(transformers.LlamaConfig.from_pretrained("saved"))
    config = peft.LoraConfig(r=4, target_modules=["up_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(model, config)
    optimizer = adamw(model.parameters())
    loop = abreast.Loop(model, optimizer, init="saved")
    losses = descend(model, optimizer, loop.batches(batches), language_loss)
    with torch.no_grad():
        last = language_loss(model, batches[0]).item()
    model.save_pretrained("adapter")
    loop.finish()
    base = kind.from_pretrained("saved")
    assert_close(losses[0], language_loss(base, batches[0]).item())
    tuned = peft.PeftModel.from_pretrained(base, "adapter")
    assert_close(last, language_loss(tuned, batches[0]).item())
    assert last < losses[0] and all(x.any() for n, x in tuned.named_parameters() if "lora_" in n)
    """)
    job.finish(seconds=300)
    assert "are sharded" in job.stderr


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Linear(4, 3), r"weight has the shape \(3, 4\), and \(2, 4\)"),
        (lambda: Sequential(Linear(4, 2), Linear(2, 2)), "has no weights for 1.weight, 1.bias"),
    ],
)
def test_files_that_are_not_the_models_are_refused(tmp_path, make, words):
    save_model(Linear(4, 2), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = make()
    with pytest.raises(abreast.InputError, match=words):
        abreast.fit(model, torch.ones(4, 4), torch.ones(4, 2), loss="mse", init=tmp_path)


@pytest.mark.skipif(len(CORES) < 2 or not can_make_hosts(), reason="needs two cores and namespaces")
@pytest.mark.parametrize(
    ("limit", "groups"), [("36MiB", [[0, 1], [2, 3]]), ("20MiB", [[0, 1, 2, 3]])]
)
def test_hosts_are_replicas_if_each_can_hold_the_model(scripts, tmp_path, limit, groups):
    scripts.runner.variables["ABREAST_TOKEN"] = "known to both"
    with Network(tmp_path, ["alpha", "beta"]) as network:
        options = within(limit) | {"coordinator": f"{network.hosts[0].address}:2222", "hosts": 2}
        jobs = [
            scripts.start(BLOCKS, 12, json.dumps(options | {"host_rank": rank}), prefix=host.prefix)
            for rank, host in enumerate(network.hosts)
        ]
        for job in jobs:
            job.finish()
    assert read(scripts, "plan.json")["pooling"]["groups"] == groups
    assert_trained_as_alone(scripts, 12)


PRETRAINED = """
    import json, peft, transformers
    from pooling import *
    way, where = sys.argv[1:3]
    if where != "alone":
        abreast.start(out="run", **within(sys.argv[3]))
    name, kind = "openai-community/gpt2", transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = kind.from_pretrained(name, dtype=torch.bfloat16)  # which leaves its dropout off
    if way == "LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, fan_in_fan_out=True))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3 if way == "LoRA" else 1e-4)
    words = transformers.AutoTokenizer.from_pretrained(name)(" ".join(
        f"Device {i} holds shard number {i * 7 % 10}." for i in range(60))).input_ids
    batches = torch.tensor(words[:384]).view(6, 4, 16)
    loop = None if where == "alone" else abreast.Loop(model, optimizer)
    losses = descend(model, optimizer, loop.batches(batches) if loop else batches, language_loss)
    model.save_pretrained(where)
    with torch.no_grad():
        last = language_loss(model, batches[0]).item()
    if loop:
        loop.finish()
    loaded = kind.from_pretrained(where, dtype=torch.bfloat16)
    print(json.dumps([*losses, last, language_loss(loaded, batches[0]).item()]))
"""


@pytest.mark.skipif(not os.environ.get("ABREAST_SLOW"), reason="downloads GPT-2; make test-slow")
@pytest.mark.parametrize(("way", "limit"), [("whole", "720MiB"), ("LoRA", "200MiB")])
def test_gpt2_in_bfloat16_under_a_limit_that_no_one_device_meets(scripts, way, limit):
    """Its weights take 237 MiB, and 949 with their gradients and Adam's state."""
    alone, ours = (
        json.loads(scripts.start(PRETRAINED, way, *where).finish(seconds=900).partition("\n")[0])
        for where in (["alone"], ["together", limit])
    )
    print(alone, ours, sep="\n")
    assert ours == pytest.approx(alone, rel=0.02)
    assert ours[-1] == pytest.approx(ours[-2], rel=0.005)
    assert ours[-1] < 0.9 * ours[0]
    assert read(scripts, "report.json")["layout"]["fits_one_device"] is False
    assert_peaks_as_planned(read(scripts, "report.json"))
