"""Splits an exported graph into segments that can run on different devices.

A cut is allowed where every value that crosses it has one row per sample, since the two sides may
divide the batch differently. Values that depend only on the batch size, such as positions and
causal masks, do not cross. Each side computes its own.
"""

import functools
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from abreast.errors import InputError

LAYER = "abreast_layer"


@dataclass(frozen=True)
class Activation:
    """The layout of a value in the trace. Between segments, its batch axis comes first."""

    axis: int
    shape: tuple[int, ...]  # This is the shape of one sample.
    dtype: torch.dtype
    # This is the order of its axes in memory, which later views may rely on.
    order: tuple[int, ...]

    def leave(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(self.axis, 0) if self.axis else tensor

    def enter(self, tensor: Tensor) -> Tensor:
        if tensor.shape[1:] != self.shape:
            raise InputError(
                f"the model was split for values of shape {self.shape}, and has met "
                f"{tuple(tensor.shape[1:])}",
                "a split model needs samples of one shape: pad them to one length",
            )
        tensor = tensor.movedim(0, self.axis) if self.axis else tensor
        if self.order == tuple(range(tensor.dim())):
            return tensor.contiguous()
        return (
            tensor.permute(self.order).contiguous().movedim(tuple(range(tensor.dim())), self.order)
        )


@dataclass
class Segment:
    layers: list[str]
    recipe: str
    parameters: list[int]
    inputs: list[int]  # These index the model's inputs, followed by all earlier segments' outputs.
    entering: list[Activation]
    leaving: list[Activation]
    function: Callable[..., Sequence[Tensor]]

    @property
    def example_outputs(self) -> list[Tensor]:
        return [torch.empty((), dtype=c.dtype).expand(2, *c.shape) for c in self.leaving]

    def run(self, weights: Mapping[int, Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        given = [
            *(weights[index] for index in self.parameters),
            *map(Activation.enter, self.entering, inputs),
        ]
        return list(map(Activation.leave, self.leaving, self.function(len(inputs[0]), *given)))

    def can_replace(self, other: "Segment") -> bool:
        shapes = [[crossing.shape for crossing in segment.leaving] for segment in (self, other)]
        return (
            self.inputs == other.inputs
            and shapes[0] == shapes[1]
            and set(self.parameters) <= set(other.parameters)
        )


def first_alias(node: fx.Node) -> Any:
    """Returns the alias info of the first argument, if the result shares that argument's memory."""
    arguments = (
        node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else []
    )
    return (
        arguments[0].alias_info
        if arguments and node.args and isinstance(node.args[0], fx.Node)
        else None
    )


def viewed(node: Any) -> list[fx.Node]:
    """Returns the node, and all nodes that it is a view of."""
    alias = first_alias(node)
    is_item = node.op == "call_function" and getattr(node.target, "__name__", "") == "getitem"
    return [node, *viewed(node.args[0])] if is_item or (alias and not alias.is_write) else [node]


class GraphSplitter:
    def __init__(self, program: ExportedProgram, weight_count: int) -> None:
        self.root = program.graph_module
        nodes = list(program.graph.nodes)
        specs = dict(zip(nodes, program.graph_signature.input_specs, strict=False))
        given = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        self.constants = {
            n: program.constants[s.target or ""] for n, s in specs.items() if n not in given
        }
        self.weights = {node: index for index, node in enumerate(given[:weight_count])}
        self.values = {node: index for index, node in enumerate(given[weight_count:])}
        self.batch = {node.meta["val"].shape[0].node.expr for node in self.values}
        self.results: list[fx.Node] = list(program.graph.output_node().args[0])
        body = [
            n
            for n in nodes
            if n.op not in ("placeholder", "output") and "_assert" not in str(n.target)
        ]

        # These record what is modified in place, and the last operation to modify it through a
        # view.
        self.changed: set[fx.Node] = set()
        self.changed_through_view: dict[fx.Node, fx.Node] = {}
        for node in body:
            if (alias := first_alias(node)) and alias.is_write:
                chain = viewed(node.args[0])
                self.changed.update(chain)
                self.changed_through_view.update(
                    dict.fromkeys(chain if len(chain) > 1 else [], node)
                )
        self.free = set(self.constants)
        for node in body:
            if self.is_free(node):
                self.free.add(node)
        self.steps = [node for node in body if node not in self.free]

    def size_formula(self, node: fx.Node) -> Any:
        value = node.meta.get("val")
        is_size = isinstance(value, torch.SymInt) and value.node.expr.free_symbols <= self.batch
        return value.node.expr if is_size else None  # type: ignore[union-attr]

    def is_free(self, node: fx.Node) -> bool:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random or node in self.changed_through_view:
            return False
        return self.size_formula(node) is not None or self.free.issuperset(node.all_input_nodes)

    def crossing(self, node: fx.Node) -> Activation | None:
        value = node.meta.get("val")
        if not isinstance(value, Tensor):
            return None
        sizes: list[Any] = list(value.shape)
        open_axes = [
            axis
            for axis, size in enumerate(sizes)
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        ]
        if len(open_axes) != 1 or sizes.pop(open_axes[0]).node.expr not in self.batch:
            return None
        strides: list[Any] = [
            s.node.hint if isinstance(s, torch.SymInt) else s for s in value.stride()
        ]
        order = (
            sorted(range(value.dim()), key=lambda axis: -strides[axis])
            if all(strides)
            else range(value.dim())
        )
        return Activation(open_axes[0], tuple(map(int, sizes)), value.dtype, tuple(order))

    def runs(self, starters: Collection[str]) -> list[list[fx.Node]]:
        """Groups the operations into runs.

        A new run begins at each of these layers, or as soon after it as a cut is allowed.
        """
        place = {node: index for index, node in enumerate(self.steps)}
        last_use = {
            node: len(place)
            if node in self.results
            else max((place.get(u, -1) for u in node.users), default=-1)
            for node in self.steps
        }
        runs: list[list[fx.Node]] = [[]]
        current, is_due, blocked_until = None, False, -1
        for index, node in enumerate(self.steps):
            layer = node.meta.get("custom", {}).get(LAYER)
            if layer in starters:
                is_due |= current not in (None, layer)
                current = layer
            is_layers = layer is not None
            if is_due and is_layers and index > blocked_until:
                runs.append([])
                is_due = False
            runs[-1].append(node)
            if self.crossing(node) is None:
                blocked_until = max(blocked_until, last_use[node])
            if node in self.changed_through_view:
                blocked_until = max(blocked_until, place[self.changed_through_view[node]])
        return runs

    def segment(self, run: list[fx.Node], is_last: bool) -> Segment:
        inside = set(run)

        def later(node: fx.Node) -> bool:
            return node in self.results or any(
                u not in inside and u not in self.free and u in self.steps for u in node.users
            )

        outputs = self.results if is_last else [node for node in run if later(node)]
        read = dict.fromkeys(
            source for node in run for source in node.all_input_nodes
        ) | dict.fromkeys(outputs)
        weights = [node for node in read if node in self.weights]
        inputs = [node for node in read if node in self.values] or [next(iter(self.values))]

        graph = fx.Graph()
        size = graph.placeholder("samples")
        made = {node: graph.placeholder(node.name) for node in weights + inputs}
        for node in self.changed.intersection(inputs):
            made[node] = graph.call_method("clone", (made[node],))

        def make(node: fx.Node) -> fx.Node:
            if node in made:
                return made[node]
            if (formula := self.size_formula(node)) is not None:
                made[node] = graph.call_function(self.evaluator(formula), (size,))
            elif node in self.constants:
                setattr(self.root, node.name, self.constants[node])
                made[node] = graph.get_attr(node.name)
            else:
                made[node] = graph.node_copy(node, make)
            return made[node]

        for node in run:
            make(node)
        graph.output([make(node) for node in outputs])
        crossings = [self.crossing(node) for node in inputs + outputs]
        if None in crossings:
            raise InputError(
                "the model cannot be split, because an output's shape depends on the data"
            )
        known: list[Activation] = crossings  # type: ignore[assignment]
        ids = [self.values[node] for node in inputs]
        if not is_last:
            self.values.update(
                {node: len(self.values) + index for index, node in enumerate(outputs)}
            )
        names = (node.meta.get("custom", {}).get(LAYER) for node in run)
        recipe = [(node.target, fx.map_arg((node.args, node.kwargs), lambda _: "")) for node in run]
        return Segment(
            [name for name in dict.fromkeys(names) if name],
            hashlib.sha256(repr((recipe, known)).encode()).hexdigest()[:16],
            [self.weights[node] for node in weights],
            ids,
            known[: len(inputs)],
            known[len(inputs) :],
            fx.GraphModule(self.root, graph).forward,
        )

    def evaluator(self, formula: Any) -> Callable[[int], int]:
        symbols = self.batch
        cached = functools.cache(lambda samples: int(formula.subs(dict.fromkeys(symbols, samples))))

        def size_for(samples: int) -> int:
            return cached(samples)

        return size_for


def split_into_segments(
    program: ExportedProgram, weight_count: int, starters: Collection[str]
) -> list[Segment]:
    """Splits a program whose inputs are `weight_count` weights, followed by the model's inputs."""
    splitter = GraphSplitter(program, weight_count)
    runs = splitter.runs(starters)
    return [splitter.segment(run, run is runs[-1]) for run in runs]
