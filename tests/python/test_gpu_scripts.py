"""What scripts for one GPU do, on several."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from harness import assert_close
from modules import Language, assert_same_state, routed, seeded, sentences, train_plainly
from scripts import Scripts


def run(gpus, script, *arguments):
    """Returns what it printed. It has `CARDS`, the options for two workers."""
    cards = gpus.devices(2) | {"shares": [2, 1], "out": "run"}
    return Scripts(gpus).start(f"\n    CARDS = {cards}{script}", *arguments).finish()


def trained(gpus):
    return load_file(gpus.folder / "run" / "model.safetensors")


def test_fit_takes_every_tensor_on_a_card_to_the_workers_own(gpus):
    run(
        gpus,
        """
    import numpy
    device = torch.device("cuda:0")

    class Scaled(nn.Linear):
        def forward(self, x):
            shift = torch.ones(4, device=self.device) + torch.ones(4).cuda() + self.nothing.sum()
            return super().forward(x * self.scale + shift)

    model, teacher = seeded(Scaled, 4, 2).to(device), nn.Linear(2, 2).requires_grad_(False).cuda()
    model.device, model.scale = device, torch.arange(4.0, device="cuda")
    model.nothing, mask = torch.empty(0).cuda(), torch.tensor([1.0, 3.0]).to("cuda")
    model.register_buffer("mask", mask)
    model.no_rows = torch.from_numpy(numpy.array([]))
    data = TensorDataset(*(tensor.cuda() for tensor in routed()))
    abreast.fit(model, data, optimizer=sgd(model), batch_size=6, shuffle=False, **CARDS,
                loss=lambda output, y: functional.mse_loss(teacher(output) * mask, y))
    """,
    )
    model, teacher, (x, y) = seeded(nn.Linear, 4, 2), nn.Linear(2, 2), routed()

    def loss(output, y):
        return functional.mse_loss(teacher(output) * torch.tensor([1.0, 3.0]), y)

    expected = train_plainly(model, x * torch.arange(4.0) + 2, y, 6, loss=loss)
    expected.register_buffer("mask", torch.tensor([1.0, 3.0]))
    assert_same_state(trained(gpus), expected)


def test_a_loop_has_its_own_card_under_every_name_and_its_supervisor_none(emulated):
    """That holds in other threads, and before abreast is imported."""
    (script := emulated.path(".py")).write_text("""
import os, threading, torch
early = torch.ones(4).to("cuda:0")
import abreast
from modules import routed, seeded, sgd
torch.cuda.set_device(0)
model = seeded(torch.nn.Linear, 4, 2).to(torch.device("cuda", 0))
optimizer = sgd(model)
loop = abreast.Loop(model, optimizer, devices="gpu:2,gpu:1", shares="even", out="run")
made = []
(thread := threading.Thread(target=lambda: made.append(torch.ones(4).cuda()))).start()
thread.join()
for x, y in loop.shares(list(zip(*(tensor.split(6) for tensor in routed())))):
    optimizer.zero_grad()
    loop.backward(torch.nn.functional.mse_loss(model(x.to("cuda:0") * early * made[0]), y.cuda()))
    optimizer.step()
print(os.popen("abreast doctor --no-links").read())
""")
    scripts = Scripts(emulated)
    emulated.variables["PATH"] = f"{emulated.program.parent}:/usr/bin:/bin"
    printed = scripts.start_file(script).finish()
    assert [f"gpu:{i} has other users" in printed for i in range(4)] == [False, True, True, False]
    expected = train_plainly(seeded(nn.Linear, 4, 2), *routed(), 6, loss=functional.mse_loss)
    assert_same_state(trained(emulated), expected)


CHOOSES_CARDS = """
import os, sys, torch
os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
if sys.argv[1:]:
    torch.ones(1).cuda()
import abreast
model = torch.nn.Linear(4, 1)
loop = abreast.Loop(model, torch.optim.SGD(model.parameters()), shares="even")
with open("cards", "a") as file:
    print(torch.cuda.get_device_properties(0).uuid, file=file)
