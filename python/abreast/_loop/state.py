"""Saves and restores a custom loop's position, and its other state outside the weights."""

import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from abreast._distributed import launch
from abreast._native import engine
from abreast._script.state import ScriptState
from abreast._state import plain_values
from abreast._state.identity import RunDetails
from abreast._state.serialization import from_bytes, to_bytes
from abreast._state.tracker import StateTracker
from abreast._torch.optimizers import Optimizers
from abreast._torch.schedulers import attached_to, settings_of
from abreast._utils import rng
from abreast._utils.instances import instances_of
from abreast.errors import InputError

FORMAT = 1


@dataclass
class Progress:
    epoch: int = 0  # This counts the epochs of Loop.epochs().
    first_pass: int = 0  # This is the number of the epoch's first pass.
    passes: int = 0  # This counts the completed passes over the data.
    batches: int = 0  # This counts the completed batches of the current pass.
    # These three hold the global RNGs, the script's RNGs and the sampler at the start of the pass.
    generators: list[Any] = field(default_factory=list)
    script_generators: dict[Any, Any] = field(default_factory=dict)
    loader: dict[Any, Any] = field(default_factory=dict)
    # This holds both kinds of RNG at the start of the epoch.
    epoch_generators: list[Any] = field(default_factory=list)
    # This holds both kinds as they were before the current batch was loaded.
    batch_generators: list[Any] = field(default_factory=list)
    # It is True if the rest of the state is from that moment too, as after a fault.
    is_before_batch: bool = False
    is_final: bool = False
    # The loop was planned with these two.
    batch_size: int = 0
    example: Any = None  # This holds inputs and labels, if the loop uses Loop.step().
    activations: list[int] = field(default_factory=list)  # See ActivationTrial.measured.


def on_device_of(current: Any, stored: Any) -> Any:
    """Moves a stored tensor to the device of the script's tensor, which may be of another kind."""
    is_pair = isinstance(current, Tensor) and isinstance(stored, Tensor)
    return stored.to(current.device) if is_pair else stored


def refuse_changes(stored: RunDetails, now: RunDetails) -> None:
    changes = engine.describe_changes(stored.for_engine(), now.for_engine())
    if changes and engine.rank() == 0 and not launch.forces_resume:
        raise InputError(
            f"the checkpoint is that of another run: {changes}",
            "choose another out=, start afresh with overwrite=True, or go on from the checkpoint "
            "all the same with force_resume=True",
        )


