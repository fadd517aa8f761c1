"""Trains a Keras model that has a train_step, test_step or compute_loss of its own.

The workers call its steps on the whole batch, and those update the weights with the model's own
optimizers. The engine holds the weights, reduces the gradients, and runs the loop around them.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras
import torch
from torch import Tensor

from abreast._keras import custom_layers, variables
from abreast._keras.identity import seed_state
from abreast._keras.records import refuse_tensorflow
from abreast._keras.stateful_metrics import is_better_higher
from abreast._model.adapter import is_named
from abreast._model.payload import Payload, object_state
from abreast._native import engine
from abreast._state import identity
from abreast._state.tracker import StateTracker
from abreast._torch.activations import ActivationTrial
from abreast._torch.adapter import ModuleAdapter
from abreast._torch.model_spec import model_spec
from abreast._torch.runner import ModuleRunner
from abreast._utils import nested, rng
from abreast._utils.packages import package_of
from abreast.errors import InputError

Holder = tuple[Any, str, Any]  # This is a layer, an attribute of it, and the optimizer there.


def own_methods(model: Any) -> list[str]:
    names = ("train_step", "test_step", "compute_loss", "compute_metrics")
    return [x for x in names if package_of(getattr(model, x)) != "keras"]


def optimizers_in(model: Any) -> Iterator[Holder]:
    for layer in model._flatten_layers():
        for name, value in vars(layer).items():
            for leaf in [] if name.startswith("_") else nested.leaves(value):
                if isinstance(leaf, keras.optimizers.Optimizer):
                    yield layer, name, leaf


def flattened(logs: Any) -> dict[str, float]:
    if not isinstance(logs, Mapping):
        raise InputError(f"a step must return a dictionary of scores, not {type(logs).__name__}")
    scores: dict[str, float] = {}
    for name, value in logs.items():
        if isinstance(value, Mapping):
            scores |= flattened(value)
        else:
            scores[name] = float(value.detach() if isinstance(value, Tensor) else value)
    return scores


def take_step(model: Any, batch: tuple[Any, Any, Any], training: bool) -> dict[str, float]:
    def converted(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype == torch.float64 else tensor

    data = keras.utils.pack_x_y_sample_weight(*nested.map_batch(converted, batch))
    model.train(training)
    return flattened(model.train_step(data) if training else model.test_step(data))


@dataclass
class OwnStep:
    """Holds what the workers need beside the model."""

    optimizers: list[Holder]
    scores: dict[str, bool] = field(default_factory=dict)  # It says if each is better higher.
    # These are the optimizers' and the metrics', by number.
    variables: dict[int, Any] = field(default_factory=dict)
    weights: dict[int, Any] = field(default_factory=dict)  # They are keyed by the script's ids.

    def reconnect(self) -> None:
        """Gives the optimizers back what pickling has lost. They know a weight by its id."""
        ids = {old: id(weight) for old, weight in self.weights.items()}
        for layer, name, outer in self.optimizers:
            if vars(layer)[name] is None:  # A model is pickled without the one from compile().
                layer.__dict__[name] = outer
        outers = [outer for _, _, outer in self.optimizers]
        for optimizer in {*outers, *(getattr(x, "inner_optimizer", x) for x in outers)}:
            known = vars(optimizer)
            places = known["_trainable_variables_indices"].items()
            known["_trainable_variables_indices"] = {ids[old]: place for old, place in places}
            spared = known.get("_exclude_from_weight_decay", ())
            known["_exclude_from_weight_decay"] = {ids[old] for old in spared}
            known["_exclude_from_weight_decay_cache"] = {}


class OwnStepAdapter(ModuleAdapter):
    rate = None  # Callbacks change the optimizer's own variable.

    def __init__(self, model: Any) -> None:
        names = own_methods(model)
        for name in names:
            refuse_tensorflow(getattr(type(model), name), f"{type(model).__name__}.{name}")
        if keras.backend.backend() != "torch":
            raise InputError(
                f"{type(model).__name__} has its own {names[0]}, which must run on PyTorch",
                "write it for that, and run the script with KERAS_BACKEND=torch",
            )
        super().__init__(model)
        self.own_step = OwnStep(list(optimizers_in(model)))
        self.validates = False
        optimizer: Any = getattr(model, "optimizer", None)
        if getattr(optimizer, "use_ema", False):
            finalize, weights = optimizer.finalize_variable_values, model.trainable_weights
            self.callbacks = [SimpleNamespace(on_train_end=lambda _: finalize(weights))]

    def extract_objects(self, options: dict[str, Any], payload: Payload, has_loss: bool) -> None:
        for name in (x for x in ("optimizer", "loss", "metrics") if not is_named(options.get(x))):
            raise InputError(f"a model that takes its own steps has its {name} from compile()")
        payload.module, payload.own_step = self.model, self.own_step
        self.state = StateTracker(payload.objects, self.kept_by_engine)
        held_out = ("validation_data", "validation_split", "val_x", "val_data")
        self.validates = not payload.trains or any(options.get(x) is not None for x in held_out)

    def send(self, request: engine.Request, payload: Payload, folder: Path, batch: Any) -> None:
        if batch is None:
            raise InputError(
                f"{self.model.name} takes its own steps, so its data must be arrays, .npy files "
                "or a data set"
            )
        self.try_steps(batch, [True] * payload.trains + [False] * self.validates)
        owners = [*(optimizer for _, _, optimizer in self.own_step.optimizers), *self.model.metrics]
        self.own_step.variables |= enumerate(x for owner in owners for x in owner.variables)
        self.own_step.weights = {id(weight): weight for weight in self.model.weights}
        super().send(request, payload, folder, None)

    def try_steps(self, batch: Any, modes: list[bool]) -> None:
        """Finds the scores' names, and has the optimizers and metrics make their variables."""
        model, optimizers = self.model, [x for _, _, x in self.own_step.optimizers]

        def build(optimizer: Any, _: Any, given: Any = None) -> None:
            if not optimizer.built:
                optimizer.build(list(given))

        batch = nested.map_batch(keras.ops.convert_to_tensor, batch, nested.container_parts)
        weights, hidden = len(model.weights), {*map(id, [*optimizers, *model.metrics])}
        with ExitStack() as stack:
            stack.enter_context(rng.fork())
            stack.enter_context(StateTracker(lambda: {"model": model}, lambda: hidden).preserved())
            stack.enter_context(
                variables.preserved([*model.variables, *variables.states_in(model)])
            )
            for optimizer in optimizers:
                vars(optimizer)["apply"] = functools.partial(build, optimizer)
                stack.callback(vars(optimizer).pop, "apply", None)
            stack.callback(model.zero_grad)
            stack.callback(model.reset_metrics)
            names = [name for training in modes for name in take_step(model, batch, training)]
        if len(model.weights) != weights:
            raise InputError(
                f"{model.name} makes weights as it steps", "call its layers once first"
            )
        metrics = [x for each in model.metrics for x in getattr(each, "metrics", [each])]
        rising = {metric.name for metric in metrics if is_better_higher(metric)}
        self.own_step.scores = {x: x in rising for x in sorted(names, key=lambda x: x != "loss")}
        if not names:
            raise InputError(f"the step of {model.name} returns no score")

    def describe(self, are_weights_fixed: bool) -> identity.RunDetails:
        details = super().describe(are_weights_fixed)
        optimizers = {f"optimizer {i}": x for i, (_, _, x) in enumerate(self.own_step.optimizers)}
        compiled = {"the loss": getattr(self.model, "loss", None)}
        details.code |= identity.describe(optimizers | compiled, self.tensors.ids())
        return details

    def seed_state(self) -> tuple[int, str] | None:
        return seed_state()

    def for_callbacks(self) -> Any:
        return self.model


