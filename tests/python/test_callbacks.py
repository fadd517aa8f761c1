"""What callbacks change is obeyed or refused, and their own state is part of a checkpoint."""

import os
import signal

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

import abreast
from harness import random
from keras_reference import assert_same, twins
from modules import assert_same_state, on, seeded

X, Y = random(48, 6), 3 * random(48, 2, seed=1)
IN_ORDER = {"batch_size": 16, "shuffle": False}


def small(loss="mse"):
    hidden = [layers.Dense(8, "tanh"), layers.Dropout(0.0, name="drop")]
    model = keras.Sequential([keras.Input((6,)), *hidden, layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), loss)
    return model


class Meddler(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.steps = 0
        self.model.weights[1].assign(np.ones(8))

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        self.model.set_weights([w * (1 - 0.01 * self.steps) for w in self.model.get_weights()])

    def on_epoch_end(self, epoch, logs=None):
        optimizer = self.model.optimizer
        optimizer.momentum -= 0.2
        optimizer.learning_rate = 0.5 * optimizer.learning_rate
        optimizer.momentums[0].assign(ops.zeros_like(optimizer.momentums[0]))

    def on_train_end(self, logs=None):
        self.model.weights[3].assign(np.full(2, self.steps))


def test_changes_to_weights_and_the_optimizer_last_through_a_stop(tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if int(self.model.optimizer.iterations) == 4:
                os.kill(os.getpid(), signal.SIGINT)

    def callbacks(name):
        path = str(tmp_path / f"{name}-{{epoch}}.weights.h5")
        return [
            Meddler(),
            keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=4),
        ]

    (first, theirs), ours = twins(small), twins(small)[0]
    options = {"epochs": 4, "out": tmp_path / "run", **IN_ORDER, **on(2)}
    with pytest.raises(KeyboardInterrupt):
        abreast.fit(first, X, Y, callbacks=[*callbacks("ours"), Stop()], **options)
    report = abreast.fit(ours, X, Y, callbacks=callbacks("ours"), **options)
    assert 4 < next(x["step"] for x in report["events"] if x["kind"] == "resumed") < 12
    theirs.fit(X, Y, callbacks=callbacks("theirs"), epochs=4, verbose=0, **IN_ORDER)
    assert_same(ours, theirs)
    assert_same(keras.saving.load_model(tmp_path / "run" / "model.keras"), theirs)
    for epoch in (2, 3, 4):
        ours.load_weights(tmp_path / f"ours-{epoch}.weights.h5")
        theirs.load_weights(tmp_path / f"theirs-{epoch}.weights.h5")
        assert_same(ours, theirs)


def test_a_loss_follows_a_variable_and_an_attribute():
    def make():
        weight = keras.Variable(1.0, trainable=False)

        class Mixed(keras.losses.Loss):
            power = 2

            def call(self, true, given):
                return weight * ops.mean(ops.abs(true - given) ** self.power, -1)

        def anneal(batch, logs):
            weight.assign(weight * 0.8)
            loss.power = 1

        model = small(loss := Mixed())
        callbacks.append([keras.callbacks.LambdaCallback(on_train_batch_end=anneal)])
        return model

    callbacks = []
    ours, theirs = twins(make)
    abreast.fit(ours, X, Y, callbacks=callbacks[0], epochs=2, **IN_ORDER, **on(2))
    theirs.fit(X, Y, callbacks=callbacks[1], epochs=2, verbose=0, **IN_ORDER)
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: setattr(model.layers[1], "rate", 0.5), r"drop\.rate"),
        (lambda model: setattr(model.layers[0], "trainable", False), "whether .*kernel learns"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(change, name):
    model = small()
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: change(model))
    with pytest.raises(abreast.InputError, match=f"a callback changed {name}"):
        abreast.fit(model, X, Y, epochs=2, callbacks=[callback], **on(1))


