"""abreast.fit() and its kin on PyTorch modules, against plain PyTorch."""

import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_model
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import abreast
from abreast._model.weights import Weights
from abreast._torch.meta_init import initial_value
from harness import CORES, assert_close
from modules import (
    Cnn,
    Experts,
    Language,
    assert_same_state,
    images,
    on,
    routed,
    seeded,
    sentences,
    sgd,
    train_plainly,
)

IN_ORDER = {"shuffle": False, "loss": functional.cross_entropy}
TWO_CORES = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


def test_cnn_with_uneven_shares_and_a_second_fit(tmp_path):
    """Of the short batch one worker gets nothing, and the optimizer's momentum carries over."""
    model, (x, y) = seeded(Cnn), images(35)
    expected = train_plainly(model, x, y, 16, epochs=2)
    options = IN_ORDER | {"optimizer": sgd(model), "batch_size": 16}
    report = abreast.fit(model, x, y, **options, **on(2, [15, 1]))
    assert [device["samples"] for device in report["devices"]] == [33, 2]
    report = abreast.fit(
        model,
        x.numpy(),
        y.numpy(),
        out=tmp_path,
        validation_data=(x, y),
        metrics=["accuracy"],
        **options,
        **on(1, None),
    )
    assert_same_state(model, expected)

    outputs = expected.eval()(x).detach()
    scores = report["history"][-1]
    assert scores["val_loss"] == pytest.approx(functional.cross_entropy(outputs, y).item(), 1e-4)
    assert scores["val_accuracy"] == pytest.approx((outputs.argmax(1) == y).float().mean().item())
    load_model(saved := Cnn(), tmp_path / "model.safetensors")
    assert_same_state(saved, expected)


def test_convolutions_with_the_channels_last():
    def make():
        return nn.Sequential(
            nn.Conv2d(3, 32, (3, 2), stride=(2, 1), padding=(2, 1)),
            nn.Tanh(),
            nn.Conv2d(32, 32, 3, padding=1, bias=False),
            nn.Tanh(),
            nn.Conv2d(32, 5, 1),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )

    model, (x, y) = seeded(make), images(16)
    model.register_forward_pre_hook(lambda _, x: x[0].contiguous(memory_format=torch.channels_last))
    expected = train_plainly(model, x, y, 8, optimizer=lambda m: torch.optim.SGD(m.parameters(), 2))
    abreast.fit(model, x, y, optimizer="sgd", learning_rate=2, batch_size=8, **IN_ORDER, **on(2))
    assert_same_state(model, expected)


class Attending(nn.Module):
    """Lengths that end within a vector, and beyond one block of queries."""

    def __init__(self):
        super().__init__()
        self.project, self.head = nn.Linear(7, 3 * 2 * 20), nn.Linear(40, 5)
        self.memory = nn.Parameter(torch.randn(1, 2, 37, 20))

    def forward(self, x):
        attend = nn.functional.scaled_dot_product_attention
        query, key, value = self.project(x).unflatten(2, (3, 2, 20)).permute(2, 0, 3, 1, 4)
        memory = self.memory.expand(len(x), -1, -1, -1)
        y = attend(query, key, value, is_causal=True)
        y = y + attend(y, memory, memory, scale=2.0)
        y = y + attend(y, key[:, :, :9].detach(), value[:, :, :9].detach(), is_causal=True)
        with sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
            probe = memory[:, :, :3].detach().requires_grad_()
            found = attend(probe, key, value, is_causal=True).square().sum()
            (slope,) = torch.autograd.grad(found, probe, create_graph=True)
        return self.head(y.transpose(1, 2).view(len(x), -1, 40).mean(1) + slope.mean(2).flatten(1))


def test_attention_and_its_second_derivative():
    model, x, y = seeded(Attending), torch.randn(8, 150, 7), torch.arange(8) % 5
    expected = train_plainly(model, x, y, 4)
    abreast.fit(model, x, y, optimizer=sgd(model), batch_size=4, **IN_ORDER, **on(2))
    assert_same_state(model, expected)


def test_transformer_with_tied_embeddings_and_padding():
    model, (x, y) = seeded(Language), sentences(21)
    expected = train_plainly(model, x, y, 8)
    data = torch.utils.data.Subset(torch.utils.data.TensorDataset(x, y), range(21))
    abreast.fit(
        model, data, optimizer=sgd(model), batch_size=8, micro_batches=2, **IN_ORDER, **on(2)
    )
    assert_same_state(model, expected)
    assert model.head.weight is model.embedding.weight


