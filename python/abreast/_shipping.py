"""Takes a job's Python objects to its workers.

Arrays go beside the pickle, into one file that all workers map. So each has in memory only those
pages that it reads.
"""

import mmap
import pickle
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

from abreast.errors import InputError

ALIGNMENT = 64
LEAST_ARRAY_BYTES = 2**16


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], arrays: IO[bytes]) -> None:
        super().__init__(file)
        self.arrays = arrays
        self.known: dict[int, tuple[Any, Any]] = {}  # which keeps each alive, and so its id its own

    def write(self, array: np.ndarray) -> int:
        self.arrays.write(bytes(ALIGNMENT - self.arrays.tell() % ALIGNMENT))
        offset = self.arrays.tell()
        array.tofile(self.arrays)
        return offset

    def describe(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject or value.nbytes < LEAST_ARRAY_BYTES:
                return None
            return self.write(value), value.dtype, value.shape
        if value.is_meta or value.layout != torch.strided or value.numel() == 0:
            return None
        raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        kind = type(value), value.requires_grad, value.is_cuda
        return self.write(raw), value.dtype, tuple(value.shape), *kind

    def reducer_override(self, value: Any) -> Any:
        # pickle could not name such a module's class, so PyTorch forbids it; cloudpickle can.
        if isinstance(value, torch.nn.Module) and is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in (np.ndarray, np.memmap, torch.Tensor, torch.nn.Parameter):
            return None
        if id(value) not in self.known:
            self.known[id(value)] = value, self.describe(value)
        return self.known[id(value)][1]


class Unpacker(pickle.Unpickler):
    def __init__(self, file: IO[bytes], arrays: mmap.mmap) -> None:
        super().__init__(file)
        self.arrays = arrays
        self.known: dict[int, Any] = {}

    def build(self, offset: int, dtype: Any, shape: tuple[int, ...], *kind: Any) -> Any:
        count = int(np.prod(shape))
        if not kind:
            return np.frombuffer(self.arrays, dtype, count, offset).reshape(shape)
        tensor = torch.frombuffer(self.arrays, dtype=dtype, count=count, offset=offset).view(shape)
        if kind[0] is torch.nn.Parameter:
            return torch.nn.Parameter(tensor, requires_grad=kind[1])
        return tensor

    def persistent_load(self, description: Any) -> Any:
        if description[0] not in self.known:
            self.known[description[0]] = self.build(*description)
        return self.known[description[0]]


def pack(value: Any, folder: Path) -> None:
    with (folder / "job").open("wb") as file, (folder / "arrays").open("wb") as arrays:
        arrays.write(bytes(1))  # an empty file cannot be mapped
        try:
            Packer(file, arrays).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"the model, data, loss and optimizer must go to the workers, but: {error}",
                "open files, locks and tf.data pipelines cannot be serialised. Make them inside "
                "a function, and give that; or use abreast.Loop, which serialises nothing",
            ) from error


def unpack(folder: Path) -> Any:
    with (folder / "job").open("rb") as file, (folder / "arrays").open("rb") as arrays:
        return Unpacker(file, mmap.mmap(arrays.fileno(), 0, access=mmap.ACCESS_COPY)).load()
