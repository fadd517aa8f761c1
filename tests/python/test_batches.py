"""Taking batches apart, and putting them together again."""

import dataclasses
from types import MappingProxyType

import h5py
import numpy as np
import torch

from abreast._loop import batch_shares
from abreast._utils import nested


def test_a_mapping_that_cannot_be_copied_becomes_a_dictionary(tmp_path):
    np.savez(tmp_path / "batch.npz", x=np.arange(4))
    with h5py.File(tmp_path / "batch.h5", "w") as file, np.load(tmp_path / "batch.npz") as arrays:
        file["x"] = np.arange(4)
        for batch in (file, arrays, MappingProxyType({"x": np.arange(4)})):
            assert nested.map_batch(list, batch) == {"x": [0, 1, 2, 3]}


def test_only_a_dataclass_that_holds_tensors_is_cut():
    Box = dataclasses.make_dataclass("Box", ["content"])
    batch = {"size": Box((32, 32)), "x": Box(Box(torch.arange(6)))}
    share = batch_shares.rows_of(batch, slice(0, 3), 6)
    assert share["size"] is batch["size"]
    assert share["x"].content.content.tolist() == [0, 1, 2]