for x in loop.shares([torch.ones(6, 4)]):
    loop.backward(model(x).mean())
"""


def test_a_script_that_chooses_its_cards_has_a_worker_on_each(emulated):
    (script := emulated.path(".py")).write_text(CHOOSES_CARDS)
    Scripts(emulated).start_file(script).finish()
    assert len(set((emulated.folder / "cards").read_text().split())) == 2
    (job := Scripts(emulated).start_file(script, "too early")).finish(2)
    assert "uses CUDA before it imports abreast" in job.stderr


BATCHES = """
    import collections, dataclasses
    from torch.nn.utils import rnn

    class Entries(collections.UserDict):
        x = property(lambda self: self["x"])
        y = property(lambda self: self["y"])

    @dataclasses.dataclass(frozen=True)
    class Record:
        x: torch.Tensor
        y: torch.Tensor

    class Plain:
        def __init__(self, x, y):
            self.x, self.y = x, y

    class Packed(Plain):
        def to(self, device):
            self.x, self.y = self.x.to(device), self.y.to(device)

    Pair = collections.namedtuple("Pair", "x y")
    model, (x, y) = seeded(nn.Linear, 4, 2), routed()
    optimizer = sgd(model)
"""


def test_batches_keep_their_class(gpus):
    run(
        gpus,
        BATCHES
        + """
    def collate(samples):
        batch = Packed(*map(torch.stack, zip(*samples)))
        batch.lengths = torch.ones(len(samples))
        return batch

    kinds = [lambda x, y: Entries(x=x, y=y), Record, Plain, Pair]
    whole = [kind(a, b) for kind, a, b in zip(kinds, x.split(6), y.split(6))]
    loop = abreast.Loop(model, optimizer, **CARDS)
    for batches in (whole, DataLoader(TensorDataset(x, y), 6, collate_fn=collate, num_workers=1)):
        for batch in loop.shares(batches):
            assert len(batch.x) == 6 and batch.x.is_cuda
            assert not isinstance(batch, Packed) or batch.lengths.is_cpu
            optimizer.zero_grad()
            loop.backward(functional.mse_loss(model(batch.x), batch.y))
            optimizer.step()
    assert all(len(batch.x) == 6 and batch.x.is_cpu for batch in whole)
    """,
    )
    expected = train_plainly(seeded(nn.Linear, 4, 2), *routed(), 6, 2, functional.mse_loss)
    assert_same_state(trained(gpus), expected)


def test_the_step_call_takes_a_batch_of_its_own_class_and_validates_first(gpus):
    script = """
    model.forward = lambda batch: nn.Linear.forward(model, batch.x)
    loop = abreast.Loop(model, optimizer, **CARDS)
    print(loop.predict(Record(x, y)).sum().item())
    for epoch in loop.epochs(int(sys.argv[1])):
        for a, b in loop.batches(list(zip(x.split(6), y.split(6)))):
            loop.step(functional.mse_loss, Record(a, b), b)
    """
    model = seeded(nn.Linear, 4, 2)
    printed = run(gpus, BATCHES + script, 1)
    assert_close(float(printed.split()[0]), model(routed()[0]).sum().item())
    run(gpus, BATCHES + script, 2)
    assert_same_state(trained(gpus), train_plainly(model, *routed(), 6, 2, functional.mse_loss))


def test_validating_first_and_drawing_on_the_card(gpus):
    """The script never moves its model, and every worker must draw the same order."""
    printed = run(
        gpus,
        """
    model, (x, y) = seeded(nn.Linear, 4, 2), routed()
    loop = abreast.Loop(model, optimizer := sgd(model), **CARDS)
    parts = [model(a).sum().item() for a, in loop.shares([(x,)], training=False)]
    print(abreast.all_reduce(sum(parts)), model(x.to(loop.device)).sum().item())
    for epoch in loop.epochs(3):
        order = torch.randperm(24, device="cuda")
        for a, b in loop.shares([(x.cuda()[order], y.cuda()[order])]):
            optimizer.zero_grad()
            loop.backward(functional.mse_loss(model(a), b) + 0 * torch.rand((), device="cuda"))
            optimizer.step()
    """,
    )
    model = seeded(nn.Linear, 4, 2)
    assert_close(list(map(float, printed.split()[:2])), [model(routed()[0]).sum().item()] * 2)
    assert_same_state(trained(gpus), train_plainly(model, *routed(), 24, 3, functional.mse_loss))


def test_a_grad_scaler_through_an_overflow_and_a_restart(gpus):
    """The loss is a mean over unlike numbers of tokens, and the scale begins too high."""
    script = """
    model, (x, y) = seeded(Language).cuda(), sentences(6)
    optimizer, scaler = sgd(model), torch.amp.GradScaler(init_scale=2.0**24, backoff_factor=2**-7)
    loop = abreast.Loop(model, optimizer, **CARDS)
    for epoch in loop.epochs(int(sys.argv[1])):
        for a, b in loop.shares([(x, y)] * 2):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = functional.cross_entropy(model(a), b)
            whole = loop.backward(scaler.scale(loss))
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    print(scaler.get_scale(), whole)
    """
    model, (x, y) = seeded(Language), sentences(6)
    first_loss = functional.cross_entropy(model(x), y).item()
    scale, loss = map(float, run(gpus, script, 1).split()[:2])
    assert (scale, loss) == (2**10, pytest.approx(first_loss, 2e-3))
    assert float(run(gpus, script, 2).split()[0]) == 2**10
    history = json.loads((gpus.folder / "run" / "report.json").read_text())["history"]
    assert history[0]["loss"] == pytest.approx(first_loss, 2e-3)
    expected, ours = train_plainly(model, x, y, 6, 2).state_dict(), trained(gpus)
    for name, first in model.named_parameters():
        assert_close(
            ours[name] - first.detach(),
            expected[name] - first.detach(),
            name,
            tolerance=0.02,
            floor=0.02,
        )


def test_a_grad_scaler_skips_a_loss_that_overflows(gpus):
    printed = run(
        gpus,
        """
    model, (x, y) = seeded(nn.Linear, 4, 2).cuda(), routed()
    optimizer, scaler = sgd(model), torch.amp.GradScaler(init_scale=4.0)
    loop = abreast.Loop(model, optimizer, **CARDS)
    for a, b in loop.shares([(x * 1e6, y), (x, y)]):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = functional.mse_loss(model(a), b)
        loop.backward(scaler.scale(loss))
        scaler.step(optimizer)
        scaler.update()
    print(scaler.get_scale(), loop.finish()["history"][0]["loss"])
    """,
    )
    model, (x, y) = seeded(nn.Linear, 4, 2), routed()
    loss = pytest.approx(functional.mse_loss(model(x), y).item(), 2e-3)
    assert list(map(float, printed.split()[:2])) == [2, loss]


@pytest.mark.parametrize(
    ("before", "complaint"),
    [
        ("torch.autocast('cuda').__enter__()", 'give Loop precision="fp16"'),
        ("scalers = [torch.amp.GradScaler() for _ in 'GD']", "more than one GradScaler"),
    ],
    ids=["float16", "two scalers"],
)
def test_what_a_loop_cannot_do_is_refused_before_its_first_step(gpus, before, complaint):
    job = Scripts(gpus).start(f"""
    model = nn.Linear(4, 2)
    loop = abreast.Loop(model, sgd(model), **{gpus.devices(1)})
    {before}
    for x, y in loop.batches([routed()]):
        print("stepped", loop.step(functional.mse_loss, x, y))
    """)
    assert "stepped" not in job.finish(2)
    assert complaint in job.stderr


def test_a_default_device_packed_sequences_and_an_average_that_is_kept(gpus):
    script = """
    torch.manual_seed(0)
    model, x = nn.GRU(3, 4, batch_first=True), torch.randn(6, 5, 3)
    lengths = torch.arange(6) % 5 + 1
    optimizer = sgd(model)

    def loss(x, lengths):
        return model(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1].mean()

    twin = copy.deepcopy(model)
    if sys.argv[1] == "plain":
        for _ in range(2):
            optimizer.zero_grad()
            loss(x, lengths).backward()
            optimizer.step()
            twin.bias_hh_l0.data.lerp_(model.bias_hh_l0, 0.5)
        sys.exit(print(*twin.bias_hh_l0.tolist()))
    torch.set_default_device("cuda")
    kept = {"average": twin.bias_hh_l0.detach().cuda()}
    loop = abreast.Loop(model, optimizer, keep=[kept], **CARDS)
    for epoch in loop.epochs(int(sys.argv[1])):
        for batch in loop.shares(DataLoader(TensorDataset(x, lengths), 6)):
            optimizer.zero_grad()
            loop.backward(loss(*batch))
            optimizer.step()
            kept["average"].lerp_(model.bias_hh_l0.detach(), 0.5)
    print(*kept["average"].tolist())
    """
    expected, _, ours = (run(gpus, script, how).split()[:12] for how in ("plain", 1, 2))
    assert_close(list(map(float, ours)), list(map(float, expected)))


def test_the_optimizers_state_waits_for_the_plan_and_then_follows_its_weights(gpus):
    """A card may have room for the weights alone. A fused step needs the two laid out alike."""
    run(
        gpus,
        """
    model = seeded(nn.Conv2d, 2, 2, 2).to(memory_format=torch.channels_last)
    x = torch.ones(6, 2, 3, 3)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    model(x).mean().backward()
    optimizer.step()
    loop = abreast.Loop(model, optimizer, **CARDS)
    assert [state["exp_avg"].is_cpu for state in optimizer.state.values()] == [True, True]
    for share in loop.shares([x]):
        optimizer.zero_grad()
        loop.backward(model(share).square().mean())
        optimizer.step()
    """,
    )
    model, x = seeded(nn.Conv2d, 2, 2, 2), torch.ones(6, 2, 3, 3)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    for power in (1, 2):
        optimizer.zero_grad()
        model(x).pow(power).mean().backward()
        optimizer.step()
    assert_same_state(trained(gpus), model)


def test_importing_abreast_keeps_tensorflow_and_jax_from_taking_the_cards(scripts):
    script = (
        'print(*map(os.getenv, ["TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE"]))'
    )
    given = {"XLA_PYTHON_CLIENT_PREALLOCATE": "mine"}
    prefix = ["env", "-u", "TF_FORCE_GPU_ALLOW_GROWTH"]
    assert scripts.start(script, prefix=prefix, variables=given).finish() == "true mine\n"


BACKENDS = """
    def settings():
        cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
        return repr([cudnn.allow_tf32, cudnn.benchmark, cudnn.deterministic,
                     torch.backends.mkldnn.enabled, torch.get_float32_matmul_precision(),
                     cuda.matmul.allow_fp16_reduced_precision_reduction])

    class Telling(nn.Linear):
        def forward(self, x):
            if x.is_cuda:
                with open("seen", "a") as file:
                    print(settings(), file=file)
            return super().forward(x)

    def fit():
        abreast.fit(Telling(4, 2), *routed(), loss="mse_loss", optimizer="sgd", batch_size=6,
                    overwrite=True, **CARDS)
        assert set(open("seen").read().splitlines()) == {settings()}
        os.remove("seen")
        return settings()

    defaults = fit()
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
    torch.backends.mkldnn.enabled = False
    torch.set_float32_matmul_precision("high")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    print(defaults, fit())
"""


def test_the_workers_have_the_scripts_backend_settings(gpus):
    defaults = "[True, False, False, True, 'highest', True]"
    assert run(gpus, BACKENDS) == f"{defaults} [False, True, True, False, 'high', False]\n"
