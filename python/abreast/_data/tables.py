"""Adapts the data of pandas and Hugging Face `datasets`, and streams of samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from abreast._utils.packages import package_of
from abreast.errors import InputError


def is_from(value: Any, package: str) -> bool:
    return any(package_of(kind) == package for kind in type(value).__mro__)


def is_hugging_face(value: Any) -> bool:
    """Many projects have a package of their own that is called `datasets`."""
    return is_from(value, "datasets") and hasattr(value, "with_format")


def save_tables(options: dict[str, Any], folder: Path) -> None:
    """Replaces frames with CSV files, in which every number is exact."""
    for name in ("data", "val_data"):
        table = options.get(name)
        if table is None or not is_from(table, "pandas"):
            continue
        if not options.setdefault("header", True):
            raise InputError("a frame has names for its columns")
        options[name] = folder / f"{name}.csv"
        flags = dict.fromkeys(table.select_dtypes(bool), int)
        table.astype(flags).to_csv(options[name], index=False)


@dataclass
class Columns:
    """Takes the label from a row. A single column that remains is the input."""

    label: str | None

    def __call__(self, row: dict[str, Any]) -> Any:
        if self.label is None:
            return row
        if self.label not in row:
            raise InputError(f"the data has no column '{self.label}', but has {list(row)}")
        inputs = {name: value for name, value in row.items() if name != self.label}
        return next(iter(inputs.values())) if len(inputs) == 1 else inputs, row[self.label]

    def collate(self, rows: list[dict[str, Any]]) -> Any:
        return default_collate(list(map(self, rows)))


class Rows(torch.utils.data.Dataset[Any]):
    def __init__(self, table: Any, columns: Columns) -> None:
        self.table = table
        self.columns = columns

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Any:
        return self.columns(self.table[index])


def as_source(source: Any, label: str | None, batch_size: int | None) -> Any:
    """Returns a map-style data set of tensors, or an iterable of batches."""
    collate = default_collate
    if is_hugging_face(source):
        if isinstance(source, dict):
            raise InputError(f"the data has the splits {list(source)}", "give one of them")
        if not getattr(source, "format", {}).get("type"):  # Otherwise its rows hold lists.
            source = source.with_format("torch")
        if not isinstance(source, IterableDataset):
            return Rows(source, Columns(label))
        collate = Columns(label).collate
    if not isinstance(source, IterableDataset):
        return source
    if batch_size is None:
        raise InputError(
            "an IterableDataset may yield samples or batches",
            "give batch_size= for samples, or DataLoader(data, batch_size=None) for batches",
        )
    return DataLoader(source, batch_size, collate_fn=collate)