@TWO_CORES
def test_placed_modules_are_traced_into_stages():
    first, second = on(2)["devices"]
    with abreast.device(first):
        model, (x, y) = seeded(Language), sentences(16)
        with abreast.device(second.upper()):
            model.blocks[1] = nn.TransformerEncoderLayer(16, 2, 32, dropout=0)
    assert [abreast.device_of(block.linear1) for block in model.blocks] == [first, second]
    assert abreast.device_of(nn.Linear(1, 1)) is None
    expected = train_plainly(model, x, y, 8)
    report = abreast.fit(
        model,
        x,
        y,
        optimizer=sgd(model),
        batch_size=8,
        micro_batches=2,
        validation_data=(x, y),
        **IN_ORDER,
        **on(2, None),
    )
    assert_same_state(model, expected)
    losses = map(functional.cross_entropy, expected.eval()(x).split(8), y.split(8))
    assert report["history"][0]["val_loss"] == pytest.approx(sum(losses).item() / 2, 1e-4)
    ours, theirs = (set(device["layers"]) for device in report["devices"])
    assert {"embedding", "blocks.0.linear1", "head"} <= ours
    assert all(layer.startswith("blocks.1.") for layer in theirs)
    assert "blocks.1.self_attn.out_proj" in theirs


def test_branches_leave_unused_parameters_as_pytorch_does():
    """Momentum and weight decay would move an expert that no sample chose."""
    model, (x, y) = seeded(Experts), routed()
    expected = train_plainly(model, x, y, 6, loss=functional.mse_loss)
    batches = lambda: zip(x.split(6), y.split(6), strict=True)  # noqa: E731
    abreast.fit(model, batches, loss=nn.MSELoss(), optimizer=sgd(model), **on(2))
    assert_same_state(model, expected)


def test_batch_norm_in_a_branch_sees_the_samples_that_take_it():
    model = seeded(
        Experts, lambda: nn.Sequential(nn.Linear(4, 2, bias=False), nn.BatchNorm1d(2, 0.1))
    )
    x, y = routed()
    x[6, 0] = 2  # so that no expert has a single sample
    expected = train_plainly(model, x, y, 12, loss=functional.mse_loss)
    how = {"loss": functional.mse_loss, "optimizer": sgd(model), "batch_size": 12}
    abreast.fit(model, x, y, shuffle=False, **how, **on(2))
    assert_same_state(model, expected)


def test_a_fused_optimizer_on_weights_with_their_channels_last():
    def adam(model):
        return torch.optim.Adam(model.parameters(), eps=1e-3, fused=True)

    model = seeded(lambda: nn.Sequential(nn.Conv2d(3, 5, 9), nn.Flatten()))
    model, (x, y) = model.to(memory_format=torch.channels_last), images(12)
    expected = train_plainly(model, x, y, 6, optimizer=adam)
    how = {"loss": functional.cross_entropy, "batch_size": 6, "shuffle": False}
    abreast.fit(model, x, y, optimizer=adam(model), **how, **on(2))
    assert_same_state(model, expected)


def test_recurrent_layers_and_names():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(3, 9, 2, bidirectional=True, batch_first=True)
            self.time_major = nn.GRU(18, 7, bias=False)
            self.lstm = nn.LSTM(7, 5)

        def forward(self, x):
            x, last = self.gru(x)
            return self.lstm(self.time_major(x.transpose(0, 1))[0])[0][-1] + last.mean(0)[:, :5]

    model, x, y = seeded(Recurrent), torch.randn(20, 6, 3), torch.randint(5, (20,))
    expected = train_plainly(
        model, x, y, 10, optimizer=lambda m: torch.optim.SGD(m.parameters(), 2)
    )
    names = {"loss": "sparse_categorical_crossentropy", "optimizer": "sgd", "learning_rate": 2}
    abreast.fit(model, x, y, batch_size=10, shuffle=False, **names, **on(2))
    assert_same_state(model, expected)
    assert_close(abreast.predict(model, x, **on(2)), expected(x).detach())


@TWO_CORES
def test_gpt2_from_the_meta_device_under_a_limit_that_no_device_meets():
    import transformers

    sizes = {"n_layer": 6, "n_embd": 256, "n_head": 4, "vocab_size": 500, "n_positions": 16}
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
    config = transformers.GPT2Config(**sizes, **no_dropout, use_cache=False)
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(config)
    # A tensor's initial value depends only on the seed and its name.
    plain = transformers.GPT2LMHeadModel(config)
    for weight in Weights(model).stored:
        plain.get_parameter(weight.name).data = initial_value(model, weight, seed=0, init=None)
    tokens = torch.arange(16).repeat(24, 1) + seeded(torch.randint, 10, (24, 1))
    weight_bytes = 4 * sum(weight.numel() for weight in model.parameters())
    limit = 3 * weight_bytes  # of the 4 that weights, gradients and Adam's state take

    def adamw(module):
        """The default epsilon would turn the rounding in a gradient of 0 into a full update."""
        return torch.optim.AdamW(module.parameters(), eps=1e-4)

    report = abreast.fit(
        model,
        {"input_ids": tokens, "labels": tokens},
        optimizer=adamw(model),
        shuffle=False,
        batch_size=4,
        epochs=3,
        memory_limit=limit,
        **on(2, None),
    )
    for device in report["devices"]:
        assert 0 < device["weight_bytes"] < 0.7 * weight_bytes
        assert device["peak_memory_bytes"] <= limit
    losses = [epoch["loss"] for epoch in report["history"]]
    assert losses[-1] < losses[0] / 2
    assert model.eval()(input_ids=tokens, labels=tokens).loss < losses[-2]

    optimizer, expected_losses = adamw(plain), []
    for batch in tokens.split(4) * 3:
        optimizer.zero_grad()
        (loss := plain(input_ids=batch, labels=batch).loss).backward()
        optimizer.step()
        expected_losses.append(loss.item())
    assert_close(losses, np.reshape(expected_losses, (3, -1)).mean(1))
    assert_same_state(model, plain, floor=1e-4)  # Adam magnifies the rounding in small gradients.


