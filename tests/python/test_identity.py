"""Which changes to a job make it another run, as told without training."""

from pathlib import Path

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import Dataset

from abreast._state import identity
from abreast._torch.identity import describe_module
from abreast._torch.schedulers import settings_of


class Columns(Dataset):
    def __init__(self, labels):
        self.columns, self.cache = {"inputs": torch.ones(64), "labels": labels}, {}

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.cache.setdefault(f"row {index}", [x[index] for x in self.columns.values()])


def differences(first, second):
    return {name for name in first.keys() | second.keys() if first.get(name) != second.get(name)}


def test_a_data_sets_columns_count_and_its_cache_does_not():
    labels = torch.zeros(64)
    first = identity.describe({"data": (data := Columns(labels))})
    assert len(data[3]) == 2
    assert identity.describe({"data": data}) == first
    labels[5] = 1
    assert differences(first, identity.describe({"data": data})) == {"data.columns"}


def test_a_folder_may_move():
    first, moved, other = (identity.describe({"x": Path(x)}) for x in ("/a/x", "/b/x", "/a/y"))
    assert first == moved != other


def test_the_order_and_signs_of_a_losss_weights_count():
    losses = [nn.CrossEntropyLoss(torch.tensor(x)) for x in ([1.0, 9], [9.0, 1], [-1.0, 9])]
    assert len({identity.describe({"loss": x})["loss.weight"] for x in losses}) == 3


def test_a_layer_in_evaluation_mode_counts():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    first = describe_module(model, {}, is_seeded=False).code
    model[1].eval()
    second = describe_module(model, {}, is_seeded=False).code
    assert differences(first, second) == {"model.1.training"}


def test_a_schedulers_settings_count_and_its_progress_does_not():
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters(), 0.1)
    first = settings_of([scheduler := lr_scheduler.StepLR(optimizer, 1, 0.5)])
    optimizer.step()
    scheduler.step()
    assert settings_of([scheduler]) == first
    other = settings_of([lr_scheduler.StepLR(optimizer, 1, 0.1)])
    assert differences(first, other) == {"StepLR.gamma"}
