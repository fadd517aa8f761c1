"""A model that is split over workers still gives its whole state_dict()."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from abreast._native import engine
from abreast._weights import Weight, Weights
from abreast.errors import UserCodeError

CHUNK = 2**16


def is_held(weight: Weight) -> bool:
    return weight.tensor.shape == weight.shape


def gather_whole(weight: Weight, holder: int) -> Tensor:
    """It is in NumPy's memory, which is outside the device's."""
    whole = torch.from_numpy(np.empty(weight.shape, np.float32))
    for index, chunk in enumerate(torch.split(whole.view(-1), CHUNK)):
        own = weight.tensor.detach().view(-1)[index * CHUNK :][: CHUNK * (holder == engine.rank())]
        chunk.copy_(engine.gather(own.cpu())[holder])
    return whole.to(weight.dtype)


@contextmanager
def whole_state(weights: Weights) -> Iterator[None]:
    """All workers enter it. Hooks on the modules would go wherever those are copied or saved."""
    held = torch.stack(
        engine.gather(torch.tensor(list(map(is_held, weights.stored)), device="cpu"))
    )
    apart = {
        (id(holder), key): (weight, int(column.int().argmax()))
        for weight, column in zip(weights.stored, held.T, strict=True)
        if not column.all()
        for holder, key in weight.slots
    }
    save, get_state = nn.Module._save_to_state_dict, nn.Module.__getstate__

    def apart_in(module: nn.Module) -> dict[str, tuple[Weight, int]]:
        slots = [(id(x), key) for x in (module._parameters, module._buffers) for key in x]
        return {slot[1]: apart[slot] for slot in slots if slot in apart}

    def save_whole(module: nn.Module, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        save(module, state, prefix, keep_vars)
        for key, (weight, holder) in apart_in(module).items():
            try:
                state[prefix + key] = gather_whole(weight, holder)
            except UserCodeError as error:
                raise UserCodeError(
                    f"the model is split, so every worker must call state_dict(): {error.message}",
                    "call it outside any test of abreast.rank(), or after loop.finish()",
                ) from None

    def refuse_copy(module: nn.Module) -> Any:
        if apart_in(module):
            raise UserCodeError(
                "the model is split, so no worker can copy or pickle it whole",
                "save model.state_dict(), or wait until loop.finish()",
            )
        return get_state(module)  # type: ignore[no-untyped-call]

    with ExitStack() as stack:
        if apart:
            stack.enter_context(patch.object(nn.Module, "_save_to_state_dict", save_whole))
            stack.enter_context(patch.object(nn.Module, "__getstate__", refuse_copy))
        yield
