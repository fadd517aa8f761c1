"""The running script: its variables, and the text of its training loop."""

import ast
import ctypes
import dis
import functools
import linecache
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

from abreast._identity import fingerprint
from abreast._objects import Holder, is_users_file


def frames() -> list[FrameType]:
    """Those of the user's code that led here, outermost first."""
    found = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_users_file(frame.f_code.co_filename):
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


def has_returned(frame: FrameType) -> bool:
    """Of one that has ended: whether it reached its end, and was not left by an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def set_local(frame: FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # where f_locals is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def scopes() -> dict[str, Holder]:
    """Outermost first. The main script's globals are under the empty name."""

    def globals_in(scope: dict[str, Any]) -> Holder:
        return Holder.of(None, scope, [key for key in scope if not key.startswith("__")])

    main = vars(sys.modules["__main__"])
    found = {"": globals_in(main)}
    for frame in frames():
        if frame.f_globals is not main:
            found[frame.f_globals.get("__name__", "?")] = globals_in(frame.f_globals)
        if frame.f_locals is not frame.f_globals:
            put = functools.partial(set_local, frame)
            found[f"{frame.f_code.co_name}()"] = Holder(None, dict(frame.f_locals), put)
    return found


@functools.cache
def loops_in(path: str) -> list[ast.For]:
    tree = ast.parse("".join(linecache.getlines(path)))
    return [node for node in ast.walk(tree) if isinstance(node, ast.For)]


def names(*nodes: ast.AST, use: type = ast.Load) -> set[str]:
    found = (x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name))
    return {name.id for name in found if isinstance(name.ctx, use)}


def calls(node: ast.AST, *wanted: str) -> list[ast.Call]:
    return [
        call
        for call in ast.walk(node)
        if isinstance(call, ast.Call)
        and getattr(call.func, "attr", getattr(call.func, "id", "")) in wanted
    ]


@functools.cache
def digest_of(loop: ast.For) -> str:
    """Of its body, without comments, layout or printing."""
    is_print = [isinstance(x, ast.Expr) and x.value in calls(x, "print") for x in loop.body]
    return fingerprint(
        [ast.unparse(x) for x, skips in zip(loop.body, is_print, strict=True) if not skips]
    )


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

    def loss_names(self) -> set[str]:
        """Of all that goes into a backward pass or a step."""
        found = names(*(x for call in calls(self.statement, "backward", "step") for x in call.args))
        kinds = ast.Assign | ast.AugAssign | ast.AnnAssign
        assignments = [x for x in ast.walk(self.statement) if isinstance(x, kinds)]
        for _ in assignments:
            found |= names(*(x for x in assignments if names(x, use=ast.Store) & found))
        return found

    def input_names(self) -> set[str]:
        """Of what its data and its loss come from."""
        own = names(*self.statement.body, self.statement.target, use=ast.Store)
        return (self.loss_names() | names(self.statement.iter)) - own

    def decisive_counter(self) -> str | None:
        """The variable of an enumerate(), if the steps or the loss depend on it."""
        target = self.statement.target
        if not (calls(self.statement.iter, "enumerate") and isinstance(target, ast.Tuple)):
            return None
        counter = getattr(target.elts[0], "id", None)
        branches = [x for x in ast.walk(self.statement) if isinstance(x, ast.If)]
        tests = [x.test for x in branches if calls(x, "step", "backward", "zero_grad")]
        return counter if counter in names(*tests) | self.loss_names() else None
