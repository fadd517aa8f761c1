"""Converts a module's outputs to and from tensors with the batch as their first axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from abreast._native import engine
from abreast.errors import InputError


@dataclass(frozen=True)
class Layout:
    axis: int | None  # This is the batch axis, or None for a value of the whole batch.
    is_folded: bool = False  # Each sample has several rows along that axis.
    rank: int = 0

    @staticmethod
    def of(two: Tensor, three: Tensor) -> "Layout":
        """Infers the layout from an output for two samples and one for three."""
        for axis, sizes in enumerate(zip(two.shape, three.shape, strict=True)):
            if sizes[0] * 3 == sizes[1] * 2 != 0:
                return Layout(axis, sizes[0] != 2, two.dim())
        return Layout(None)

    def to_engine(self, tensor: Tensor, samples: int) -> Tensor:
        if self.axis is None:
            return tensor.expand(samples, *tensor.shape)
        # squeeze() has removed the batch axis too.
        if samples == 1 and tensor.dim() == self.rank - 1:
            tensor = tensor.unsqueeze(self.axis)
        tensor = tensor.movedim(self.axis, 0) if self.axis else tensor
        return tensor.reshape(samples, -1, *tensor.shape[1:]) if self.is_folded else tensor

    def from_engine(self, tensor: Tensor) -> Tensor:
        if self.axis is None:
            # A mean of equal rows needs no row from another device.
            is_summable = tensor.is_floating_point() and engine.is_sharded(tensor)
            return tensor.mean(0) if is_summable else tensor[0]
        tensor = tensor.flatten(0, 1) if self.is_folded else tensor
        return tensor.movedim(0, self.axis) if self.axis else tensor


def tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)]


class Outputs:
    """Flattens a module's outputs.

    Non-tensors, such as an attention cache, do not reach the loss.
    """

    def __init__(self, two: Any, three: Any) -> None:
        found, self.nesting = pytree.tree_flatten(two)
        self.is_tensor = [isinstance(leaf, Tensor) for leaf in found]
        self.layouts = list(map(Layout.of, tensors_in(two), tensors_in(three)))
        if not self.layouts:
            raise InputError(f"the model must return tensors, not {two!r:.60}")
        self.names = [f"output_{index}" for index in range(len(self.layouts))]
        if isinstance(two, Mapping):
            keys = [str(key) for key, value in two.items() if isinstance(value, Tensor)]
            self.names = keys if len(keys) == len(self.names) else self.names

    def flatten(self, output: Any, samples: int) -> list[Tensor]:
        found = [output] if isinstance(output, Tensor) else tensors_in(output)
        if len(found) != len(self.layouts):
            raise InputError(
                f"the model returned {len(found)} tensors, where it had returned "
                f"{len(self.layouts)}",
                "it must return the same in training and in evaluation",
            )
        return [layout.to_engine(t, samples) for layout, t in zip(self.layouts, found, strict=True)]

    def nest(self, tensors: Sequence[Tensor]) -> Any:
        values = map(Layout.from_engine, self.layouts, tensors)
        found = [next(values) if is_tensor else None for is_tensor in self.is_tensor]
        return pytree.tree_unflatten(found, self.nesting)