class LoopState:
    def __init__(self, optimizers: Optimizers, keep: Sequence[Any], details: RunDetails) -> None:
        self.details = details
        self.tracked_script: ScriptState | None = None
        self.schedules: dict[str, str] = {}  # These are the schedulers' initial settings.
        self.data = b""  # This is the state for the checkpoint that is being saved.
        self.optimizers = optimizers
        self.keep = keep
        self.progress = Progress()
        self.has_batch_generators = False  # Whether the next batch's have been noted.
        # It is kept until the loop has caught up with it.
        self.stored: dict[str, Any] | None = None
        self.target = Progress()
        if data := engine.stored_rest():
            self.stored = stored = from_bytes(data, engine.device())
            if stored["format"] > FORMAT:
                raise InputError("the checkpoint is of a later version of Abreast")
            self.target = Progress(**stored["place"])
            refuse_changes(RunDetails(**stored.get("details", {})), details)
        elif engine.resumes():
            raise InputError(
                "the checkpoint is not that of a custom loop", "add overwrite=True to start afresh"
            )

    @property
    def script(self) -> ScriptState:
        assert self.tracked_script is not None, "every pass and epoch begins with track_script()"
        return self.tracked_script

    def track_script(self, roots: dict[str, Any], hidden: Callable[[], Collection[int]]) -> None:
        """Starts tracking at the first epoch or batch, when the script has created all that it
        uses.
        """
        self.tracked_script = ScriptState(roots, lambda: {*hidden(), *map(id, self.keep)})
        self.schedules = settings_of(attached_to(self.optimizers.optimizers))
        if self.stored is None or "script" not in self.stored:
            return
        refuse_changes(
            RunDetails(optional=self.stored["schedules"]), RunDetails(optional=self.schedules)
        )
        refuse_changes(*map(RunDetails, self.script.facts(self.stored["script"])))

    def generators(self) -> list[Any]:
        return [rng.get_state(), self.script.generator_states() if self.tracked_script else {}]

    def record_generators(self) -> None:
        global_states, self.progress.script_generators = self.generators()
        self.progress.generators = [global_states, None]

    def set_generators(self, states: list[Any]) -> None:
        rng.set_state(states[0])
        if states[1]:
            self.script.set_generator_states(states[1])

    def loader_state(self, batches: Any) -> StateTracker:
        loader = getattr(batches, "iterable", batches)  # This unwraps a progress bar.
        roots = {} if plain_values.is_container(loader) else {"batches": loader}
        return StateTracker(lambda: roots, self.script.hidden)

    def begin_pass(self, batches: Any) -> None:
        """Begins a pass.

        If it is the checkpoint's pass, the state that orders the data is restored.
        """
        progress, target, loader = self.progress, self.target, self.loader_state(batches)
        self.script.begin_pass()
        self.has_batch_generators = False
        if self.stored is not None:
            self.restore()
            self.restore_iterators("feeding")
            progress.batches = target.batches
            self.set_generators([target.generators[0], target.script_generators])
            loader.apply(target.loader)
            if target.generators[1] is not None and getattr(batches, "generator", None):
                batches.generator.set_state(target.generators[1])
            if names := self.script.per_worker_names(self.stored.get("script", {"apart": [{}]})):
                engine.note(
                    f"{', '.join(names)} had a value for each worker, and the workers are not as "
                    "many now; until the script next sets them, their sums may be off"
                )
            elif names := self.stored.get("script", {}).get("stale"):
                engine.note(
                    f"{', '.join(names)} had a value for each worker, and all but one of the "
                    "workers have theirs from the last checkpoint or mirror"
                )
        self.record_generators()
        progress.loader = loader.values(lambda *_: True)
        self.script.iterators.begin_pass([batches, *(x for _, _, x, _ in loader.entries())])
        self.script.check_iterators()

    def before_batch(self) -> None:
        """Notes the generators, so that a randomly drawn batch is the same after a resume."""
        if self.stored is not None and self.progress.batches > 0 and self.target.batch_generators:
            self.set_generators(self.target.batch_generators)
            if self.target.is_before_batch:
                self.reach_batch()
        if not self.has_batch_generators:
            self.progress.batch_generators = self.generators()
        self.has_batch_generators = False

    def reach_batch(self) -> None:
        """Completes the resume at the first batch that this run yields."""
        if self.stored is not None and self.progress.batches > 0:
            self.restore()
            rng.set_state(self.stored["generators"])
        self.restore_iterators("other")
        self.script.check_iterators()
        self.stored = None

    def restore_iterators(self, kind: str) -> None:
        if self.stored is not None:
            self.script.restore_iterators(self.stored.get("script", {}), kind)

    def not_kept(self, objects: list[Any]) -> list[Any]:
        return [x for x in objects if all(x is not kept for kept in self.keep)]

    def stateful_objects(self) -> dict[str, Any]:
        """Returns `keep` and the schedulers, which are found so that none is silently left out."""
        found = self.not_kept(attached_to(self.optimizers.optimizers))
        named = {type(x).__name__: x for x in found}
        if len(named) < len(found):
            raise InputError(
                "the optimizers have two schedulers of one class", "list them in keep="
            )
        return named | {f"keep {index}": kept for index, kept in enumerate(self.keep)}

    def scalers(self) -> list[GradScaler]:
        """Returns the script's GradScaler, which is found so that it is not silently left out."""
        found = [x for x in instances_of(GradScaler) if x.is_enabled()]
        found = self.not_kept(found)
        if len(found) > 1:
            raise InputError("the script has more than one GradScaler", "list them in keep=")
        return found

    def check(self) -> None:
        """Raises now any error that the first checkpoint would raise."""
        self.stateful_objects()
        self.scalers()

    def prepare(self) -> None:
        """Serializes the state for a checkpoint. It is a collective."""
        self.optimizers.restore_storage()
        self.serialize(self.script.save(self.progress.is_final))

    def serialize(self, script: dict[str, Any]) -> None:
        self.data = to_bytes(
            {
                "format": FORMAT,
                "place": vars(self.progress),
                "details": vars(self.details),
                "script": script,
                "schedules": self.schedules,
                "generators": rng.get_state(),
                "groups": [
                    {key: value for key, value in group.items() if key != "params"}
                    for group in self.optimizers.groups
                ],
                "scalers": [scaler.state_dict() for scaler in self.scalers()],
                "holders": {
                    name: dict(x) if isinstance(x, dict) else x.state_dict()
                    for name, x in self.stateful_objects().items()
                },
            }
        )
        try:
            from_bytes(self.data)
        except pickle.UnpicklingError:
            raise InputError(
                "a scheduler, or something in keep=, has state that is not tensors and plain values"
            ) from None

    def restore(self, with_script: bool = True) -> None:
        """Restores the state.

        It may run again, since a script may step a scheduler in skipped epochs.
        """
        if self.stored is None:
            return
        stateful_objects = self.stateful_objects()
        if stateful_objects.keys() != self.stored["holders"].keys():
            raise InputError(
                f"the checkpoint has the state of {list(self.stored['holders'])}, and this loop "
                f"has {list(stateful_objects)}"
            )
        for name, state in self.stored["holders"].items():
            owner = stateful_objects[name]
            if isinstance(owner, dict):
                owner.update({key: on_device_of(owner.get(key), x) for key, x in state.items()})
            else:
                owner.load_state_dict(state)
        # A CUDA scaler is disabled on a CPU, so one of the two runs may have none.
        for scaler, state in zip(self.scalers(), self.stored.get("scalers", []), strict=False):
            scaler.load_state_dict(state)
        for group, stored in zip(self.optimizers.groups, self.stored["groups"], strict=True):
            group.update(stored)
        if with_script and "script" in self.stored:
            self.script.restore(self.stored["script"])
            target = self.target
            if target.is_final and target.passes in (target.first_pass, self.progress.passes):
                self.restore_iterators("other")
