"""Custom loops, against the same loop in plain PyTorch."""

import json
import re
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from bench.runner import free_port
from harness import BUILD, CORES, ROOT
from modules import Cnn, Experts, assert_same_state, images, on, routed, seeded, sgd, train_plainly


def plain_loop(epochs, clips=False):
    """In float64: normalising a last batch of 3, float32 alone would use half the tolerance."""
    model, (x, y) = seeded(Cnn).double(), images(35)
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(TensorDataset(x, y), 16, shuffle=True)
    for _ in range(epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs.double()), labels).backward()
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
    return model.float()


SET_UP = """
    model, (x, y) = seeded(Cnn), images(35)
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(TensorDataset(x, y), 16, shuffle=True)
"""

FREE_FORM = (
    SET_UP
    + """
    loop = abreast.Loop(model, optimizer, out="run", checkpoint_every="2steps", **on(2, [15, 1]))
    for epoch in loop.epochs(3):
        for inputs, labels in loop.shares(loader):
            optimizer.zero_grad()
            loop.backward(functional.cross_entropy(model(inputs), labels))
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            if loop.steps == 6 and abreast.rank() == 1 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), 9)
    model.eval()
    hits = sum((model(a).argmax(1) == b).sum().item()
               for a, b in loop.shares(loader, training=False))
    print(abreast.all_reduce(hits), abreast.all_gather(torch.ones(abreast.rank() + 1))[1].tolist())
    loop.finish()
    torch.save(model.state_dict(), "state.pt")
    with open("ends", "a") as file:
        file.write("once")
"""
)


def test_free_form_loop_through_a_workers_death(scripts):
    """It goes on from the middle of an epoch, with its shuffle, momentum and schedule."""
    job = scripts.start(FREE_FORM)
    printed = job.finish()
    assert re.search("from the state of step [56]", job.stderr)
    expected, (x, y) = plain_loop(3, clips=True), images(35)
    assert_same_state(torch.load(scripts.folder / "state.pt"), expected)
    assert printed.startswith(f"{(expected.eval()(x).argmax(1) == y).sum()} [1.0, 1.0]\ndevice")
    assert (scripts.folder / "ends").read_text() == "once"
    report = json.loads((scripts.folder / "run" / "report.json").read_text())
    assert [epoch["epoch"] for epoch in report["history"]] == [1, 2, 3]
    assert [device["samples"] for device in report["devices"]] == [99, 6]


NO_BACKWARD = (
    SET_UP
    + """
    loop = abreast.Loop(model, optimizer, out="run", **on(1))
    for inputs, labels in loop.shares(loader):
        loop.backward(functional.cross_entropy(model(inputs), labels))
    for inputs, _ in loop.shares(loader):
        model(inputs)
    loop.finish()
"""
)


def test_a_pass_without_backward_adds_no_epoch_to_the_history(scripts):
    scripts.start(NO_BACKWARD).finish()
    (epoch,) = json.loads((scripts.folder / "run" / "report.json").read_text())["history"]
    assert epoch["loss"] > 0


STEP_CALL = (
    SET_UP
    + """
    loop = abreast.Loop(model, optimizer, out="run", micro_batches=1)
    for epoch in range(int(sys.argv[1])):
        for inputs, labels in loop.batches(loader):
            loss = loop.step(functional.cross_entropy, inputs, labels)
            schedule.step()
    outputs = loop.predict(x)
    loop.finish()
    torch.save(model.state_dict() | {"outputs": outputs}, "state.pt")
"""
)


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_step_call_goes_on_from_replicas_to_a_split_under_abreast_run(scripts):
    first, second = on(2)["devices"]
    run = [BUILD / "bin" / "abreast", "run", "--devices", f"{first},{second}"]
    scripts.start(STEP_CALL, 1, prefix=[*run, "--shares", "3,1", "--"]).finish()
    split = ["--place", f"features={first}", "--place", f"head={second}", "--"]
    (job := scripts.start(STEP_CALL, 3, prefix=[*run, *split])).finish()
    assert "through 2 stages" in job.stderr
    expected = plain_loop(3)
    outputs = expected.eval()(images(35)[0]).detach()
    # Normalising the last batch of 3 magnifies float32's rounding, as plain_loop() says.
    state = torch.load(scripts.folder / "state.pt")
    assert_same_state(state, expected.state_dict() | {"outputs": outputs}, floor=1e-4)


def test_unused_parameters_and_accumulation(scripts):
    scripts.start(
        """
        model, (x, y) = seeded(Experts), routed()
        optimizer = sgd(model)
        loop = abreast.Loop(model, optimizer, out="run", **on(2))
        for number, (a, b) in enumerate(loop.shares(list(zip(x.split(3), y.split(3))))):
            loop.backward(functional.mse_loss(model(a), b) / 2)
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
        """
    ).finish()
    expected = train_plainly(seeded(Experts), *routed(), 6, loss=functional.mse_loss)
    assert_same_state(load_file(scripts.folder / "run" / "model.safetensors"), expected)


KERAS_LOOP = """
    import keras
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(6), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    optimizer, is_ours = sgd(model), sys.argv[1] == "ours"
    batches = list(zip(*(array.split(6) for array in routed())))
    loop = abreast.Loop(model, optimizer, **on(2, [2, 1])) if is_ours else None
    for x, y in loop.shares(batches) if loop else batches:
        optimizer.zero_grad()
        loss = keras.losses.MeanSquaredError()(y, model(x, training=True))
        loop.backward(loss) if loop else loss.backward()
        optimizer.step()
    loop and loop.finish()
    torch.save({w.path: w.value.detach() for w in model.weights[2:]}, sys.argv[1])
"""