@TWO_CORES
def test_a_model_that_cannot_be_traced_says_why_it_cannot_be_placed():
    first, second = on(2)["devices"]
    place = {"experts.0": first, "experts.1": second}
    with pytest.raises(
        abreast.InputError, match=r"(?s)cannot be split.*data-dependent.*torch\.where"
    ):
        abreast.fit(Experts(), *routed(), loss="mse", optimizer="sgd", place=place, **on(2, None))


def test_an_exception_shows_its_traceback_once_with_the_device(capfd):
    def failing_loss(output, labels):
        raise ZeroDivisionError("on purpose")

    with pytest.raises(abreast.UserCodeError) as caught:
        abreast.fit(nn.Linear(4, 2), *routed(), loss=failing_loss, **on(2))
    assert str(caught.value).startswith("cpu:")
    assert "in failing_loss" in str(caught.value)
    assert (str(caught.value) + capfd.readouterr().err).count("ZeroDivisionError: on purpose") == 1


def test_callbacks_on_a_module_and_augmentation_that_follows_the_sample():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return torch.randn(4) + np.random.rand(), np.float32([index % 2])

    class Halve:
        def __init__(self):
            self.seen = []

        def on_epoch_end(self, epoch, logs):
            self.seen.append(self.model.weight.detach().clone())
            self.model.optimizer.learning_rate = 0 if epoch == 1 else 0.05
            self.model.stop_training = epoch == 2

    results = []
    for workers in (1, 2):
        model, halve = seeded(nn.Linear, 4, 1), Halve()
        report = abreast.fit(
            model,
            Noisy(),
            loss="mse",
            optimizer="sgd",
            epochs=9,
            batch_size=6,
            callbacks=[halve],
            **on(workers),
        )
        first, second, third = halve.seen
        assert report["steps"] == 6
        assert not torch.equal(first, second)
        assert torch.equal(second, third)
        results.append(model)
    assert_same_state(*results)


def test_a_parametrized_squeezed_model_under_a_sum_of_sums():
    class Squeezed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 1))

        def forward(self, x):
            return self.layer(x).squeeze(), self.layer.bias.abs().sum()

    def loss(outputs, labels):
        errors = functional.mse_loss(outputs[0], labels, reduction="sum")
        return errors + 0.1 * torch.sum((outputs[0] * outputs[1]) ** 2)

    model, (x, y) = seeded(Squeezed), routed()
    expected = train_plainly(model, x, y[:, 0], 4, loss=loss)
    options = {"batch_size": 4, "shuffle": False} | on(2, [3, 1])
    abreast.fit(model, x, y[:, 0], loss=loss, optimizer=sgd(model), **options)
    assert_same_state(model, expected)


def test_a_loss_that_reads_a_parameter_of_another_stage_is_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    options = on(2, None)
    place = dict(zip("01", options["devices"], strict=True))
    with pytest.raises(abreast.UserCodeError, match=r"reads the parameter 0\.weight"):
        abreast.fit(
            model,
            *routed(),
            loss=lambda a, b: (a - b).mean() + model[0].weight.norm(),
            place=place,
            **options,
        )


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"epoch": 2}, "did you mean --epochs"),
        ({"batch_size": 0}, "--batch-size: expected a whole number"),
        ({"y": torch.zeros(5, 2)}, "their lengths must match"),
        ({"x": iter([]), "y": None}, "give a function that makes it"),
        ({"x": lambda: [], "y": None, "shuffle": True}, "cannot reorder"),
        ({"validation_steps": 3}, "needs data to validate on"),
        ({"save_format": "h5"}, "for Keras models"),
        ({"optimizer": torch.optim.SGD([nn.Parameter(torch.ones(1))], 1)}, "not the model's"),
        ({"loss": lambda *_, lock=threading.Lock(): 0}, "cannot be serialised"),  # noqa: B008
        ({"model": nn.DataParallel(nn.Linear(4, 2))}, "wrapped in DataParallel"),
        ({"callbacks": [type("ModelCheckpoint", (), {})()]}, "only Keras models"),
        ({"model": print}, "neither a Keras model"),
    ],
)
def test_refusals(change, complaint):
    x, y = routed()
    with pytest.raises(abreast.InputError, match=complaint):
        abreast.fit(**{"model": nn.Linear(4, 2), "x": x, "y": y, "loss": "mse"} | on(1) | change)
