"""Runs the user's torch.optim optimizers on the parameters that a worker holds."""

import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import safe_open
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from abreast._model.weights import Weights, copy_to_host
from abreast._native import engine
from abreast._state.serialization import from_bytes, to_bytes
from abreast._utils import rng
from abreast.errors import InputError

NO_PARAMETER = -1
SHARDS = "own/shards/"  # The names of pooled tensors in a checkpoint begin with this.
SCRATCH_COPIES = 2  # Adam makes this many temporaries of the weight that it is updating.


def state_copies(optimizer: Optimizer) -> int:
    """Returns the size of the optimizer's state as a multiple of the weights, from a trial step."""
    trial = copy.copy(optimizer)
    weight = torch.nn.Parameter(torch.ones(32, 32))
    weight.grad = torch.ones(32, 32)
    group = optimizer.param_groups[0] | {"params": [weight]}
    trial.param_groups = [group | {key: False for key in ("fused", "capturable") if key in group}]
    trial.state = defaultdict(dict)
    try:
        trial.step()
    except Exception:  # It creates its state elsewhere. A wrong guess costs at most a second plan.
        return 2
    kept = [value for value in trial.state[weight].values() if isinstance(value, torch.Tensor)]
    return round(sum(value.numel() for value in kept) / weight.numel())


def check_optimizers(optimizers: Sequence[Any], weights: Weights) -> None:
    known = {id(weight.tensor) for weight in weights.stored}
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"{name} is not a torch.optim optimizer")
        if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise InputError(f"{name} is not supported: it needs a closure, or sparse gradients")
        if any(id(p) not in known for group in optimizer.param_groups for p in group["params"]):
            raise InputError(
                f"{name} has a parameter that is not the model's",
                "make the optimizer after the model, and put all that learns in one module",
            )


