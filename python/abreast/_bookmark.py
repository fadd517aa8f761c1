"""Where a custom loop stands, and all else of it that a checkpoint must hold."""

import gc
import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from abreast import _program, _random, _values
from abreast._identity import Details
from abreast._native import engine
from abreast._optimizers import Optimizers, from_bytes, to_bytes
from abreast._schedulers import attached_to, settings_of
from abreast._script_state import ScriptState
from abreast._state import State
from abreast.errors import InputError

FORMAT = 1


@dataclass
class Place:
    epoch: int = 0  # of Loop.epochs()
    first_pass: int = 0  # of that epoch
    passes: int = 0  # over the data, that have ended
    batches: int = 0  # of this pass, that have ended
    generators: list[Any] = field(default_factory=list)  # as this pass began
    script_generators: dict[Any, Any] = field(default_factory=dict)  # the same
    loader: dict[Any, Any] = field(default_factory=dict)  # the same: the state of its sampler
    epoch_generators: list[Any] = field(default_factory=list)  # both kinds, as this epoch began
    is_final: bool = False
    # What the loop was planned by.
    batch_size: int = 0
    example: Any = None  # inputs and labels, if it uses the step call


def like(own: Any, stored: Any) -> Any:
    """The checkpoint may be from another kind of device than the script's tensor is on."""
    is_pair = isinstance(own, Tensor) and isinstance(stored, Tensor)
    return stored.to(own.device) if is_pair else stored


def refuse_changes(stored: Details, now: Details) -> None:
    changes = engine.describe_changes(stored.for_engine(), now.for_engine())
    if changes and engine.rank() == 0 and not _program.forces_resume:
        raise InputError(
            f"the checkpoint is that of another run: {changes}",
            "choose another out=, start afresh with overwrite=True, or go on from the checkpoint "
            "all the same with force_resume=True",
        )


