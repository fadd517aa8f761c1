"""Runs PyTorch's op_db samples on sharded tensors, in three workers, against the plain results."""

import itertools
import warnings
from collections import Counter
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from abreast._native import engine

# Their values are not defined, or are compiled for a GPU.
UNDEFINED = ("empty", "new_empty", "jiterator_", "resize_", "resize_as_")


class Recorder(TorchDispatchMode):
    """Notes the operators of a plain run that have rules."""

    def __init__(self):
        super().__init__()
        self.ruled = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if engine.has_rule(function._schema.name, function._schema.overload_name):
            self.ruled.add(function._schema.name)
        return function(*args, **(kwargs or {}))


def is_dense(value):
    return torch.is_tensor(value) and value.layout == torch.strided


def copied(value):
    """A new leaf, with the same order of axes in memory."""
    if not is_dense(value):
        return value
    return value.detach().resolve_conj().clone().requires_grad_(value.requires_grad)


def sharded(tensor, axis, shares):
    rows = tensor.detach().narrow(axis, sum(shares[: engine.rank()]), shares[engine.rank()])
    made = engine.from_rows([rows.clone()], [axis], shares, [list(tensor.stride())])[0]
    return made.requires_grad_(tensor.requires_grad)


def partial(tensor):
    """Three terms that add up to it. Only a backward pass leaves them apart."""
    terms = torch.stack([tensor.detach() * part for part in (0.25, 0.5, 0.25)])
    return sharded(terms, 0, [1, 1, 1]).sum(0)


def in_backward(function):
    results = []
    root = torch.ones((), requires_grad=True)
    root.register_hook(lambda _: results.append(function()))
    root.backward()
    return results[0]


@dataclass(frozen=True)
class Placement:
    leaf: int
    axis: int | None  # It is None for a partial sum.
    shares: tuple = ()
    with_others: bool = False  # Any other operand with an axis of that size is sharded too.

    def apply(self, leaves):
        def place(index, leaf):
            if not is_dense(leaf) or leaf.numel() == 0:
                return leaf
            if index == self.leaf:
                return (
                    partial(leaf) if self.axis is None else sharded(leaf, self.axis, [*self.shares])
                )
            axes = [i for i, size in enumerate(leaf.shape) if size == sum(self.shares)]
            if self.with_others and axes:
                return sharded(leaf, self.axis if self.axis in axes else axes[-1], [*self.shares])
            return leaf

        return [place(index, leaf) for index, leaf in enumerate(leaves)]


def placements(leaves, is_thorough):
    tensors = [i for i, leaf in enumerate(leaves) if is_dense(leaf) and leaf.numel() > 0][:4]
    for index in tensors:
        for axis, size in enumerate(leaves[index].shape):
            if size < 2:
                continue
            yield Placement(index, axis, (0, 1, size - 1), with_others=index == tensors[0])
            if not is_thorough:
                break
            yield Placement(index, axis, (size - size // 3 * 2, size // 3, size // 3))
        if is_thorough and leaves[index].is_floating_point():
            yield Placement(index, None)


def run(function, leaves, structure, is_in_place):
    """Returns the results, the gradients, and the operands as they are afterwards."""
    operands = [x.clone() if is_in_place and is_dense(x) else x for x in leaves]
    first, arguments, keywords = pytree.tree_unflatten(operands, structure)
    torch.manual_seed(0)
    results = pytree.tree_leaves(function(first, *arguments, **keywords))
    roots = [x for x in results if is_dense(x) and x.requires_grad and not x.is_complex()]
    wanted = [x for x in leaves if is_dense(x) and x.requires_grad]
    gradients = []
    if roots and wanted and torch.is_grad_enabled():
        # The squares make the arriving gradients lie as the results do.
        loss = sum((x * x.detach().cos()).sum() for x in roots)
        gradients = list(torch.autograd.grad(loss, wanted, allow_unused=True))
    return results, gradients, operands


def layout_of(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def aliases(result, operands):
    return [is_dense(x) and torch._C._is_alias_of(result, x) for x in operands]


def compare(actual, expected, placement):
    for got, wanted in zip(actual[0], expected[0], strict=True):
        if is_dense(wanted) and wanted.numel() > 0 and placement.axis is not None:
            assert aliases(got, actual[2]) == aliases(wanted, expected[2]), "aliasing"
            assert layout_of(got) == layout_of(wanted), f"strides {got.stride()} {wanted.stride()}"
    for kind, ours, theirs in zip(
        ("values", "gradients", "operands"), actual, expected, strict=True
    ):
        for got, wanted in zip(ours, theirs, strict=True):
            if torch.is_tensor(wanted) or isinstance(wanted, int | float | complex):
                whole = engine.whole(got, "test") if torch.is_tensor(got) else got
                torch.testing.assert_close(
                    whole, wanted, equal_nan=True, msg=lambda text, kind=kind: f"{kind}: {text}"
                )


def spread(samples, most):
    return samples[:: -(-len(samples) // most)] if samples and most else samples


def check_operator(op, most_samples, found):
    dtypes = [
        x for x in (torch.float64, torch.float32, torch.int64, torch.complex128) if x in op.dtypes
    ]
    if not dtypes:  # It is for a GPU, or only for half precision.
        return
    torch.manual_seed(0)
    needs_gradients = op.supports_autograd and dtypes[0].is_floating_point
    samples = list(op.sample_inputs("cpu", dtypes[0], requires_grad=needs_gradients))
    for sample in spread(samples, most_samples):
        given, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        for function in filter(None, (op.op, op.inplace_variant)):
            is_in_place = function is op.inplace_variant
            try:
                with Recorder() as recorder:
                    run(function, list(map(copied, given)), structure, is_in_place)
                expected = run(function, list(map(copied, given)), structure, is_in_place)
            except (RuntimeError, TypeError, ValueError):
                continue  # A sample need not suit the in-place form.
            for placement in placements(given, is_thorough=bool(recorder.ruled)):

                def attempt(
                    function=function,
                    placement=placement,
                    given=given,
                    structure=structure,
                    is_in_place=is_in_place,
                ):
                    return run(
                        function, placement.apply(list(map(copied, given))), structure, is_in_place
                    )

                found.note(op, f"{sample.summary()} {placement} {is_in_place=}")
                try:
                    if placement.axis is None:
                        actual = in_backward(attempt)
                        compare(
                            (actual[0], [], actual[2]), (expected[0], [], expected[2]), placement
                        )
                        continue
                    actual = attempt()
                    if not engine.is_whole(actual[2][placement.leaf]):
                        found.divided |= recorder.ruled
                    compare(actual, expected, placement)
                except Exception as error:
                    found.failures.setdefault(found.name, f"{found.case}\n{str(error)[:400]}")


class Findings:
    def __init__(self, log):
        self.log = log
        self.cases = Counter()
        self.divided = set()  # These operators have run without a gather.
        self.failures = {}

    def note(self, op, case):
        """Keeps the case in a file, since a crash or a hang leaves nothing else."""
        self.name, self.case = op.full_name, case
        self.cases[op.full_name] += 1
        self.log.seek(0)
        print(op.full_name, case, file=self.log, flush=True)
        self.log.truncate()


def check_operators(is_wanted, most_samples, log):
    warnings.simplefilter("ignore")
    found = Findings(log)
    for op in itertools.filterfalse(lambda op: op.name.startswith(UNDEFINED), op_db):
        if is_wanted(op.full_name):
            engine.tick()
            check_operator(op, most_samples, found)
    return found
