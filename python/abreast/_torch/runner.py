"""Runs a torch.nn.Module as a worker's model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast._data import input_types
from abreast._data.datasets import BatchSpec
from abreast._model.weights import Weight, Weights, copy_to_host, layers_of, restore_storage
from abreast._native import engine
from abreast._sharding.compilation import compilation
from abreast._sharding.pooled import Survivors, host_copies
from abreast._state.tracker import StateTracker
from abreast._torch.meta_init import InitOrPath, initial_value
from abreast._torch.outputs import Outputs, tensors_in
from abreast._torch.pretrained import Pretrained
from abreast._torch.recomputation import recomputing
from abreast._utils import amp, nested, rng
from abreast.errors import InputError


def check_module(model: nn.Module) -> None:
    for module in model.modules():
        kind = type(module).__name__
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise InputError(f"the model is wrapped in {kind}", "give the module inside it")
        compilation.is_used |= kind == "OptimizedModule" or module._compiled_call_impl is not None


def placeholder_for(weight: Weight, device: torch.device) -> Tensor:
    """Returns a tensor to use for the weight in a dry run. For a parameter it takes no memory."""
    if weight.is_buffer and not weight.tensor.is_meta:
        return weight.tensor.detach().to(device, weight.stored_dtype, copy=True)
    value = torch.full((), 0.01, dtype=weight.stored_dtype, device=device).expand(weight.shape)
    return value.clone() if weight.is_buffer else value.requires_grad_(weight.tensor.requires_grad)


def call_module(model: nn.Module, x: Any) -> Any:
    if isinstance(x, Mapping):
        return model(**x)
    return model(*x) if isinstance(x, tuple | list) else model(x)


class ModuleRunner:
    """Runs a user's module on the weights that the engine holds."""

    may_replace_buffers = True

    def __init__(self, model: nn.Module, batch_spec: BatchSpec, init: InitOrPath | None) -> None:
        check_module(model)
        self.model = model
        self.batch_spec = batch_spec
        self.device = torch.device(engine.device())
        self.layers = layers_of(model)
        self.weights = Weights(model)
        self.weights.prepare_for_binding()
        self.is_meta = any(weight.tensor.is_meta for weight in self.weights.stored)
        if init is not None and not self.is_meta:
            raise InputError("init= is for a model that was built on the meta device")
        self.init = init if callable(init) else None
        self.pretrained = None if init is None or callable(init) else Pretrained(init, model)
        self.until_released = ExitStack()
        self.roles: list[engine.Role] = []
        self.gradients: list[Tensor | None] = []
        self.outputs: Outputs
        self.example: list[Tensor] = []
        # This is the dtype of the script's autocast around a step.
        self.autocast_type: torch.dtype | None = None
        self.after_binding: Callable[[], None] = lambda: None
        for constant in self.weights.constants:
            constant.move(self.initial_value(constant).to(self.device, constant.dtype))

        # These are objects, such as the loss, that planning also runs.
        self.related: dict[str, Any] = {}
        self.settings: Callable[[], str] = str
        self.bound: Sequence[Tensor] = ()
        self.state = StateTracker(lambda: {"model": model, **self.related}, self.hidden)
        # It is True if the forward pass changes anything other than float buffers.
        self.is_stateful = False
        self.undo_planning: Callable[[], None] = lambda: None
        self.undo_step: tuple[int, Callable[[], None]] | None = None
        self.repeats_steps: bool | None = None  # It is None until a step has been taken.

    def hidden(self) -> set[int]:
        """Returns the ids of the objects whose memory the engine owns."""
        optimizers = [x for x in self.related.values() if isinstance(x, torch.optim.Optimizer)]
        return {*self.weights.ids(), *map(id, self.bound), *(id(x.state) for x in optimizers)}

    def bind(self, tensors: Sequence[Tensor]) -> None:
        self.bound = tensors
        self.weights.bind(tensors)

    def initial_value(self, weight: Weight) -> Tensor:
        """Returns its first values, which may be in the type of the file that has them."""
        if not weight.tensor.is_meta:
            return weight.tensor.detach()
        if self.pretrained and (stored := self.pretrained.get(weight.name)) is not None:
            return stored
        return initial_value(self.model, weight, engine.seed(), self.init)

    @property
    def is_pooled(self) -> bool:
        return host_copies.are_needed

    @property
    def is_on_device(self) -> bool:
        return all(weight.tensor.device == self.device for weight in self.weights.stored)

    def recompute(self, blocks: list[int]) -> None:
        self.until_released.enter_context(recomputing(self.model, blocks))

    def move_to(self, device: torch.device) -> None:
        """Moves the weights before there is a plan, for a script that runs the model itself."""
        for weight in self.weights.stored:
            if weight.tensor.device != device:
                weight.move(self.initial_value(weight).to(device, weight.dtype))
        self.weights.bind([])
        if self.is_meta:  # Otherwise the optimizers' state moves only once the plan has made room.
            self.after_binding()

    def move_if_it_fits(self) -> bool:
        """Moves the weights to the device, or leaves them for the plan to divide."""
        size = sum(weight.tensor.nbytes for weight in self.weights.stored)
        if self.is_meta and 0 < engine.memory_limit() < size:
            return False
        try:
            self.move_to(self.device)
        except torch.OutOfMemoryError:
            self.move_to_host()
            self.after_binding()
            return False
        return True

    def survivors(self) -> Survivors | None:
        """Prepares for the other workers to leave. It is a collective."""
        weights = [weight.tensor for weight in self.weights.stored]
        gradients = [x for x in (*self.gradients, *(x.grad for x in weights)) if x is not None]
        return Survivors(weights, gradients) if self.is_pooled else None

    def move_to_host(self) -> None:
        for weight in self.weights.stored:
            weight.storage = None
            if not weight.tensor.is_meta and weight.tensor.untyped_storage().resizable():
                weight.move(copy_to_host(weight.tensor))

    @contextmanager
    def in_step(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Surrounds the user's code, when the engine calls it on these tensors."""
        is_sharded = host_copies.are_needed or any(map(engine.is_sharded, tensors))
        with amp.autocast(self.device, self.autocast_type), compilation.suspended(is_sharded):
            yield

    @contextmanager
    def weights_at_hand(self) -> Iterator[None]:
        """Lets a loss read the weights while the plan is made, when they are not on the device."""
        is_planning = not self.gradients and (self.is_meta or self.device.type != "cpu")
        if is_planning:
            self.weights.bind([placeholder_for(x, self.device) for x in self.weights.stored])
        try:
            yield
        finally:
            if is_planning:
                self.weights.bind([])

    def as_node(
        self, run: Callable[[list[Tensor], bool], list[Tensor]]
    ) -> Callable[[list[Tensor], bool], list[Tensor]]:
        def run_node(inputs: list[Tensor], training: bool) -> list[Tensor]:
            with self.in_step(inputs):
                return run(inputs, training)

        return run_node

    @contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        """Switches to eval mode unless training.

        In training, each module keeps the user's setting.
        """
        active = [] if training else [module for module in self.model.modules() if module.training]
        for module in active:
            module.training = False
        try:
            yield
        finally:
            for module in active:
                module.training = True

    def call(self, inputs: Sequence[Tensor], training: bool) -> Any:
        structure = self.batch_spec.inputs
        is_nested = len(nested.batch_leaves(structure)) == len(inputs)
        x = nested.unflatten(structure, inputs) if is_nested else inputs
        return self.forward(x, training)

    def forward(self, x: Any, training: bool) -> Any:
        with self.mode(training):
            return call_module(self.model, x)

    def run(self, inputs: list[Tensor], training: bool) -> list[Tensor]:
        if training and self.is_stateful and self.repeats_steps is not False:
            self.rewind_step()
        storages = [tensor.data for tensor in self.bound]  # Nothing is bound during tracing.
        with rng.following_torch():
            outputs = self.call(inputs, training)
        for weight, tensor, storage in zip(self.weights.stored, self.bound, storages, strict=False):
            restore_storage(weight.name, tensor, storage)
        return self.outputs.flatten(outputs, inputs[0].shape[0])

    def rewind_step(self) -> None:
        """Restores the model's attributes before each micro-batch, so that they change once per
        step.
        """
        if self.undo_step is None:
            self.undo_step = engine.steps(), self.state.snapshot()
        elif self.undo_step[0] == engine.steps():
            self.repeats_steps = True
            self.undo_step[1]()
        else:
            self.repeats_steps = bool(self.repeats_steps)
            self.undo_step = engine.steps(), self.state.snapshot()

    def call_on(self, example: Sequence[Tensor], count: int, training: bool) -> Any:
        rows = torch.arange(count, device="cpu")
        return self.call([x[rows % len(x)].to(self.device) for x in example], training)

    def dry_run(self, training: bool) -> list[Tensor]:
        """Finds the module's input dtypes, its output layout, and what its forward pass changes."""
        given = [placeholder_for(weight, self.device) for weight in self.weights.stored]
        with self.state.preserved():
            self.bind(given)
            self.state.begin()
            try:
                with torch.no_grad():
                    three = self.choose_types(training)
                    self.is_stateful = (
                        training and any(self.state.changed()) and self.keeps_changing()
                    )
                with torch.enable_grad():
                    two = self.call_on(self.example, 2, training)
                replaced = [
                    w for w, x in zip(self.weights.stored, given, strict=True) if w.current is not x
                ]
            finally:
                self.bind([])
        for weight, tensor in zip(self.weights.stored, given, strict=True):
            weight.is_statistic |= weight.is_buffer and tensor._version > 0
        for weight in replaced:
            if not (weight.is_buffer and self.may_replace_buffers):
                raise InputError(
                    f"the forward pass replaces {weight.name}",
                    "change it in place, as copy_() does",
                )
            weight.put(self.initial_value(weight).to(self.device, copy=True))
            weight.is_replaced = self.is_stateful = True
        self.outputs = Outputs(two, three)
        return tensors_in(two)

    def choose_types(self, training: bool) -> Any:
        """Chooses the input dtypes, and returns the outputs for three samples."""
        given = self.example
        self.example, outputs = input_types.run_with_casts(
            lambda example: self.call_on(example, 3, training), given
        )
        for conversion in input_types.describe_conversions(given, self.example):
            engine.note(f"the model cannot take an input in its own type, and gets {conversion}")
        return outputs

    def cast_inputs(self, inputs: list[Tensor]) -> list[Tensor]:
        if len(inputs) != len(self.example):
            return inputs
        return [x.to(example.dtype) for x, example in zip(inputs, self.example, strict=True)]

    def keeps_changing(self) -> bool:
        """Returns whether the same input changes the state again, which a mere cache would not."""
        for run in range(2):
            with rng.fork():
                self.call_on(self.example, 3, training=True)
            if run == 0:
                self.state.begin()
        return any(self.state.changed())

    def bare_graph(self) -> tuple[engine.Graph, list[int]]:
        """Returns a graph that has only the parameters and the inputs, and the inputs' ids."""
        graph = engine.Graph()
        for weight, role in zip(self.weights.stored, self.roles, strict=True):
            index = graph.add_parameter(weight.name, list(weight.shape), role, weight.is_buffer)
            graph.set_type(index, torch.empty(0, dtype=weight.stored_dtype, device="cpu"))
        return graph, [graph.add_input(x) for x in self.example]

    def check_splittable(self) -> None:
        if self.is_stateful:
            raise InputError(
                f"{type(self.model).__name__} cannot be split, because its forward pass changes an "
                "attribute or replaces a buffer, which a trace would do only once",
                "keep that state in a float32 buffer, and change it in place",
            )

    def initialize(self, index: int, value: Tensor) -> None:
        value.copy_(self.initial_value(self.weights.stored[index]))

    def bind_storage(self, values: list[Tensor | None], gradients: list[Tensor | None]) -> None:
        self.undo_planning()
        self.undo_planning, self.undo_step, self.repeats_steps = lambda: None, None, None
        self.gradients = gradients
        for weight, value in zip(self.weights.stored, values, strict=True):
            weight.move(torch.empty(0, device="cpu") if value is None else value)
            weight.storage = None if value is None else value.data
        held = filter(engine.is_pooled, (weight.tensor for weight in self.weights.stored))
        host_copies.weights = set(map(engine.pooled_number, held))
        self.pretrained = None  # This unmaps its files.
        self.weights.bind([])
        self.after_binding()

    def hooks(self) -> Iterator[tuple[int, Tensor]]:
        for index, weight in enumerate(self.weights.stored):
            if weight.tensor._backward_hooks or weight.tensor._post_accumulate_grad_hooks:
                yield index, weight.tensor

    @torch.no_grad()
    def run_gradient_hooks(self) -> None:
        """Runs each parameter's hooks on the whole batch's gradient, as a single device would."""
        for index, tensor in self.hooks():
            if (gradient := self.gradients[index]) is None:
                continue
            for hook in (tensor._backward_hooks or {}).values():
                if (changed := hook(gradient)) is not None:
                    gradient.copy_(changed)
            tensor.grad = gradient
            for hook in (tensor._post_accumulate_grad_hooks or {}).values():
                hook(tensor)
            gradient.copy_(torch.zeros_like(gradient) if tensor.grad is None else tensor.grad)

    def seed(self, seed: int) -> None:
        """Seeds any generators of the model's own, for a step that the script runs itself."""
