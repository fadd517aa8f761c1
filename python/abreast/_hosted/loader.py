"""Stands in for a trainer's data loaders, and yields their batches sharded."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from abreast._distributed.collectives import broadcast_object
from abreast._hosted.loop import HostedLoop
from abreast._loop.base import length_of
from abreast._loop.batch_shares import draw_seed, has_index_batches
from abreast._loop.loading import BatchLoader
from abreast._loop.sharded_batch import ShardedBatch
from abreast._native import engine
from abreast._sharding.compilation import compilation
from abreast._utils import rng

FindLoop = Callable[[], HostedLoop | None]


class GlobalGenerators:
    def generators(self) -> list[Any]:
        return [rng.get_state()]

    def set_generators(self, states: list[Any]) -> None:
        rng.set_state(states[0])


def follow_first_worker() -> None:
    """A trainer runs some code in the first worker alone, and that may have drawn numbers."""
    rng.set_state(broadcast_object(rng.get_state()))


class LoaderProxy:
    def __init__(self, source: Any, find_loop: FindLoop) -> None:
        self.source = source
        self.find_loop = find_loop

    def __len__(self) -> int:
        return len(self.source)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name == "source":  # It is being unpickled.
            raise AttributeError(name)
        return getattr(self.source, name)

    @property
    def batches(self) -> Any:
        """What to load from. A loader that keeps its own position must do its own loading."""
        loader = getattr(self.source, "base_dataloader", self.source)  # Accelerate wraps them.
        return (batch for batch in loader) if hasattr(loader, "load_state_dict") else loader


class EvaluationLoader(LoaderProxy):
    def __iter__(self) -> Iterator[Any]:
        if (loop := self.find_loop()) is not None and loop.is_training:
            follow_first_worker()
            yield from loop.evaluation_batches(self.batches)
        elif engine.size() == 1:
            yield from self.batches
        else:
            follow_first_worker()
            engine.install_new_kernels()
            device = torch.device(engine.device())
            loader = BatchLoader(GlobalGenerators(), device, engine.first_shares, lambda: False)
            with compilation.suspended():
                yield from (loaded.batch for loaded in loader.load(self.batches, 0))


class TrainingLoader(LoaderProxy):
    """Knows its position in a pass, so that another attempt can go on from there."""

    def __init__(self, source: Any, find_loop: FindLoop, is_first: bool = True) -> None:
        """Of several loaders that feed one loop, the first one's passes are the epochs."""
        super().__init__(source, find_loop)
        self.is_first = is_first
        self.position: dict[str, Any] = {}
        self.stored_position: dict[str, Any] | None = None  # where the next pass is to begin
        self.skipped = 0  # by the next pass, at the trainer's wish
        self.ahead: deque[ShardedBatch] = deque()  # These are loaded, and have had no step yet.

    def take_step(self) -> ShardedBatch:
        self.position = self.position | {"taken": self.position["taken"] + 1}
        return self.ahead.popleft()

    def __iter__(self) -> Iterator[Any]:
        follow_first_worker()
        batches = self.batches
        seed = draw_seed(batches) if has_index_batches(batches) else None
        self.position = self.stored_position or {"seed": seed, "taken": self.skipped}
        self.stored_position, self.skipped = None, 0
        self.ahead.clear()
        return self.load(batches)

    def load(self, batches: Any) -> Iterator[Any]:
        loop = self.find_loop()
        assert loop is not None, "a trainer takes its first batch once it has optimizers"
        state, position = loop.state, self.position
        loop.resume()
        if self.is_first:
            loop.begin_epoch(length_of(self.source), position["taken"])
        tracker, loader = state.loader_state(batches), loop.batch_loader()
        tracker.apply(position.get("loader", {}))
        if "generators" in position and position["taken"] > 0:
            now = [state.generators()]
            loader.before_batch = lambda: state.set_generators(now.pop()) if now else None
            state.set_generators(position["generators"])
        else:
            start = {"generators": state.generators(), "loader": tracker.values(lambda *_: True)}
            self.position = position | start
            loop.before_batch()
        for loaded in loader.load(batches, position["taken"], position["seed"]):
            self.ahead.append(replace(loaded, batch=None))
            yield loaded.batch
            loop.before_batch()
