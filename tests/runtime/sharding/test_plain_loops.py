"""A loop that changes by two lines trains as it does alone."""

import json

import pytest
import torch
from safetensors.torch import load_file

from harness import assert_close
from loop_cases import CASES
from modules import assert_same_state, on
from scripts import Scripts

# The loops alone run afterwards in the same script, and so on the same kind of device.
EVERY_CASE = """
    import json
    abreast.start(shares="1,2,4", **json.loads(sys.argv[1]))
    from loop_cases import build, train_all

    cases, optimizers = build(sys.argv[2:])
    loop = abreast.Loop(cases, optimizers)
    logs = train_all(cases, optimizers, loop.batches)
    loop.finish()

    def plain_batches(batches, training=True):
        return ([x.to(loop.device) for x in batch] for batch in batches)

    alone, optimizers = build(sys.argv[2:])
    expected = train_all(alone.to(loop.device), optimizers, plain_batches)
    runs = (cases, logs), (alone, expected)
    states = {n: [x[n].cpu().state_dict() | {"log": log[n]} for x, log in runs] for n in cases}
    torch.save(states, "states.pt")
"""


def test_each_loop_gets_one_devices_weights_and_numbers(anywhere):
    Scripts(anywhere).start(EVERY_CASE, json.dumps(anywhere.devices(3)), *CASES).finish(seconds=400)
    states, failures = torch.load(anywhere.folder / "states.pt"), {}
    for name, (ours, alone) in states.items():
        try:
            assert_same_state(ours, alone)
        except AssertionError as error:
            failures[name] = str(error).partition("\n")[0]
    assert (failures, list(states)) == ({}, list(CASES))


DROPOUT = """
    import json
    from torch.utils.checkpoint import checkpoint
    abreast.start(**json.loads(sys.argv[1]))

    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 8, 2, dropout=0.3)
            self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, activation="gelu")

        def forward(self, x):
            h = self.lstm(functional.dropout1d(x, 0.2).transpose(0, 1))[0]
            return checkpoint(self.block, h, use_reentrant=False) if sys.argv[2:] else self.block(h)

    model = seeded(Dropping)
    optimizer = sgd(model)
    loop = abreast.Loop(model, optimizer)
    for x in loop.batches([torch.randn(size, 5, 4) for size in (7, 7, 2)]):
        optimizer.zero_grad()
        model(x)[..., 0].square().mean().backward()
        optimizer.step()
    loop.finish()
    ones = functional.dropout(torch.ones(2000, 500), 0.3)
    kept = (ones > 0).float()
    assert abs(kept.mean() - 0.7) < 0.002 and abs(ones.mean() - 1) < 0.003
    for lines in (kept[:200], kept.T[:200]):
        assert (lines.corrcoef() - torch.eye(200)).abs().max() < 5.5 / lines.shape[1] ** 0.5
"""


def test_dropout_is_the_same_under_every_plan_and_when_recomputed(scripts):
    plans = {"one": [on(1, None)], "three": [on(3, [1, 2, 4]), "recomputed"]}
    for out, (options, *rest) in plans.items():
        scripts.start(DROPOUT, json.dumps(options | {"out": out}), *rest).finish()
    assert_same_state(*(load_file(scripts.folder / out / "model.safetensors") for out in plans))


LOADED_ONCE = f"""
    abreast.start(**{on(3, [1, 2, 4])})

    class Counting(torch.utils.data.Dataset):
        def __len__(self):
            return 50

        def __getitems__(self, indices):
            is_in_process = torch.utils.data.get_worker_info() is not None
            file = os.open("loaded", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            lines = "".join(f"{{i}} {{is_in_process}} {{rank}}\\n" for i in indices)
            os.write(file, lines.encode())
            return [(torch.full((i % 5 + 1,), float(i)), f"sample {{i}}") for i in indices]

    def padded(samples):
        rows, names = zip(*samples)
        return {{"x": nn.utils.rnn.pad_sequence(rows, batch_first=True), "names": names}}

    model, rank = nn.Linear(1, 1), abreast.rank()
    loop = abreast.Loop(model, sgd(model))
    for workers in (0, 1):
        loader = DataLoader(Counting(), 7, collate_fn=padded, num_workers=workers)
        for batch in loop.batches(loader):
            assert batch["names"] == tuple(f"sample {{i:.0f}}" for i in batch["x"][:, 0].tolist())
            model(batch["x"][:, :1]).mean().backward()
"""