def test_a_cross_entropy_that_is_scaled_is_still_a_mean_over_what_it_counted(scripts):
    printed = scripts.start(f"""
    x, y = routed()[0][:6], torch.tensor([0, -100, 1, 2, 2, 2])
    model, loss = seeded(nn.Linear, 4, 3), nn.CrossEntropyLoss(torch.tensor([1.0, 2, 9]))
    (expected,) = torch.autograd.grad(3 * loss(model(x), y) / 4, model.bias)
    loop = abreast.Loop(model, sgd(model), **{on(2)})
    for a, b in loop.shares([(x, y)]):
        loop.backward(3 * loss(model(a), b) / 4)
        print((model.bias.grad - expected).abs().max().item())
    """).finish()
    assert float(printed.split()[0]) < 1e-6


def test_the_port_of_a_gradient_tape_loop(scripts):
    for job in [scripts.start(KERAS_LOOP, whose) for whose in ("ours", "plain")]:
        job.finish()
    assert_same_state(torch.load(scripts.folder / "ours"), torch.load(scripts.folder / "plain"))


STORED_LOOP = """
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.zeros(1)})
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    schedule, kept = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), {"steps": 0}
    x = torch.arange(24.0).view(12, 2) / 10
    loop = abreast.Loop(model, optimizer, keep=[kept], out=sys.argv[1], **on(1))
    for epoch in loop.epochs(int(sys.argv[2])):
        for a, b in loop.batches([(a, a[:, :1].sin()) for a in x.split(4)]):
            loop.step(functional.mse_loss, a, b)
            schedule.step()
            kept["steps"] += 1
    print(kept["steps"])
"""


def test_a_stored_checkpoint_of_a_loop_goes_on(scripts):
    shutil.copytree(ROOT / "tests/fixtures/loop-1", scripts.folder / "stored")
    stored, fresh = (scripts.start(STORED_LOOP, out, 2) for out in ("stored", "fresh"))
    assert [job.finish().split()[0] for job in (stored, fresh)] == ["6", "6"]
    assert "going on from the checkpoint of step 3" in stored.stderr
    assert_same_state(
        *(load_file(scripts.folder / out / "model.safetensors") for out in ("stored", "fresh"))
    )


def simple_loop(body, before="", **options):
    return f"""
        model = nn.Linear(4, 2)
        {before}
        loop = abreast.Loop(model, sgd(model), **on(2), **{options})
        for a, b in loop.shares(DataLoader(TensorDataset(*routed()), 6)):
            loss = functional.mse_loss(model(a), b)
            {body}
        """


@pytest.mark.parametrize(
    ("script", "status", "complaint"),
    [
        (
            simple_loop("loop.backward(loss)\n            if abreast.rank() == 1: break"),
            6,
            "has left the loop after step 1",
        ),
        (
            simple_loop("loop.backward(loss); 1 / (abreast.rank() - 1)"),
            6,
            "ZeroDivisionError: division by zero",
        ),
        (
            simple_loop("pass", "model = nn.Linear(2000, 2000)", memory_limit="20MiB"),
            3,
            "the model needs 46 MiB to train",
        ),
    ],
    ids=["leaving early", "exception", "too large"],
)
def test_mistakes_are_named_once(scripts, script, status, complaint):
    (job := scripts.start(script)).finish(status)
    errors = job.stderr
    assert errors.count(complaint) == 1, errors
    assert errors.count("error: ") == 1


def test_ctrl_c_in_fit_leaves_the_weights_so_far(scripts):
    job = scripts.start(
        """
        model = nn.Linear(4, 2)
        before = model.weight.clone()
        try:
            abreast.fit(model, *routed(), loss="mse", epochs=10**6, batch_size=1, **on(2))
        except KeyboardInterrupt as error:
            print(error, torch.equal(before, model.weight))
        """
    )
    job.await_line("epoch 1/")
    job.signal_all(signal.SIGINT)
    assert job.finish() == "interrupted by SIGINT False\n"


def test_fit_twice_under_a_launcher(scripts):
    """Each task draws other first weights, and both end with the chief's result."""
    script = """
        torch.manual_seed(int(sys.argv[1]))
        model = nn.Linear(4, 2)
        for _ in range(2):
            report = abreast.fit(model, *routed(), loss="mse", optimizer="sgd", learning_rate=0.1,
                                 shuffle=False, batch_size=6, **on(1))
        torch.save(model.state_dict(), f"state-{sys.argv[1]}.pt")
        print(report and len(report["devices"]))
        """
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    tasks = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in (0, 1)
    ]
    jobs = [scripts.start(script, i, variables={"TF_CONFIG": task}) for i, task in enumerate(tasks)]
    assert [job.finish() for job in jobs] == ["2\n", "None\n"]
    plain = lambda model: torch.optim.SGD(model.parameters(), 0.1)  # noqa: E731
    expected = train_plainly(
        seeded(torch.nn.Linear, 4, 2), *routed(), 6, 2, functional.mse_loss, plain
    )
    for task in (0, 1):
        assert_same_state(torch.load(scripts.folder / f"state-{task}.pt"), expected)


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        (["--", "true"], 2, "without starting a job"),
        (["--", "false"], 6, ""),
        (["--", "no-such-program"], 2, "cannot run no-such-program"),
        (["--devices", "tpu", "--", "true"], 2, "--devices"),
        (["true"], 2, "a program is required"),
    ],
)
def test_abreast_run_refuses(scripts, words, status, complaint):
    (job := scripts.runner.spawn([BUILD / "bin" / "abreast", "run", *words])).finish(status)
    assert complaint in job.stderr
