"""Inspects the running script: its variables, and the source of its training loop."""

import ast
import copy
import ctypes
import dis
import functools
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from abreast._state.identity import fingerprint
from abreast._state.object_graph import Scope, is_user_file

# A reference is a variable's name followed by attributes and keys, as in args.clip.
Reference = tuple[Any, ...]
UPDATES = ("backward", "step", "zero_grad", "clip_grad_norm_", "clip_grad_value_")
LOGGING = (
    *("print", "pprint", "write", "flush", "log", "debug", "info", "warning", "log_metric"),
    *("log_metrics", "add_scalar", "add_scalars", "set_description", "set_postfix"),
)

# Once a step has been undone, these stand for the frames that the script had before it.
pinned_namespaces: dict[str, tuple[dict[str, Any], FrameType | None]] = {}


def frames() -> list[FrameType]:
    """Returns the stack frames that are in the user's code, outermost first."""
    found = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


def has_returned(frame: FrameType) -> bool:
    """Returns whether a finished frame returned normally, and was not left by an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def set_local(frame: FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # Before Python 3.13, f_locals is a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def namespaces() -> dict[str, tuple[dict[str, Any], FrameType | None]]:
    """Returns the script's variables, outermost first. Each copy of a frame's has that frame.

    The main script's globals have the empty name.
    """
    main = vars(sys.modules["__main__"])
    found: dict[str, tuple[dict[str, Any], FrameType | None]] = {"": (main, None)}
    for frame in frames():
        if frame.f_globals is not main:
            found[frame.f_globals.get("__name__", "?")] = frame.f_globals, None
        if frame.f_locals is not frame.f_globals:
            found[f"{frame.f_code.co_name}()"] = dict(frame.f_locals), frame
    return found


def scopes() -> dict[str, Scope]:
    found = {}
    for title, (variables, frame) in (pinned_namespaces or namespaces()).items():
        if frame is None:
            names = [name for name in variables if not name.startswith("__")]
            found[title] = Scope.of(None, variables, names)
        else:
            found[title] = Scope(None, dict(variables), functools.partial(set_local, frame))
    return found


@functools.cache
def tree_of(path: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(path)))


@functools.cache
def loops_in(path: str) -> list[ast.For]:
    return [node for node in ast.walk(tree_of(path)) if isinstance(node, ast.For)]


def names(*nodes: ast.AST, use: type = ast.Load) -> set[str]:
    found = (x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name))
    return {name.id for name in found if isinstance(name.ctx, use)}


def reference(node: ast.AST) -> Reference | None:
    match node:
        case ast.Name(name, ast.Load()):
            return (name,)
        case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(key)):
            return (*start, key) if (start := reference(owner)) else None
    return None


def references(node: ast.AST) -> set[Reference]:
    if found := reference(node):
        return {found}
    # A progress bar's options affect only its display.
    is_bar = isinstance(node, ast.Call) and callee(node) == "tqdm"
    children = (x for x in ast.iter_child_nodes(node) if not (is_bar and type(x) is ast.keyword))
    return {x for child in children for x in references(child)}


def callee(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", getattr(function, "id", ""))


def calls(node: ast.AST, *wanted: str) -> list[ast.Call]:
    return [x for x in ast.walk(node) if isinstance(x, ast.Call) and callee(x) in wanted]


def arguments_of(frame: FrameType, caller: FrameType) -> dict[str | None, ast.expr]:
    """Returns the expressions that a running function was called with, by parameter name."""
    code = frame.f_code
    parameters = [x for x in code.co_varnames[: code.co_argcount] if x != "self"]
    for call in calls(tree_of(caller.f_code.co_filename), code.co_name):
        if call.lineno <= caller.f_lineno <= (call.end_lineno or 0):
            keywords = {keyword.arg: keyword.value for keyword in call.keywords}
            return keywords | dict(zip(parameters, call.args, strict=False))
    return {}


def unconditional(body: list[ast.stmt]) -> Iterator[ast.AST]:
    """Yields the statements in order, with the parts of each `with` in its place."""
    for statement in body:
        if isinstance(statement, ast.With):
            yield from statement.items
            yield from unconditional(statement.body)
        else:
            yield statement


def rebound_in(loop: ast.For) -> dict[str, int]:
    """Returns the variables that each round sets before it reads them, with the line that does."""
    assigned = dict.fromkeys(names(loop.target, use=ast.Store), loop.lineno)
    carried: set[str] = set()
    for statement in unconditional(loop.body):
        carried |= names(statement) - assigned.keys()
        if isinstance(statement, ast.Assign):
            stored = names(*statement.targets, use=ast.Store)
            assigned = dict.fromkeys(stored, statement.lineno) | assigned
    return {name: line for name, line in assigned.items() if name not in carried}


class WithoutLogging(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if callee(node.value) in LOGGING and not calls(node, *UPDATES) else node

    def visit_If(self, node: ast.If) -> ast.If | None:
        self.generic_visit(node)
        return node if node.body or node.orelse or calls(node, *UPDATES) else None


@functools.cache
def digest_of(loop: ast.For) -> str:
    """Fingerprints the loop's body, ignoring comments, layout, printing and logging."""
    return fingerprint([ast.unparse(x) for x in WithoutLogging().visit(copy.deepcopy(loop)).body])