def test_each_sample_is_loaded_once_by_the_loaders_own_means(scripts):
    scripts.start(LOADED_ONCE).finish()
    lines = [line.split() for line in (scripts.folder / "loaded").read_text().splitlines()]
    for is_in_process in ("False", "True"):
        loaded = [(int(index), rank) for index, where, rank in lines if where == is_in_process]
        assert sorted(index for index, _ in loaded) == list(range(50))
        assert {rank for _, rank in loaded} == {"0", "1", "2"}


REPORTED = f"""
    model = seeded(nn.Linear, 8, 8)
    optimizer = sgd(model)
    loop = abreast.Loop(model, optimizer, out="run", **{on(2)})
    for x in loop.batches([torch.randn(16, 8)] * 3):
        output = model(x)
        median = output.median()
        square = torch.mm(model.weight.detach(), torch.ones(8, 64))
        (output - median + square.sum()).square().mean().backward()
    loop.finish()
    print(output.shape[0], output.sum().item())
"""


def test_the_report_names_what_ran_whole_and_the_batch_outlives_the_workers(scripts):
    job = scripts.start(REPORTED)
    printed = job.finish()
    assert printed.split()[0] == "16"
    (script,) = scripts.folder.glob("*.py")
    lines = {
        text.split()[0]: n + 1 for n, text in enumerate(script.read_text().split("\n")) if text
    }
    report = json.loads((scripts.folder / "run" / "report.json").read_text())
    product, gather = 2 * 8 * 8 * 64, 16 * 8 * 4
    found = {x["operator"]: list(x.values())[1:] for x in report["division"]["whole"]}
    assert found == {
        "mm": [f"{script.name}:{lines['square']}", product, 0],
        "median": [f"{script.name}:{lines['median']}", 0, gather],
    }
    divided = 2 * (2 * 16 * 8 * 8)  # the output, and the weight's gradient
    assert_close(report["division"]["divided_fraction"], divided / (divided + product))
    assert report["verdict"]["bottleneck"] in ("undivided_work", "input")
    assert f"median ran whole at {script.name}:{lines['median']}" in printed
    assert "Ran whole" in (scripts.folder / "run" / "report.html").read_text()


@pytest.mark.parametrize(
    ("mistake", "status", "words"),
    [
        ("if abreast.rank() == 0: print(output.mean())", 6, "all of them must run any code"),
        ("abreast.all_reduce(output)", 2, "is the whole batch's already"),
        ("abreast.per_sample(lambda h: h * model.bias)(x)", 6, "neither one of its arguments"),
    ],
)
def test_a_mistake_with_the_batch_is_named(scripts, mistake, status, words):
    job = scripts.start(f"""
    model = nn.Linear(8, 8)
    loop = abreast.Loop(model, sgd(model), **{on(2)})
    for x in loop.batches([torch.randn(16, 8)] * 3):
        output = model(x)
        loss = output.square().mean()
        if abreast.rank() == 0:
            print(loss.item())
        {mistake}
        loss.backward()
    """)
    job.finish(status)
    assert words in job.stderr


COMPILED = f"""
    abreast.start(**{on(2, [1, 3])})
    shapes = []

    def backend(graph, inputs):
        def run(*given):
            tensors = filter(torch.is_tensor, given)
            shapes.extend(len(x) for x in tensors if x.shape[1:] == (4,) and len(x) != 3)
            return graph(*given)
        return run

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.BatchNorm1d(3), nn.Linear(3, 2))

    model = build()
    model.compile(backend=backend)
    if sys.argv[1] == "declared":
        model[0].forward = torch.compile(model[0].forward, backend=backend)
        abreast.per_sample(model[0])
    optimizer, (x, y) = sgd(model), routed()
    loop = abreast.Loop(model, optimizer)
    for inputs, labels in loop.batches(list(zip(x.split(8), y.split(8)))):
        optimizer.zero_grad()
        functional.mse_loss(model(inputs), labels).backward()
        optimizer.step()
    loop.finish()
    assert_same_state(model, train_plainly(build(), x, y, 8, loss=functional.mse_loss))
    print(shapes)
"""


@pytest.mark.parametrize(("kind", "rows"), [("undeclared", []), ("declared", [2, 2, 2])])
def test_compiled_code_is_right_and_stays_compiled_where_it_is_declared(scripts, kind, rows):
    job = scripts.start(COMPILED, kind)
    assert job.finish().partition("\n")[0] == str(rows)
    assert ("compiled code runs eagerly" in job.stderr) == (kind == "undeclared")