class Bookmark:
    def __init__(self, optimizers: Optimizers, keep: Sequence[Any], details: Details) -> None:
        self.details = details
        self.script: ScriptState
        self.schedules: dict[str, str] = {}  # as the script first had them
        self.data = b""  # of the checkpoint that is being saved
        self.optimizers = optimizers
        self.keep = keep
        self.place = Place()
        self.stored: dict[str, Any] | None = None  # until the loop has got there
        self.target = Place()
        if data := engine.stored_rest():
            self.stored = stored = from_bytes(data, engine.device())
            if stored["format"] > FORMAT:
                raise InputError("the checkpoint is of a later version of Abreast")
            self.target = Place(**stored["place"])
            refuse_changes(Details(**stored.get("details", {})), details)
        elif engine.resumes():
            raise InputError(
                "the checkpoint is not that of a custom loop", "add overwrite=True to start afresh"
            )

    def meet_script(self, own: dict[str, Any], hidden: Callable[[], Collection[int]]) -> None:
        """When it first asks for an epoch or a batch, and so has made all that it trains with."""
        self.script = ScriptState(own, lambda: {*hidden(), *map(id, self.keep)})
        self.schedules = settings_of(attached_to(self.optimizers.optimizers))
        if self.stored is None or "script" not in self.stored:
            return
        refuse_changes(Details(optional=self.stored["schedules"]), Details(optional=self.schedules))
        refuse_changes(*map(Details, self.script.facts(self.stored["script"])))

    def generators(self) -> list[Any]:
        return [_random.get_state(), self.script.generator_states()]

    def set_generators(self, states: list[Any]) -> None:
        _random.set_state(states[0])
        self.script.set_generator_states(states[1])

    def loader_state(self, batches: Any) -> State:
        loader = getattr(batches, "iterable", batches)  # inside a progress bar
        roots = {} if _values.is_container(loader) else {"batches": loader}
        return State(lambda: roots, self.script.hidden)

    def begin_pass(self, batches: Any) -> None:
        """If it is the checkpoint's, all that decides its order is put back as it then began."""
        place, target, loader = self.place, self.target, self.loader_state(batches)
        self.script.begin_pass()
        if self.stored is not None:
            self.restore()
            self.restore_iterators("feeding")
            place.batches = target.batches
            self.set_generators([target.generators[0], target.script_generators])
            loader.apply(target.loader)
            if target.generators[1] is not None and getattr(batches, "generator", None):
                batches.generator.set_state(target.generators[1])
            if names := self.script.apart_names(self.stored.get("script", {"apart": [{}]})):
                engine.note(
                    f"{', '.join(names)} had a value for each worker, and the workers are not as "
                    "many now; until the script next sets them, their sums may be off"
                )
        place.generators, place.script_generators = (
            [_random.get_state(), None],
            self.generators()[1],
        )
        place.loader = loader.values(lambda *_: True)
        self.script.iterators.begin_pass([batches, *(x for _, _, x, _ in loader.entries())])
        self.script.refuse_lost()

    def reach_batch(self) -> None:
        """The first that this run gives. From now on the script goes its own way."""
        if self.stored is not None and self.place.batches > 0:
            self.restore()
            _random.set_state(self.stored["generators"])
        self.restore_iterators("other")
        self.script.refuse_lost()
        self.stored = None

    def restore_iterators(self, kind: str) -> None:
        if self.stored is not None:
            self.script.restore_iterators(self.stored.get("script", {}), kind)

    def holders(self) -> dict[str, Any]:
        """The optimizers' schedulers are found, because one left out would go wrong in silence."""
        outermost = attached_to(self.optimizers.optimizers)
        named = {type(x).__name__: x for x in outermost if all(x is not kept for kept in self.keep)}
        if len(named) < len([x for x in outermost if all(x is not kept for kept in self.keep)]):
            raise InputError(
                "the optimizers have two schedulers of one class", "list them in keep="
            )
        return named | {f"keep {index}": kept for index, kept in enumerate(self.keep)}

    def scalers(self) -> list[GradScaler]:
        """It is found for the same reason."""
        found = [x for x in gc.get_objects() if issubclass(type(x), GradScaler) and x.is_enabled()]
        found = [x for x in found if all(x is not kept for kept in self.keep)]
        if len(found) > 1:
            raise InputError("the script has more than one GradScaler", "list them in keep=")
        return found

    def check(self) -> None:
        """What would fail the first checkpoint should fail before any work is done."""
        self.holders()
        self.scalers()

    def prepare(self) -> None:
        """All workers call it before a checkpoint."""
        self.optimizers.bring_home()
        self.data = to_bytes(
            {
                "format": FORMAT,
                "place": vars(self.place),
                "details": vars(self.details),
                "script": self.script.save(self.place.is_final),
                "schedules": self.schedules,
                "generators": _random.get_state(),
                "groups": [
                    {key: value for key, value in group.items() if key != "params"}
                    for group in self.optimizers.groups
                ],
                "scalers": [scaler.state_dict() for scaler in self.scalers()],
                "holders": {
                    name: dict(x) if isinstance(x, dict) else x.state_dict()
                    for name, x in self.holders().items()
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
        """It may come more than once: the program may step a scheduler for epochs that it skips."""
        if self.stored is None:
            return
        holders = self.holders()
        if holders.keys() != self.stored["holders"].keys():
            raise InputError(
                f"the checkpoint has the state of {list(self.stored['holders'])}, and this loop "
                f"has {list(holders)}"
            )
        for name, state in self.stored["holders"].items():
            holder = holders[name]
            if isinstance(holder, dict):
                holder.update({key: like(holder.get(key), x) for key, x in state.items()})
            else:
                holder.load_state_dict(state)
        # A scaler for CUDA is off on a CPU, so the two runs need not both have one.
        for scaler, state in zip(self.scalers(), self.stored.get("scalers", []), strict=False):
            scaler.load_state_dict(state)
        for group, stored in zip(self.optimizers.groups, self.stored["groups"], strict=True):
            group.update(stored)
        if with_script and "script" in self.stored:
            self.script.restore(self.stored["script"])
            target = self.target
            if target.is_final and target.passes in (target.first_pass, self.place.passes):
                self.restore_iterators("other")
