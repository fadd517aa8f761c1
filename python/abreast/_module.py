"""A torch.nn.Module as a worker's model."""

import importlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _input_types, _mixed_precision, _placement, _random, _trees
from abreast._initial import Init, first_value
from abreast._native import engine
from abreast._outputs import Outputs, tensors_in
from abreast._sources import Nesting
from abreast._state import State
from abreast._weights import Weight, Weights, bring_home, is_keras, layers_of
from abreast.errors import InputError


def check_module(model: nn.Module) -> None:
    for name, module in model.named_modules():
        kind = type(module).__name__
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise InputError(f"the model is wrapped in {kind}", "give the module inside it")
        is_compiled = kind == "OptimizedModule" or module._compiled_call_impl is not None
        if is_compiled and any(
            isinstance(m, nn.modules.batchnorm._BatchNorm) for m in module.modules()
        ):
            raise InputError(
                f"'{name or kind}' is compiled, which hides its batch normalisation from "
                "the other devices",
                "leave torch.compile out, or compile only the parts between the normalisations",
            )


def normalizes(module: nn.Module) -> bool:
    is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return is_norm and (module.training or module.running_mean is None)


def stand_in(weight: Weight, device: torch.device) -> Tensor:
    """For a trial run. That of a parameter takes no memory."""
    if weight.is_buffer and not weight.tensor.is_meta:
        return weight.tensor.detach().to(device, torch.float32, copy=True)
    value = torch.full((), 0.01, device=device).expand(weight.shape)
    return value.clone() if weight.is_buffer else value.requires_grad_(weight.tensor.requires_grad)


def call_module(model: nn.Module, x: Any) -> Any:
    if isinstance(x, Mapping):
        return model(**x)
    return model(*x) if isinstance(x, tuple | list) else model(x)


