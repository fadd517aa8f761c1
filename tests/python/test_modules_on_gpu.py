"""PyTorch modules and custom loops on one card, against plain PyTorch on the CPU."""

import pytest
import torch
from torch.nn import functional

import abreast
from harness import CORES, assert_close
from modules import Cnn, Language, assert_same_state, images, seeded, sentences, sgd, train_plainly

pytestmark = pytest.mark.gpu

CPU = f"cpu:{CORES[0]}"
IN_ORDER = {"shuffle": False, "loss": functional.cross_entropy}
SHARED = {"devices": ["gpu:0", "gpu:0"], "shares": [5, 3], "transport": "gloo"}
WAYS = {
    "alone": {"devices": ["gpu:0"]},
    "shared": SHARED,
    "with-a-cpu": {"devices": ["gpu:0", CPU], "shares": [5, 3]},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("make", "data"), [(Cnn, images), (Language, sentences)])
def test_fit(make, data, way):
    model, (x, y) = seeded(make), data(20)
    expected = train_plainly(model, x, y, 8)
    abreast.fit(model, x, y, optimizer=sgd(model), batch_size=8, **IN_ORDER, **WAYS[way])
    assert_same_state(model, expected)


def test_a_traced_module_over_a_gpu_and_a_cpu():
    model, (x, y) = seeded(Cnn), images(16)
    expected = train_plainly(model, x, y, 8)
    options = {"devices": ["gpu:0", CPU], "place": {"features": "gpu:0", "head": CPU}}
    abreast.fit(
        model, x, y, optimizer=sgd(model), batch_size=8, micro_batches=1, **IN_ORDER, **options
    )
    assert_same_state(model, expected)
    assert_close(abreast.predict(model, x, devices=["gpu:0"]), expected.eval()(x).detach())


FREE_FORM = """
    for inputs, labels in loop.shares(loader):
        optimizer.zero_grad()
        loop.backward(functional.cross_entropy(model(inputs), labels))
        optimizer.step()
"""
STEP_CALL = """
    for inputs, labels in loop.batches(loader):
        loop.step(functional.cross_entropy, inputs, labels)
"""


@pytest.mark.parametrize("steps", [FREE_FORM, STEP_CALL], ids=["free-form", "step-call"])
def test_custom_loops(scripts, steps):
    scripts.start(f"""
    model, (x, y) = seeded(Cnn), images(20)
    optimizer, loader = sgd(model), DataLoader(TensorDataset(x, y), 8)
    loop = abreast.Loop(model, optimizer, **{SHARED})
    {steps}
    loop.finish()
    torch.save(model.state_dict(), "state.pt")
    """).finish()
    expected = train_plainly(seeded(Cnn), *images(20), 8)
    assert_same_state(torch.load(scripts.folder / "state.pt", "cpu"), expected)
