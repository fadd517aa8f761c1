"""Turns a whole batch into one of sharded tensors, of which each worker holds its own rows."""

import io
import pickle
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from abreast._loop.batch_shares import first_array, has_to, on_device, parts_to_move
from abreast._native import engine
from abreast._utils import nested
from abreast.errors import InputError

SharesOf = Callable[[int], list[int]]
ALIGNMENT = 16
LENGTH = struct.Struct("q")


@dataclass
class ShardedBatch:
    batch: Any
    shares: list[int]
    fingerprint: float = 0  # It is the same in every worker.


def listed_samples(batch: Any, count: int | None) -> int | None:
    """Returns the number of samples in a batch that lists them, as detection models' batches do."""
    parts = list(nested.batch_parts(batch) or [])
    lengths = {len(part) if isinstance(part, list | tuple) else None for part in parts}
    if not parts or len(lengths) > 1 or None in lengths:
        return None
    are_unlike = any(
        isinstance(item, Mapping) or getattr(item, "shape", None) != getattr(part[0], "shape", None)
        for part in parts
        for item in part
    )
    return len(parts[0]) if are_unlike or lengths == {count} else None


@dataclass(frozen=True)
class Layout:
    """Says which axis of each tensor is divided. A wrong choice is slow, but changes no result."""

    shares: list[int]
    axes: tuple[int, ...]  # These are tried in turn.

    @staticmethod
    def of(batch: Any, count: int | None, shares_of: SharesOf) -> "Layout":
        """`count` is the number of samples that were collated, if that is known."""
        if (listed := listed_samples(batch, count)) is not None:
            return Layout(shares_of(listed), ())
        shape = first_array(batch).shape
        is_time_first = shape[0] != count and shape[1:2] == (count,)
        if shape[0] == 0:
            raise InputError("a batch has no samples")
        return Layout(shares_of(shape[is_time_first]), (1, 0) if is_time_first else (0, 1))

    def axis_of(self, value: Any) -> int | None:
        is_dense = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
        if not is_dense or value.requires_grad or engine.is_sharded(value) or sum(self.shares) < 2:
            return None
        sizes = (sum(self.shares),)
        return next((axis for axis in self.axes if value.shape[axis : axis + 1] == sizes), None)

    def rows(self, tensor: Tensor, axis: int, rank: int) -> Tensor:
        return tensor.narrow(axis, sum(self.shares[:rank]), self.shares[rank])


def dense_strides(tensor: Tensor) -> list[int]:
    return list(torch.empty_like(tensor, device="meta").stride())


def moves_itself(batch: Any) -> bool:
    """Returns whether a part has its own to() method, which may leave some tensors on the host."""
    parts = nested.leaves(batch, parts_to_move)
    return any(has_to(part) and not torch.is_tensor(part) for part in parts)


def shard(batch: Any, shares_of: SharesOf, device: torch.device) -> ShardedBatch:
    """Shards a batch of which every worker has all."""
    layout = Layout.of(batch, None, shares_of)
    needs_host = moves_itself(batch)

    def shard_leaf(leaf: Any) -> Any:
        if len(layout.shares) == 1 or (axis := layout.axis_of(leaf)) is None:
            return leaf
        rows = layout.rows(leaf, axis, engine.rank())
        is_placed = needs_host or rows.device == device
        rows = rows.clone() if is_placed else engine.upload(rows)
        return engine.from_rows([rows], [axis], layout.shares, [dense_strides(leaf)])[0]

    fingerprint = engine.fingerprint(nested.as_tensor(first_array(batch)))
    return ShardedBatch(
        on_device(nested.map_batch(shard_leaf, batch), device), layout.shares, fingerprint
    )


@dataclass(frozen=True)
class Piece:
    """Describes the rows of one tensor in a message."""

    shape: list[int]
    dtype: torch.dtype
    axis: int
    strides: list[int]


@dataclass(frozen=True)
class Header:
    shares: list[int]
    pieces: list[Piece]
    pickled: bytes  # This is the batch, with numbers in place of its divided tensors.
    moves_itself: bool
    note: Any


def padded(data: Tensor) -> list[Tensor]:
    return [data, data.new_zeros(-len(data) % ALIGNMENT)]


def pack(batch: Any, layout: Layout, note: Any) -> list[Tensor]:
    """Returns a message for each worker: a header, and then its rows of each tensor."""
    divided: dict[int, tuple[Tensor, int]] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            if (axis := layout.axis_of(value)) is None:
                return None
            divided.setdefault(id(value), (value, axis))
            return list(divided).index(id(value))

    Pickler(file := io.BytesIO()).dump(batch)
    header = Header(layout.shares, [], file.getvalue(), moves_itself(batch), note)
    messages = []
    for rank in range(len(layout.shares)):
        rows = [layout.rows(tensor, axis, rank).cpu() for tensor, axis in divided.values()]
        pieces = [
            Piece(list(own.shape), own.dtype, axis, dense_strides(tensor))
            for own, (tensor, axis) in zip(rows, divided.values(), strict=True)
        ]
        text = pickle.dumps(replace(header, pieces=pieces))
        blocks = padded(
            torch.frombuffer(bytearray(LENGTH.pack(len(text)) + text), dtype=torch.uint8)
        )
        for own in (x for x in rows if x.numel() > 0):
            blocks += padded(
                own.resolve_conj().contiguous().view(-1)[:, None].view(torch.uint8).view(-1)
            )
        messages.append(torch.cat(blocks))
    return messages


def unpack(message: Tensor, device: torch.device) -> tuple[ShardedBatch, Any]:
    (length,) = LENGTH.unpack(message[: LENGTH.size].numpy().data)
    offset = LENGTH.size + length
    header: Header = pickle.loads(message[LENGTH.size : offset].numpy().data)
    if header.pieces and not header.moves_itself:
        message = engine.upload(message)
    rows = []
    for piece in header.pieces:
        offset += -offset % ALIGNMENT
        size = torch.Size(piece.shape).numel() * piece.dtype.itemsize
        rows.append(message[offset : offset + size].view(piece.dtype).view(piece.shape))
        offset += size
    axes, strides = [x.axis for x in header.pieces], [x.strides for x in header.pieces]
    tensors: Sequence[Tensor] = engine.from_rows(rows, axes, header.shares, strides)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Tensor:
            return tensors[number]

    batch = Unpickler(io.BytesIO(header.pickled)).load()
    return ShardedBatch(on_device(batch, device), header.shares), header.note


def scatter(
    batch: Any, count: int | None, note: Any, owner: int, shares_of: SharesOf, device: torch.device
) -> tuple[ShardedBatch, Any]:
    """Shards a batch that only its owner has, and gives every worker the owner's note.

    It is a collective. A batch of None sends the note alone.
    """
    messages = []
    if engine.rank() == owner:
        layout = (
            Layout([0] * engine.size(), ()) if batch is None else Layout.of(batch, count, shares_of)
        )
        messages = pack(batch, layout, note)
    return unpack(engine.scatter(messages, owner), device)
