"""Lists a model's tensors by name, with the places where its modules hold them."""

import math
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from abreast._native import engine
from abreast.errors import InputError

Slot = tuple[dict[str, Any], str]
HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}


def is_keras(model: Any) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(model, keras.Operation)


def layers_of(model: Any) -> dict[str, Any]:
    """Returns the leaf modules, and those that directly own tensors."""
    if is_keras(model):
        return {model.name: model}
    return {
        name or type(model).__name__: module
        for name, module in model.named_modules()
        if not module._modules or module._parameters or module._buffers
    }


def empty_on_host(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a tensor in NumPy's memory, which is outside a CPU device's budget."""
    raw = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(raw).view(dtype).view(tuple(shape))


def copy_to_host(tensor: Tensor) -> Tensor:
    return empty_on_host(tensor.shape, tensor.dtype).copy_(tensor.detach())


def extras_of(tensor: Tensor) -> dict[str, Any]:
    """Returns a tensor's hooks and attributes, which a copy of its values lacks."""
    hooks = {name: list((getattr(tensor, name) or {}).values()) for name in HOOKS}
    return vars(tensor) | {name: found for name, found in hooks.items() if found}


def set_extras(tensor: Tensor, extras: Mapping[str, Any]) -> None:
    for name, value in extras.items():
        if name not in HOOKS:
            vars(tensor)[name] = value
        for hook in value if name in HOOKS and tensor.requires_grad else ():
            getattr(tensor, HOOKS[name])(hook)


def restore_storage(name: str, tensor: Tensor, storage: Tensor) -> None:
    """Moves a tensor back into the engine's memory after `tensor.data = ...` has rebound it."""
    if tensor.is_set_to(storage):
        return
    if tensor.shape != storage.shape:
        raise InputError(
            f"{name} was given another shape during training",
            "change that before training, or after it",
        )
    tensor.data = storage.data.copy_(tensor.data)


@dataclass
class Weight:
    name: str
    tensor: Tensor
    slots: list[Slot]
    is_buffer: bool
    is_statistic: bool = False  # The forward pass is known to update it.
    is_persistent: bool = True
    is_replaced: bool = False  # The forward pass replaces it, so the engine does not bind it.
    storage: Tensor | None = None  # This is the engine's memory for it.
    shape: torch.Size = field(init=False)
    dtype: torch.dtype = field(init=False)

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.tensor.shape, self.tensor.dtype

    @property
    def stored_dtype(self) -> torch.dtype:
        """Its type in the engine, which averages a normalisation's count along with the rest."""
        return torch.float32 if self.is_buffer and not self.dtype.is_floating_point else self.dtype

    def put(self, tensor: Tensor) -> None:
        for holder, key in [] if self.is_replaced else self.slots:
            holder[key] = tensor

    @property
    def current(self) -> Tensor:
        """The tensor that its module holds now."""
        holder, key = self.slots[0]
        found: Tensor = holder[key]
        return found

    def move(self, data: Tensor) -> None:
        """Gives it new data.

        A parameter stays the same object if possible, since optimizers refer to it.
        """
        if not isinstance(self.tensor, nn.Parameter):
            self.tensor = data
        elif self.tensor.is_meta:
            old, self.tensor = self.tensor, nn.Parameter(data, self.tensor.requires_grad)
            set_extras(self.tensor, extras_of(old))
        else:
            self.tensor.grad = None
            self.tensor.data = data
        self.put(self.tensor)


class Weights:
    """Lists a model's tensors.

    The engine owns those in `stored`, and numbers them in that order.
    """

    def __init__(self, model: Any) -> None:
        self.stored: list[Weight] = []
        self.constants: list[Weight] = []
        self.recurrent: list[nn.RNNBase] = []
        self.bound_recurrent: set[int] = set()
        self.model = model
        if is_keras(model):
            self.add_variables(model)
        else:
            self.add_tensors(model)

    def add_variables(self, layer: Any) -> None:
        inner = layer._flatten_layers() if hasattr(layer, "weights") else []
        created_trainable = {
            id(variable) for each in inner for variable in each._trainable_variables
        }
        for index, variable in enumerate(getattr(layer, "weights", [])):
            name = f"{variable.name}_{index}"
            if variable.dtype != "float32" or variable.constraint is not None:
                raise InputError(f"{variable.path} must be float32, with no constraint")
            slots = [(vars(variable), "_value")]
            is_state = not variable.trainable and id(variable) not in created_trainable
            self.stored.append(
                Weight(name, variable._value, slots, not variable.trainable, is_state)
            )

    def add_tensors(self, model: nn.Module) -> None:
        known: dict[int, Weight] = {}
        for prefix, module in model.named_modules():
            if isinstance(module, nn.RNNBase):
                self.recurrent.append(module)
            holders: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
            for holder, key in [(each, name) for each in holders for name in each]:
                if (tensor := holder[key]) is None:
                    continue
                if id(tensor) not in known:
                    known[id(tensor)] = self.add(f"{prefix}.{key}".lstrip("."), module, key)
                known[id(tensor)].slots.append((holder, key))

    def add(self, name: str, module: nn.Module, key: str) -> Weight:
        is_buffer = key in module._buffers
        tensor: Any = (module._buffers if is_buffer else module._parameters)[key]
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"{name} has no shape yet", "call the model once first")
        is_norm = isinstance(module, nn.modules.batchnorm._NormBase)
        is_persistent = key not in module._non_persistent_buffers_set
        weight = Weight(name, tensor, [], is_buffer, is_buffer and is_norm, is_persistent)
        is_engines = not is_buffer or is_norm or tensor.dtype == torch.float32
        is_kept = is_engines and tensor.numel() > 0 and is_persistent
        (self.stored if is_kept else self.constants).append(weight)
        return weight

    def ids(self) -> set[int]:
        """Returns the ids of the objects whose memory the engine owns."""
        variables = getattr(self.model, "weights", []) if is_keras(self.model) else []
        return {*map(id, variables), *(id(x.tensor) for x in self.stored if not x.is_replaced)}

    def others(self) -> dict[str, Tensor]:
        """Returns the state_dict() entries that the engine lacks, or holds in another dtype."""
        if is_keras(self.model):
            return {}
        stored = {id(weight.tensor): weight for weight in self.stored if not weight.is_replaced}
        found = {}
        for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            owner, _, key = name.rpartition(".")
            if (weight := stored.get(id(tensor))) is None:
                if key not in self.model.get_submodule(owner)._non_persistent_buffers_set:
                    found[name] = tensor.detach()
            elif weight.dtype != weight.stored_dtype and tensor.shape == weight.shape:
                found[name] = tensor.to(weight.dtype)
        for name, module in self.model.named_modules():
            has_extra = type(module).get_extra_state is not nn.Module.get_extra_state
            if has_extra and isinstance(extra := module.get_extra_state(), Tensor):
                found[f"{name}._extra_state".lstrip(".")] = extra
        return found

    def prepare_for_binding(self) -> None:
        self.keep_recurrent_weights()
        self.save_counts_as_integers()

    def save_counts_as_integers(self) -> None:
        """Gives the entries of state_dict() their own dtypes, where the engine's differ."""
        counts = [weight for weight in self.stored if weight.dtype != weight.stored_dtype]
        save = nn.modules.batchnorm._NormBase._save_to_state_dict

        def save_counts(module: Any, state: dict[str, Any], prefix: str, *more: Any) -> None:
            save(module, state, prefix, *more)
            for weight in counts:
                for key in (key for holder, key in weight.slots if holder is module._buffers):
                    if (count := state[prefix + key]).is_floating_point():
                        state[prefix + key] = count.round().to(weight.dtype)

        nn.modules.batchnorm._NormBase._save_to_state_dict = save_counts  # type: ignore[assignment,method-assign]

    def keep_recurrent_weights(self) -> None:
        """Stops cuDNN from moving recurrent weights out of the engine's memory into its own."""
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        flatten, ours = nn.RNNBase.flatten_parameters, self.bound_recurrent
        ours.update(map(id, self.recurrent))
        # The class is patched, because an attribute would be copied and saved with the module.
        nn.RNNBase.flatten_parameters = lambda self: None if id(self) in ours else flatten(self)  # type: ignore[method-assign]

    def bind(self, tensors: Sequence[Tensor]) -> None:
        """Puts these tensors into the modules. An empty list restores the modules' own tensors."""
        for index, weight in enumerate(self.stored):
            weight.put(tensors[index] if tensors else weight.tensor)
        for module in self.recurrent:
            module._init_flat_weights()

    def rebound(self) -> Iterator[tuple[Weight, Tensor]]:
        """Yields each weight whose `data` has been rebound, with the engine's memory for it."""
        for weight in self.stored:
            storage = None if weight.is_replaced else weight.storage
            if storage is not None and not weight.tensor.is_set_to(storage):
                yield weight, storage

    def restore_storage(self) -> None:
        for weight, storage in self.rebound():
            restore_storage(weight.name, weight.tensor, storage)

    @contextmanager
    def copied_to_engine(self) -> Iterator[None]:
        """Temporarily copies rebound weights into the engine's memory.

        A script that has swapped in averaged weights still holds that memory, and will swap it
        back, so its contents are restored afterwards.
        """
        with ExitStack() as stack:
            for weight, storage in self.rebound():
                stack.callback(storage.copy_, storage.to("cpu", copy=True))
                storage.copy_(weight.tensor.data)
            yield

    def load(self, file: Path | str) -> None:
        """Loads the weights.

        A tensor that is not whole here becomes a lazily read view of the file.
        """
        with safe_open(file, "pt") as stored, torch.no_grad():
            names = set(stored.keys())
            for weight in self.stored + [x for x in self.constants if x.name in names]:
                value = stored.get_tensor(weight.name).to(weight.dtype)
                tensor = weight.tensor
                if tensor.is_meta or tensor.numel() == 0 or engine.is_pooled(tensor):
                    weight.move(value)
                elif (tensor.dtype, tensor.shape) != (value.dtype, value.shape):
                    weight.move(value.to(tensor.device))
                else:
                    weight.put(tensor.copy_(value))
                weight.storage = None
        self.bound_recurrent.clear()
        self.bind([])