def run_own_steps(
    payload: Payload, data: engine.Source | None, validation: engine.Source | None
) -> None:
    model: Any = payload.module
    own_step, batch_spec = payload.own_step, payload.batch_spec
    own_step.reconnect()
    runner = ModuleRunner(model, batch_spec, None)
    runner.related = payload.objects()
    for variable in own_step.variables.values():
        variable._value.data = variable._value.data.to(runner.device)

    def run(tensors: list[Tensor], training: bool, is_first: bool) -> list[float | None]:
        if is_first:
            model.reset_metrics()
        if training:
            custom_layers.reseed(model)
        with runner.in_step(tensors), rng.following_torch():
            scores = take_step(model, batch_spec.nest(tensors), training)
        runner.weights.restore_storage()
        for name in scores.keys() - own_step.scores.keys():
            raise InputError(f"a step has returned the score '{name}', which the first did not")
        return [scores.get(name) for name in own_step.scores]

    state = StateTracker(payload.objects, runner.hidden)
    objects = object_state(state, payload.dataset_tracker())
    state.count_as_changed(own_step.variables)
    optimizer = engine.Optimizer(
        2, 0, lambda *_: None, lambda _: b"", lambda _: [], lambda *_: None
    )  # It only says how much memory to plan for.
    engine.run_own_steps(
        functools.partial(model_spec, runner, optimized=None, trial=ActivationTrial(runner)),
        data,
        validation,
        list(own_step.scores.items()),
        lambda: [weight.tensor for weight in runner.weights.stored],
        run,
        optimizer,
        objects,
    )
