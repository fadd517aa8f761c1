"""Lets a model that is split across workers return its whole state_dict()."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from abreast._model.weights import Weight, Weights, empty_on_host
from abreast._native import engine
from abreast.errors import UserCodeError

CHUNK = 2**16


def is_held(weight: Weight) -> bool:
    return weight.tensor.shape == weight.shape


def gather_whole(weight: Weight, owner: int) -> Tensor:
    whole = empty_on_host(weight.shape, weight.stored_dtype)
    for index, chunk in enumerate(torch.split(whole.view(-1), CHUNK)):
        local = weight.tensor.detach().view(-1)[index * CHUNK :][: CHUNK * (owner == engine.rank())]
        local = local.to(weight.stored_dtype)
        chunk.copy_(engine.gather(local.cpu())[owner])
    return whole.to(weight.dtype)


@contextmanager
def gathered_state_dict(weights: Weights) -> Iterator[None]:
    """Makes state_dict() gather split weights.

    All workers must enter it. It patches the class, because hooks would be copied and saved with
    the modules.
    """
    held = torch.stack(
        engine.gather(torch.tensor(list(map(is_held, weights.stored)), device="cpu"))
    )
    sharded = {
        (id(owner), key): (weight, int(column.int().argmax()))
        for weight, column in zip(weights.stored, held.T, strict=True)
        if not column.all()
        for owner, key in weight.slots
    }
    save, get_state = nn.Module._save_to_state_dict, nn.Module.__getstate__

    def sharded_in(module: nn.Module) -> dict[str, tuple[Weight, int]]:
        slots = [(id(x), key) for x in (module._parameters, module._buffers) for key in x]
        return {slot[1]: sharded[slot] for slot in slots if slot in sharded}

    def save_whole(module: nn.Module, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        save(module, state, prefix, keep_vars)
        for key, (weight, owner) in sharded_in(module).items():
            try:
                state[prefix + key] = gather_whole(weight, owner)
            except UserCodeError as error:
                raise UserCodeError(
                    f"the model is split, so every worker must call state_dict(): {error.message}",
                    "call it outside any test of abreast.rank(), or after loop.finish()",
                ) from None

    def refuse_copy(module: nn.Module) -> Any:
        if sharded_in(module):
            raise UserCodeError(
                "the model is split, so no worker can copy or pickle it whole",
                "save model.state_dict(), or wait until loop.finish()",
            )
        return get_state(module)  # type: ignore[no-untyped-call]

    with ExitStack() as stack:
        if sharded:
            stack.enter_context(patch.object(nn.Module, "_save_to_state_dict", save_whole))
            stack.enter_context(patch.object(nn.Module, "__getstate__", refuse_copy))
        yield