class Optimizers:
    def __init__(self, optimizers: Sequence[Optimizer], weights: Weights) -> None:
        check_optimizers(optimizers, weights)
        self.optimizers = optimizers
        self.weights = weights.stored
        self.restore_storage = weights.restore_storage
        self.known = [weight.tensor for weight in self.weights]
        self.ids = {id(tensor) for group in self.groups for tensor in group["params"]}
        self.first_rate = self.rate = float(self.groups[0].get("lr") or 0)
        self.first_rates = [group.get("lr", 0) for group in self.groups]
        self.is_short_of_memory: bool | None = None  # It is None until the first step.
        self.after_step: Callable[[], object] = lambda: None
        self.saves_gradients = False  # A loop may be accumulating gradients.
        self.loaded_gradients: dict[int, torch.Tensor] = {}  # These wait on the host.

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The parameter groups. They are not cached, because load_state_dict() replaces them."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @functools.cached_property
    def state_copies(self) -> int:
        return max(map(state_copies, self.optimizers))

    def rebind_parameters(self) -> None:
        """Points the optimizers at the moved parameters, and keeps the state of those held here."""
        moved = {id(old): weight for old, weight in zip(self.known, self.weights, strict=True)}
        for optimizer in self.optimizers:
            states = {moved[id(old)].name: state for old, state in optimizer.state.items()}
            optimizer.state.clear()
            for group in optimizer.param_groups:
                weights = [moved[id(old)] for old in group["params"]]
                group["params"] = [weight.tensor for weight in weights]
                for weight in weights:
                    if weight.name in states and weight.tensor.shape == weight.shape:
                        optimizer.state[weight.tensor] = state_on_device(
                            states[weight.name], weight.tensor, group
                        )
        self.known = [weight.tensor for weight in self.weights]

    def step(
        self, gradients: Sequence[torch.Tensor | None], rate: float, unused: Sequence[int]
    ) -> None:
        if rate != self.rate:
            self.rate = rate
            for group, first in zip(self.groups, self.first_rates, strict=True):
                group["lr"] = first * rate / self.first_rate if self.first_rate else rate
        for tensor, gradient in zip(self.known, gradients, strict=True):
            if gradient is not None:
                tensor.grad = gradient
        for index in unused:
            self.known[index].grad = None
        with self.sparing_memory():
            rng.seed_torch(rng.derive_seed(engine.seed(), "update", engine.steps()))
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()  # A later step() by the user then does nothing.
        self.after_step()
        self.restore_storage()

    def settings(self) -> str:
        """Lists the settings, rounded because some optimizers derive one from the gradients."""
        lines = [
            f"{x.name} is frozen"
            for x in self.weights
            if not (x.is_buffer or x.tensor.requires_grad)
        ]
        for index, group in enumerate(self.groups):
            for key, value in group.items():
                is_number = isinstance(value, float) or (
                    torch.is_tensor(value) and value.dim() == 0
                )
                if is_number or isinstance(value, int | tuple):
                    text = f"{float(value):.5g}" if is_number else str(value)
                    lines.append(f"the {key} of parameter group {index} is {text}")
        return "\n".join(lines)

    def lacks_room_for_foreach(self) -> bool:
        """Returns whether the GPU lacks memory for a foreach update.

        That is PyTorch's default, and takes up to two more copies of the weights. The plan does not
        reserve them, since updating one tensor at a time gives the same result.
        """
        held: int = sum(x.nbytes for group in self.groups for x in group["params"] if x.is_cuda)
        if held == 0:
            return False
        limit: float = torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1]
        return torch.cuda.memory_allocated() + (self.state_copies + 2) * held > 0.9 * limit

    def sparing_memory(self) -> ExitStack:
        """Turns off foreach, if there is no room for it, until the result is closed."""
        if self.is_short_of_memory is None:
            is_pooled = any(map(engine.is_pooled, self.known))
            self.is_short_of_memory = is_pooled or self.lacks_room_for_foreach()
        # This choice is local to the worker, and must not be saved in a checkpoint.
        stack = ExitStack()
        for group in self.groups if self.is_short_of_memory else []:
            if group.get("foreach", 0) is None and not group.get("fused"):
                stack.callback(group.update, foreach=None)
                group["foreach"] = False
        return stack

    def keeping_to_the_plan(self, is_within_step: bool) -> ExitStack:
        """Keeps a script's own calls of the optimizers within the plan's memory, until closed."""
        hooks, during_step = ExitStack(), ExitStack()

        def before_step(*_: Any) -> None:
            during_step.enter_context(self.sparing_memory())

        if is_within_step:
            before_step()
        for optimizer in self.optimizers:
            hooks.enter_context(optimizer.register_step_pre_hook(before_step))
            hooks.enter_context(optimizer.register_step_post_hook(lambda *_: during_step.close()))
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(shard_loaded_state))
        return hooks

    def states_of(self, index: int) -> list[Any]:
        """Returns each optimizer's state for a parameter, and then any gradient."""
        tensor = self.known[index]
        states = [optimizer.state.get(tensor) for optimizer in self.optimizers]
        if self.saves_gradients and (gradient := tensor.grad) is not None:
            states.append({"grad": gradient if engine.is_pooled(gradient) else gradient.clone()})
        return states

    def pooled_state(self, index: int) -> list[torch.Tensor]:
        leaves = filter(torch.is_tensor, pytree.tree_leaves(self.states_of(index)))
        found = list(filter(engine.is_pooled, leaves))
        if not all(engine.covers_storage(x) and x.is_contiguous() for x in found):
            raise InputError(
                f"the optimizer keeps a view of the sharded {self.weights[index].name} as its "
                "state, which cannot be saved"
            )
        return found

    def save(self, index: int, even_if_empty: bool = False) -> bytes:
        """Serializes states_of(), with the names of its pooled tensors in their place."""
        states, numbers = self.states_of(index), itertools.count()

        def named(tensor: torch.Tensor) -> Any:
            is_pooled = engine.is_pooled(tensor)
            return f"{SHARDS}{self.weights[index].name}/{next(numbers)}" if is_pooled else tensor

        states = pytree.tree_map_only(torch.Tensor, named, states)
        return to_bytes(states) if even_if_empty or any(states) else b""

    def load(self, index: int, data: bytes, path: str) -> None:
        def mapped(text: str) -> Any:
            if not text.startswith(SHARDS):
                return text
            with safe_open(path, "pt") as file:
                return file.get_tensor(text)

        tensor, states = self.known[index], from_bytes(data)
        if states[-1] and states[-1].keys() == {"grad"}:
            gradient = states.pop()["grad"]
            on_host = mapped(gradient) if isinstance(gradient, str) else copy_to_host(gradient)
            self.loaded_gradients[index] = on_host
        states = pytree.tree_map_only(str, mapped, states)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.state.pop(tensor, None)
            for group in optimizer.param_groups if state else []:
                if any(other is tensor for other in group["params"]):
                    optimizer.state[tensor] = state_on_device(state, tensor, group)

    def for_engine(
        self,
        gradients: Callable[[], Sequence[torch.Tensor | None]],
        rest: Callable[[], bytes] = bytes,
    ) -> engine.Optimizer:
        is_fused = all(group.get("fused") for group in self.groups)
        return engine.Optimizer(
            self.state_copies,
            0 if is_fused else SCRATCH_COPIES,
            lambda rate, unused: self.step(gradients(), rate, unused),
            lambda index: rest() if index == NO_PARAMETER else self.save(index),
            self.pooled_state,
            lambda index, *stored: None if index == NO_PARAMETER else self.load(index, *stored),
        )


def shard_loaded_state(optimizer: Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
    """Shards a state dict's tensors before load_state_dict() moves them to the device whole."""
    states = dict(stored["state"])
    for group, theirs in zip(optimizer.param_groups, stored["param_groups"], strict=False):
        for weight, key in zip(group["params"], theirs["params"], strict=False):
            if engine.is_pooled(weight) and key in states:
                states[key] = state_on_device(states[key], weight, group)
    return stored | {"state": states}


def state_on_device(
    state: dict[str, Any], weight: torch.Tensor, group: dict[str, Any]
) -> dict[str, Any]:
    """Moves the state to the weight's device, and gives it the weight's layout.

    As in PyTorch, `step` moves only if a kernel reads it.
    """
    stays = () if group.get("fused") or group.get("capturable") else ("step",)

    def moved(value: torch.Tensor) -> torch.Tensor:
        if engine.is_pooled(value):
            return value
        if value.shape == weight.shape:
            return torch.empty_like(weight, dtype=value.dtype).copy_(value)
        return value.to(weight.device, copy=True, memory_format=torch.contiguous_format)

    return {
        key: moved(value) if torch.is_tensor(value) and key not in stays else value
        for key, value in state.items()
    }
