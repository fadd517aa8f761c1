"""The same job goes on from its folder, and a changed one is refused with the difference."""

import json
import shutil

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn
from torch.utils.data import Dataset

import abreast
from harness import ROOT, random
from modules import on

X, Y = random(16, 4), random(16, 2, seed=1)


class Rows(Dataset):
    def __init__(self, y):
        self.x, self.y, self.cache = X, y, {}

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.cache.setdefault(index, (self.x[index], self.y[index]))


class Net(nn.Linear):
    def __init__(self, gain=1):
        super().__init__(4, 2)
        self.gain, self.made_at = gain, np.random.default_rng().random()  # which nothing reads

    def forward(self, x):
        return self.gain * super().forward(x)


class EditedNet(Net):
    def forward(self, x):
        return self.gain * super().forward(x).tanh()


EditedNet.__name__ = "Net"


def fit_module(out, make=Net, seed=1, y=Y, delta=1.0, rate=0.1, decay=0, frozen=False, **options):
    torch.manual_seed(seed)
    model = make()
    model.bias.requires_grad_(not frozen)
    optimizer = torch.optim.SGD(model.parameters(), rate, weight_decay=decay)
    loss = nn.HuberLoss(delta=delta)
    return abreast.fit(model, Rows(y), loss=loss, optimizer=optimizer, out=out, **on(1), **options)


def test_a_changed_module_job_is_refused(tmp_path):
    fit_module(tmp_path)
    one_label = Y.copy()
    one_label[5, 1] += 1
    for change, difference in [
        ({"seed": 2}, "the first weights"),
        ({"y": one_label}, r"the data\.y"),
        ({"make": lambda: Net(2)}, r"model\.gain is 1 there, and 2 now"),
        ({"make": EditedNet}, r"Net\.forward is code"),
        ({"delta": 0.5}, r"loss\.delta is 1.0 there, and 0.5 now"),
        ({"frozen": True}, r"model\.bias is not given there, and frozen now"),
        ({"decay": 0.1}, "weight_decay is 0 there"),
        ({"rate": 0.2}, r"lr is 0.1 there, and 0.2 now"),
    ]:
        with pytest.raises(abreast.InputError, match=f"holds another run: .*{difference}"):
            fit_module(tmp_path, **change)
    assert fit_module(tmp_path, rate=0.2, epochs=2)["steps"] == 2
    assert fit_module(tmp_path, make=EditedNet, epochs=3, force_resume=True)["steps"] == 3


def fit_keras(out, seed=None, activation="tanh", frozen=False, compiled=("sgd", "mse"), **options):
    if seed is not None:
        keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, activation), layers.Dense(2)])
    model.layers[0].trainable = not frozen
    model.compile(*compiled)
    return abreast.fit(model, X, Y, out=out, **on(1), **options)


def test_a_changed_keras_job_is_refused(tmp_path):
    fit_keras(tmp_path, 1)
    for change, difference in [
        ({"seed": 2}, "the first weights"),
        ({"activation": "relu"}, "activation is 'tanh' there, and 'relu' now"),
        ({"frozen": True}, "trainable is True there"),
        ({"compiled": ("sgd", "mae")}, "the loss is 'mse' there, and 'mae' now"),
        ({"compiled": (keras.optimizers.SGD(momentum=0.5), "mse")}, "momentum is 0.0 there"),
        ({"learning_rate": 0.5}, "--learning-rate is not given there"),
    ]:
        with pytest.raises(abreast.InputError, match=f"holds another run: .*{difference}"):
            fit_keras(tmp_path, **{"seed": 1} | change)
    # As in a notebook: other numbers for the layers, and other draws from the same seed.
    assert len(fit_keras(tmp_path, epochs=2)["history"]) == 2


def test_a_script_with_no_seed_goes_on_unless_it_sets_other_weights(scripts):
    script = """
        model = nn.Linear(4, 2)
        nn.init.constant_(model.bias, float(sys.argv[1]))
        x = torch.arange(32.0).view(8, 4)
        options = {"epochs": int(sys.argv[2]), "out": "run", **on(1)}
        print(abreast.fit(model, x, x[:, :2], loss="mse", **options)["steps"])
        """
    scripts.start(script, 0, 1).finish()
    assert scripts.start(script, 0, 2).finish() == "2\n"
    (other := scripts.start(script, 1, 2)).finish(1)
    assert "the first weights that are not random" in other.stderr


LOOP = """
    import argparse, logging
    abreast.start(out="run", **on(1), force_resume={forces})
    model, (x, y) = nn.Linear(4, 2), routed()
    loop, criterion, weight = abreast.Loop(model, optimizer := sgd(model)), nn.{loss}(), {weight}
    loader = DataLoader(TensorDataset(x, {labels}), 6)
    every, args = {every}, argparse.Namespace(clip={clip}, options=dict(epochs={epochs}, bound=9))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, {gamma})
    def train(period, clip):
        for i, (a, b) in enumerate(loop.shares(loader)):
            optimizer.zero_grad()
            loop.backward(weight * criterion(model({inputs}), b))
            {remark}
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=clip)
            nn.utils.clip_grad_value_(model.parameters(), args.options["bound"])
            if i % period == 0:
                optimizer.step()
    for epoch in loop.epochs(args.options["epochs"]):
        train(every, clip=args.clip)
    print(loop.finish()["steps"])
"""


def test_a_changed_loop_is_refused(scripts):
    def start(**changes):
        usual = {"loss": "MSELoss", "weight": 1, "labels": "y", "inputs": "a", "remark": ""}
        usual |= {"clip": 5, "every": 1, "gamma": 0.5, "epochs": 1, "forces": False}
        return scripts.start(LOOP.format(**usual | changes))

    start().finish()
    (job := start(loss="L1Loss", weight=2, labels="-y")).finish(2)
    for difference in ("criterion is MSELoss there", "weight is 1 there", "a sample of loader"):
        assert difference in job.stderr
    (job := start(inputs="a.tanh()", clip=1, every=2)).finish(2)
    for difference in ("the body of the training loop", "args.clip is 5 there", "every is 1 there"):
        assert difference in job.stderr
    (job := start(gamma=0.1)).finish(2)
    assert "StepLR.gamma is 0.5 there" in job.stderr
    remark = "if i % 2: print(end=''); logging.info(i)  # harmless"
    assert start(epochs=2, remark=remark).finish().split()[0] == "8"
    assert start(epochs=3, weight=2, forces=True).finish().split()[0] == "12"


@pytest.mark.parametrize("kind", ["module", "keras", "loop"])
def test_runs_of_the_first_release_go_on(scripts, kind):
    fixture = ROOT / "tests" / "fixtures" / "scripts-1"
    shutil.copytree(fixture / kind, scripts.folder / "stored")
    jobs = [scripts.start_file(fixture / "train.py", kind, out, 2) for out in ("stored", "fresh")]
    stored, fresh = (json.loads(job.finish().splitlines()[0]) for job in jobs)
    assert "going on from the checkpoint of step 3" in jobs[0].stderr
    for ours, expected in zip(stored, fresh, strict=True):
        assert np.allclose(ours, expected, atol=1e-5)