def test_early_stopping_counts_on_from_a_checkpoint_and_stays_stopped(tmp_path):
    def stopping():
        return [keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)]

    options = {"validation_data": (X, -Y), **IN_ORDER}
    theirs = twins(small)[0]
    history = theirs.fit(X, Y, epochs=9, callbacks=stopping(), verbose=0, **options)
    for epochs in (2, 9, 9):
        ours = twins(small)[0]
        report = abreast.fit(
            ours, X, Y, epochs=epochs, callbacks=stopping(), out=tmp_path, **options, **on(1)
        )
    assert len(report["history"]) == len(history.epoch) < 9
    assert_same(ours, theirs)
    assert_same(keras.saving.load_model(tmp_path / "model.keras"), theirs)


class Tempered(nn.Sequential):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


def test_a_module_its_loss_and_its_optimizer_follow_a_callback():
    def make():
        model = seeded(lambda: Tempered(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2)))
        groups = [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].parameters()}]
        optimizer, loss = torch.optim.SGD(groups, 0.1, momentum=0.9), nn.HuberLoss()

        def change(*_):
            model.temperature += 0.5
            loss.delta /= 2
            model[0].weight.data.clamp_(-0.2, 0.2)
            optimizer.param_groups[0].update(lr=0.2, momentum=0.1)
            optimizer.state[model[2].weight]["momentum_buffer"].zero_()

        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return model, optimizer, loss, change, plateau

    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    alone, optimizer, loss, change, plateau = make()
    for _ in range(3):
        for inputs, labels in zip(x.split(16), y.split(16), strict=True):
            optimizer.zero_grad()
            (last := loss(alone(inputs), labels)).backward()
            optimizer.step()
        change()
        plateau.step(last.item())

    model, own, loss, change, plateau = make()
    callback = keras.callbacks.LambdaCallback(on_epoch_end=change)
    options = {"scheduler_interval": "epoch", "epochs": 3, **IN_ORDER, **on(2)}
    abreast.fit(model, x, y, loss=loss, optimizer=own, callbacks=[callback], **options)
    assert_same_state(model, alone)
    assert own.param_groups[1]["lr"] == optimizer.param_groups[1]["lr"] < 0.1


def test_a_late_nan_leaves_the_best_weights(tmp_path):
    def loss(output, labels):
        return functional.mse_loss(output, labels) * factor[0]

    def poison(epoch, logs):
        factor[0] = 1.0 if epoch < 1 else float("nan")
        best.append(model.weight.detach().clone())

    model, factor, best = nn.Linear(6, 2), [1.0], []
    callback = keras.callbacks.LambdaCallback(on_epoch_end=poison)
    with pytest.raises(abreast.NotFiniteError):
        abreast.fit(
            model,
            X,
            Y,
            loss=loss,
            epochs=5,
            keep_best=True,
            callbacks=[callback],
            out=tmp_path,
            **on(2),
        )
    assert len(best) == 2
    assert torch.equal(model.weight, best[1])
    assert (tmp_path / "model.safetensors").exists()


class Curriculum(Dataset):
    level = 1.0

    def __init__(self):
        self.y, self.transform = Y.copy(), None

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] * self.level, self.y[index]

    def advance(self, *_):
        self.level /= 2
        self.y *= -1


def test_a_data_set_follows_a_callback_and_a_rerun_goes_on_with_it(tmp_path):
    theirs, data = twins(small)[0], Curriculum()
    for _ in range(3):
        theirs.fit(X * data.level, data.y, verbose=0, **IN_ORDER)
        data.advance()
    for epochs in (2, 3):
        ours, data = twins(small)[0], Curriculum()
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=data.advance)]
        abreast.fit(
            ours, data, epochs=epochs, callbacks=callbacks, out=tmp_path, **IN_ORDER, **on(2)
        )
    assert_same(ours, theirs)
    assert data.level == 1 / 8


def test_new_code_from_a_callback_is_refused_by_name():
    model, data = nn.Linear(6, 2), Curriculum()
    for change, name in [
        (lambda *_: setattr(data, "transform", abs), r"data\.transform"),
        (lambda *_: model.bias.register_hook(torch.zeros_like), "the hooks of bias"),
    ]:
        callbacks = [keras.callbacks.LambdaCallback(on_train_begin=change)]
        with pytest.raises(abreast.InputError, match=f"a callback changed {name}"):
            abreast.fit(model, data, loss="mse_loss", callbacks=callbacks, **on(1))
