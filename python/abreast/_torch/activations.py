"""Measures the memory that a module's activations take, before its weights are on the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import backward  # A loop replaces the attribute, to watch the script.

from abreast._native import engine
from abreast._sharding.compilation import compilation
from abreast._state.tracker import is_small
from abreast._torch import recomputation
from abreast._torch.outputs import tensors_in
from abreast._torch.recomputation import BlockCall
from abreast._torch.runner import ModuleRunner, placeholder_for
from abreast._utils import amp

MakeWeight = Callable[[list[int], Tensor], Tensor]
UNKNOWN = -1


def stand_in_loss(output: Any) -> Tensor | None:
    """Returns the model's own loss, or else one that takes as much memory as a cross-entropy."""
    tensors = [x for x in tensors_in(output) if x.requires_grad and x.is_floating_point()]
    terms = [x for x in tensors if x.dim() == 0] or [x.log_softmax(-1).mean() for x in tensors]
    return torch.stack([term.float() for term in terms]).sum() if terms else None


def are_alike(first: Any, second: Any) -> bool:
    pairs = zip(tensors_in(first), tensors_in(second), strict=True)
    with torch.no_grad():
        return all(bool((x.ne(y) & x.eq(x)).sum() == 0) for x, y in pairs)


class ActivationTrial:
    """Runs the model forward and backward once, on weights that take no memory."""

    def __init__(self, model: ModuleRunner) -> None:
        self.model = model
        # It runs the model, given this worker's number of samples. It is None if there is no batch.
        self.call: Callable[[int], Any] | None = None
        # This is a number of samples, their peak, and then the bytes of each block.
        self.measured: list[int] = []

    def measure(self, samples: int, make_weight: MakeWeight) -> tuple[int, list[int]]:
        """Returns the peak with all blocks recomputed, and what each adds if it is not."""
        blocks = recomputation.repeated_blocks(self.model.model)
        call, self.call = self.call, None
        found = self.run(call, samples, blocks, make_weight) if call else None
        if found is not None:
            self.measured = max(x.tolist() for x in engine.gather(torch.tensor([samples, *found])))
        elif len(self.measured) == 2 + len(blocks):
            found = [x * max(1, samples) // self.measured[0] for x in self.measured[1:]]
        return (found[0], found[1:]) if found else (UNKNOWN, [1] * len(blocks))

    def run(
        self, call: Callable[[int], Any], samples: int, blocks: list[nn.Module], make: MakeWeight
    ) -> list[int] | None:
        model = self.model
        weights, nodes = [], []
        for weight in model.weights.stored:
            if weight.is_buffer:
                weights.append(placeholder_for(weight, model.device))
                continue
            like = torch.empty(0, dtype=weight.dtype, device=model.device)
            weights.append(make(list(weight.shape), like))
            if weight.tensor.requires_grad:
                nodes.append(torch.autograd.graph.get_gradient_edge(weights[-1].requires_grad_()))
                nodes[-1].node.register_prehook(lambda _: (None,))
        # The last block's activations are needed at once, so recomputing it would save little.
        saved = dict.fromkeys(blocks[:-1], 0)
        peak: int | None = None
        with model.state.preserved(), compilation.suspended():
            model.bind(weights)
            try:
                peak = self.peak_of(lambda: call(samples), saved)
            except Exception as error:  # The model may refuse weights that are made up.
                engine.raise_if_engines(error)
                engine.note(f"the model's activations could not be measured: {error!r:.200}")
            finally:
                model.bind([])
        if not all(engine.gather(torch.tensor(peak is not None, device="cpu"))):
            return None
        return [peak or 0, *(max(0, saved.get(block, 0)) for block in blocks)]

    def peak_of(self, call: Callable[[], Any], saved: dict[nn.Module, int]) -> int:
        def run_block(block: nn.Module, call: BlockCall) -> Any:
            size, first = self.try_block(block, call)
            if size is None or saved[block] < 0:
                saved[block] = -1
                return call.run()
            output = call.run_without_saving()
            saved[block] = saved[block] + size if are_alike(first, output) else -1
            return output

        start = engine.used_bytes()
        engine.reset_peak()
        with recomputation.intercepting(saved, run_block), torch.set_grad_enabled(engine.trains()):
            with amp.autocast(self.model.device, self.model.autocast_type):
                output = call()
            if (loss := stand_in_loss(output)) is not None:
                backward(loss)
        return engine.peak_bytes() - start

    @staticmethod
    def try_block(block: nn.Module, call: BlockCall) -> tuple[int | None, Any]:
        """Returns the bytes that it saves, or None if it cannot be run twice, and its output."""
        shared = [*call.tensors, *(x for x in block.buffers() if not is_small(x))]
        versions = [x._version for x in shared]
        kept: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: kept[0]):
            output = call.replay()
        before = engine.used_bytes()
        kept.clear()
        size = before - engine.used_bytes()
        return size if versions == [x._version for x in shared] else None, output