class ModuleModel:
    def __init__(self, model: nn.Module, nesting: Nesting, init: Init | None) -> None:
        check_module(model)
        self.model = model
        self.nesting = nesting
        self.init = init
        self.device = torch.device(engine.device())
        self.layers = layers_of(model)
        self.weights = Weights(model)
        self.weights.prepare_for_binding()
        self.is_meta = any(weight.tensor.is_meta for weight in self.weights.stored)
        if init is not None and not self.is_meta:
            raise InputError("init= is for a model that was built on the meta device")
        self.roles: list[engine.Role] = []
        self.gradients: list[Tensor | None] = []
        self.outputs: Outputs
        self.example: list[Tensor] = []
        self.autocast_type: torch.dtype | None = None  # that the script has put around a step
        self.after_adopting: Callable[[], None] = lambda: None
        self.keras = importlib.import_module("abreast._keras_code") if is_keras(model) else None
        if self.keras:
            self.keras.share_normalization()
        for constant in self.weights.constants:
            constant.move(self.first_value(constant).to(self.device))

        self.companions: dict[str, Any] = {}  # such as its loss, which planning runs too
        self.settings: Callable[[], str] = str
        self.bound: Sequence[Tensor] = ()
        self.state = State(
            lambda: {"model": model, **self.companions},
            self.hidden,
        )
        self.is_stateful = False  # its forward pass changes it, beyond its float buffers
        self.undo_planning: Callable[[], None] = lambda: None
        self.undo_step: tuple[int, Callable[[], None]] | None = None
        self.repeats_steps: bool | None = None  # until it has taken one

    def hidden(self) -> set[int]:
        """The ids of what the engine keeps."""
        optimizers = [x for x in self.companions.values() if isinstance(x, torch.optim.Optimizer)]
        return {*self.weights.ids(), *map(id, self.bound), *(id(x.state) for x in optimizers)}

    def bind(self, tensors: Sequence[Tensor]) -> None:
        self.bound = tensors
        self.weights.bind(tensors)

    def first_value(self, weight: Weight) -> Tensor:
        if weight.tensor.is_meta:
            return first_value(self.model, weight, engine.seed(), self.init)
        return weight.tensor.detach()

    def move_whole(self, device: torch.device) -> None:
        """Before there is a plan, for a script that runs the model itself."""
        for weight in self.weights.stored:
            if weight.tensor.device != device:
                weight.move(self.first_value(weight).to(device))
        self.weights.bind([])
        if self.is_meta:  # otherwise the optimizers' state waits for the plan, which makes room
            self.after_adopting()

    def move_to_host(self) -> None:
        """Like the host's copy of a GPU's weights, these are outside the device's memory."""
        for weight in self.weights.stored:
            weight.home = None
            if not weight.tensor.is_meta and weight.tensor.untyped_storage().resizable():
                weight.move(torch.from_numpy(weight.tensor.numpy(force=True).copy()))

    def autocast(self) -> AbstractContextManager[None]:
        return _mixed_precision.autocast(self.device, self.autocast_type)

    def as_node(
        self, run: Callable[[list[Tensor], bool], list[Tensor]]
    ) -> Callable[[list[Tensor], bool], list[Tensor]]:
        def run_node(inputs: list[Tensor], training: bool) -> list[Tensor]:
            with self.autocast():
                return run(inputs, training)

        return run_node

    @contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        """In training each module stays as the user has set it."""
        active = [] if training else [module for module in self.model.modules() if module.training]
        for module in active:
            module.training = False
        try:
            yield
        finally:
            for module in active:
                module.training = True

    def call(self, inputs: Sequence[Tensor], training: bool) -> Any:
        nesting = self.nesting.inputs
        is_nested = len(_trees.batch_leaves(nesting)) == len(inputs)
        x = _trees.filled(nesting, inputs) if is_nested else inputs
        if self.keras:
            return self.keras.call(self.model, [x], {}, training)
        with self.mode(training):
            return call_module(self.model, x)

    def run(self, inputs: list[Tensor], training: bool) -> list[Tensor]:
        if training and self.is_stateful and self.repeats_steps is not False:
            self.rewind_step()
        homes = [tensor.data for tensor in self.bound]  # none while it is traced
        outputs = self.call(inputs, training)
        for weight, tensor, home in zip(self.weights.stored, self.bound, homes, strict=False):
            bring_home(weight.name, tensor, home)
        return self.outputs.flatten(outputs, inputs[0].shape[0])

    def rewind_step(self) -> None:
        """Each micro-batch of a step finds the model as the first did, so it changes once."""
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

    def try_out(self, training: bool) -> list[Tensor]:
        """Finds the types that it takes, how its outputs are laid out, and what it changes."""
        given = [stand_in(weight, self.device) for weight in self.weights.stored]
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
            if not weight.is_buffer or self.keras:
                raise InputError(
                    f"the forward pass replaces {weight.name}",
                    "change it in place, as copy_() does",
                )
            weight.put(self.first_value(weight).to(self.device, copy=True))
            weight.is_replaced = self.is_stateful = True
        self.outputs = Outputs(two, three)
        return tensors_in(two)

    def choose_types(self, training: bool) -> Any:
        """Returns the outputs for three samples."""
        given = self.example
        self.example, outputs = _input_types.in_types_that_work(
            lambda example: self.call_on(example, 3, training), given
        )
        for conversion in _input_types.describe_conversions(given, self.example):
            engine.note(f"the model cannot take an input in its own type, and gets {conversion}")
        return outputs

    def in_own_types(self, inputs: list[Tensor]) -> list[Tensor]:
        if len(inputs) != len(self.example):
            return inputs
        return [x.to(example.dtype) for x, example in zip(inputs, self.example, strict=True)]

    def keeps_changing(self) -> bool:
        """A cache, or a copy of an activation, is the same again after the same input."""
        for run in range(2):
            with _random.set_aside():
                self.call_on(self.example, 3, training=True)
            if run == 0:
                self.state.begin()
        return any(self.state.changed())

    def bare_graph(self) -> tuple[engine.Graph, list[int]]:
        """With the inputs and the parameters."""
        graph = engine.Graph()
        for weight, role in zip(self.weights.stored, self.roles, strict=True):
            graph.add_parameter(weight.name, list(weight.shape), role, weight.is_buffer)
        return graph, [graph.add_input(x) for x in self.example]

    def describe(
        self, example: Sequence[Tensor] | None, optimized: Collection[int] | None
    ) -> engine.Model:
        """Without an example, the program runs it itself. `optimized` are ids of tensors."""
        self.example = [x[:2].detach().cpu().clone() for x in example or [torch.zeros(2)]]
        found = self.try_out(engine.trains()) if example else self.example

        def role(weight: Weight) -> engine.Role:
            is_optimized = optimized is None or id(weight.tensor) in optimized
            learns = weight.tensor.requires_grad
            if not weight.is_buffer and (
                learns and is_optimized if example else learns or is_optimized
            ):
                return engine.Role.trainable
            return engine.Role.statistic if weight.is_statistic else engine.Role.frozen

        self.roles = [role(weight) for weight in self.weights.stored]
        self.move_to_host()
        self.undo_planning = self.state.snapshot()
        shaped = found
        names = ["output"]
        if example:
            shaped, names = self.outputs.flatten(found, 2), self.outputs.names
        graph, inputs = self.bare_graph()
        every = list(range(len(self.roles)))
        run = self.as_node(self.run)
        graph.outputs = graph.add_node(
            list(self.layers),
            "",
            self.bind,
            run,
            inputs,
            every,
            self.example,
            shaped,
            any(map(normalizes, self.layers.values())),
            self.is_stateful,
        )
        logits = [not engine.are_probabilities(output) for output in found]
        return engine.Model(
            type(self.model).__name__,
            graph,
            list(self.layers),
            list(zip(names, logits, strict=True)),
            _placement.rules_for(self.layers),
            self.trace if example else None,
            self.initialize,
            self.adopt,
            self.weights.others,
            self.run_gradient_hooks if optimized is not None or any(self.hooks()) else None,
            lambda: self.settings(),
        )

    def trace(self) -> engine.Graph:
        from abreast._tracing import traced_graph  # which loads much of PyTorch's compiler

        return traced_graph(self)

    def initialize(self, index: int, value: Tensor) -> None:
        value.copy_(self.first_value(self.weights.stored[index]))

    def adopt(self, values: list[Tensor | None], gradients: list[Tensor | None]) -> None:
        self.undo_planning()
        self.undo_planning, self.undo_step, self.repeats_steps = lambda: None, None, None
        self.gradients = gradients
        for weight, value in zip(self.weights.stored, values, strict=True):
            weight.move(torch.empty(0, device="cpu") if value is None else value)
            weight.home = None if value is None else value.data
        self.weights.bind([])
        self.after_adopting()

    def hooks(self) -> Iterator[tuple[int, Tensor]]:
        for index, weight in enumerate(self.weights.stored):
            if weight.tensor._backward_hooks or weight.tensor._post_accumulate_grad_hooks:
                yield index, weight.tensor

    @torch.no_grad()
    def run_gradient_hooks(self) -> None:
        """On one device a parameter's hooks see the whole batch's gradient, and so they do here."""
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
        """For a pass that the program runs itself."""
        _random.seed_torch(seed)
        if self.keras:
            self.keras.reseed(self.model)