@dataclass(frozen=True)
class TrainingLoop:
    """The `for` statement that is asking for a batch."""

    statement: ast.For
    frame: FrameType

    @staticmethod
    def current() -> "TrainingLoop | None":
        for frame in frames()[::-1]:
            for loop in loops_in(frame.f_code.co_filename):
                if loop.lineno <= frame.f_lineno <= (loop.iter.end_lineno or 0):
                    return TrainingLoop(loop, frame)
        return None

    def with_sources(self, nodes: list[ast.AST]) -> list[ast.AST]:
        """Returns the nodes, and the assignments in the loop that they depend on."""
        sources: list[ast.AST] = []
        kinds = ast.Assign | ast.AugAssign | ast.AnnAssign
        assignments = [x for x in ast.walk(self.statement) if isinstance(x, kinds)]
        for _ in assignments:
            found = names(*nodes, *sources)
            sources = [x for x in assignments if names(x, use=ast.Store) & found]
        return nodes + sources

    def loss_names(self) -> set[str]:
        """Returns the names of all variables that feed a backward pass or a step."""
        steps = calls(self.statement, "backward", "step")
        return names(*self.with_sources([x for call in steps for x in call.args]))

    def update_terms(self) -> Iterator[ast.AST]:
        """Yields the expressions that decide how and when the weights are updated."""
        last = max((x.lineno for x in calls(self.statement, *UPDATES)), default=0)
        for node in ast.walk(self.statement):
            # PyTorch's in-place operations, such as clamp_(), end with an underscore.
            if isinstance(node, ast.Call) and (callee(node) in UPDATES or callee(node)[-1:] == "_"):
                yield from (*node.args, *node.keywords)
            elif isinstance(node, ast.For) and calls(node, *UPDATES):
                yield node.iter
            elif isinstance(node, ast.If):
                skips = isinstance(node.body[-1], ast.Continue) and node.lineno < last
                if skips or calls(node, *UPDATES):
                    yield node.test

    def inputs(self) -> set[Reference]:
        """Returns the references that the loop's data, loss and updates depend on."""
        assigned = names(*self.statement.body, self.statement.target, use=ast.Store)
        nodes = self.with_sources([self.statement.iter, *self.update_terms()])
        return {x for node in nodes for x in references(node) if x[0] not in assigned}

    def input_variables(self) -> Iterator[tuple[Reference, Any]]:
        """Yields inputs() with their values, and the callers' variables that were passed in."""
        wanted, stack = self.inputs(), frames()
        for depth in range(stack.index(self.frame), -1, -1):
            frame = stack[depth]
            scope = frame.f_globals | dict(frame.f_locals)
            yield from ((x, scope[x[0]]) for x in wanted if x[0] in scope)
            given = arguments_of(frame, stack[depth - 1]) if depth else {}
            passed = ((reference(given[name]), keys) for name, *keys in wanted if name in given)
            wanted = {(*start, *keys) for start, keys in passed if start}

    def rebound_names(self) -> frozenset[str]:
        """Returns the variables whose values at the end of a step no later step needs.

        They are the batch and what is computed from it, here and in a validation loop.
        """
        here, others = self.statement, set()
        for loop in loops_in(self.frame.f_code.co_filename):
            is_outer = loop.lineno < here.lineno <= (loop.end_lineno or 0)
            first = here.lineno if is_outer else 0
            others |= {name for name, line in rebound_in(loop).items() if line > first}
        return frozenset(rebound_in(here).keys() | (others - names(here)))

    def makes_step_call(self) -> bool:
        """Returns whether it takes batches from an object, and calls that object's step()."""

        def owners(node: ast.AST, method: str) -> set[Reference]:
            return {found[:-1] for x in calls(node, method) if (found := reference(x.func))}

        return bool(owners(self.statement.iter, "batches") & owners(self.statement, "step"))

    def decisive_counter(self) -> str | None:
        """Returns the counter variable of an enumerate(), if the steps or the loss depend on it."""
        target = self.statement.target
        if not (calls(self.statement.iter, "enumerate") and isinstance(target, ast.Tuple)):
            return None
        counter = getattr(target.elts[0], "id", None)
        branches = [x for x in ast.walk(self.statement) if isinstance(x, ast.If)]
        tests = [x.test for x in branches if calls(x, "step", "backward", "zero_grad")]
        return counter if counter in names(*tests) | self.loss_names() else None
