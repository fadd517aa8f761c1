"""Tells `abreast run` what one rank of a torch.distributed job is doing.

Python imports this at start-up, because its folder is first on PYTHONPATH. It must work with the
job's own Python and PyTorch, whatever their versions, and it changes no call's result.
"""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import functools
import importlib.machinery
import importlib.util
import inspect
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, Callable  # noqa: UP035

FOLDER = Path(__file__).parent
COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce", "all_to_all"),
    *("all_to_all_single", "barrier", "broadcast", "gather", "reduce", "reduce_scatter"),
    *("reduce_scatter_single", "reduce_scatter_tensor", "scatter"),
)
LIBRARIES = ("/site-packages/", "/dist-packages/", os.path.dirname(os.__file__), str(FOLDER), "<")  # noqa: PTH120
PR_SET_PDEATHSIG = 1


def source_line(frame: Any) -> str:
    """Returns the innermost line of the user's own code."""
    while frame.f_back is not None and any(x in frame.f_code.co_filename for x in LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"


class Rank:
    def __init__(self, c10d: Any, pipe: str) -> None:
        self.c10d = c10d
        self.torch = sys.modules["torch"]
        self.pipe = pipe
        self.descriptor: int | None = None
        self.process = 0
        self.is_in_call = False
        self.arrival = 0.0
        self.is_ending = threading.Event()

    def tell(self, *message: Any) -> None:
        if self.descriptor is not None and os.getpid() == self.process:
            os.write(self.descriptor, (json.dumps(message) + "\n").encode())

    def install(self) -> None:
        self.c10d.init_process_group = self.joining(self.c10d.init_process_group)
        for name in filter(functools.partial(hasattr, self.c10d), COLLECTIVES):
            setattr(self.c10d, name, self.logging(name, getattr(self.c10d, name)))

    def joining(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def init_process_group(*arguments: Any, **keywords: Any) -> Any:
            import multiprocessing

            call = inspect.signature(plain).bind(*arguments, **keywords)
            if multiprocessing.parent_process() is None:  # Otherwise it starts its own ranks.
                backend = str(call.arguments.get("backend") or "")
                if self.meet_launcher(backend) == "gloo" and (not backend or "nccl" in backend):
                    call.arguments["backend"] = "gloo"
            return plain(*call.args, **call.kwargs)

        return init_process_group

    def meet_launcher(self, backend: str) -> str:
        """Waits for the link test, takes on its route's settings, and returns the transport."""
        if self.descriptor is None:
            self.descriptor, self.process = os.open(self.pipe, os.O_WRONLY), os.getpid()
            self.start_watching()
            self.tell("joins", backend, self.process)
        while not (FOLDER / "route.json").exists():
            time.sleep(0.02)
        route = json.loads((FOLDER / "route.json").read_text())
        os.environ.update(route["variables"])
        if route["threads"]:
            self.torch.set_num_threads(route["threads"])
        return str(route["transport"])

    def start_watching(self) -> None:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        self.stack_file = (FOLDER / f"stack-{os.environ['RANK']}").open("a")
        faulthandler.register(signal.SIGURG, self.stack_file, all_threads=False)
        self.torch.autograd.backward = self.logging("backward", self.torch.autograd.backward)
        hook = sys.excepthook

        def raised(*error: Any) -> None:
            self.tell("raises", time.monotonic(), source_line(last_frame(error[2])))
            hook(*error)

        sys.excepthook = raised
        thread = threading.Thread(target=self.report_movement, daemon=True)
        thread.start()
        # A thread that wants the GIL after Python has ended aborts the process. So at exit ours is
        # stopped, and then Gloo's get time to release the tensors of their last collectives.
        atexit.register(time.sleep, 0.1)
        atexit.register(thread.join)
        atexit.register(self.is_ending.set)

    def sequence_number(self, group: Any) -> int | None:
        """Returns how many collectives the group has begun, if its back end counts them."""
        try:
            return int(group._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):
            return None

    def report_movement(self) -> None:
        known = None
        while not self.is_ending.is_set():
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            world = self.c10d.GroupMember.WORLD
            now = frame and (
                id(frame),
                frame.f_lasti,
                source_line(frame),
                self.sequence_number(world),
            )
            del frame, world  # Either could keep the script's tensors alive.
            if now and now != known:
                self.tell("moves", now[2], now[3] or 0)
            known = now
            self.is_ending.wait(0.5)

    def logging(self, name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
        names = list(inspect.signature(plain).parameters)
        place = names.index("group") if "group" in names else len(names)
        is_compiling = getattr(getattr(self.torch, "compiler", None), "is_compiling", lambda: False)

        @functools.wraps(plain)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if is_compiling() or self.is_in_call:
                return plain(*arguments, **keywords)
            given = arguments[place] if place < len(arguments) else keywords.get("group")
            group = given if given is not None else self.c10d.GroupMember.WORLD
            if (first := self.sequence_number(group)) is None:
                return plain(*arguments, **keywords)
            caller = sys._getframe(1)
            key = "" if group is self.c10d.GroupMember.WORLD else getattr(group, "group_name", "?")
            self.tell("calls", key, first, described(name, arguments, caller), source_line(caller))
            self.is_in_call, self.arrival = True, time.monotonic()
            hook = self.time_gradients(arguments[0]) if name == "backward" and arguments else None
            try:
                result = plain(*arguments, **keywords)
            finally:
                self.is_in_call = False
                if hook is not None:
                    hook.remove()
            self.tell("returns", key, self.sequence_number(group), self.arrival)
            return result

        return call

    def time_gradients(self, loss: Any) -> Any:
        """In a backward pass, a rank begins to wait only once it has its own gradients."""

        def arrive() -> None:
            self.arrival = time.monotonic()

        def begin(_: Any) -> None:
            self.torch.autograd.Variable._execution_engine.queue_callback(arrive)

        return loss.register_hook(begin) if getattr(loss, "grad_fn", None) is not None else None


def described(name: str, arguments: Any, caller: Any) -> str:
    """Returns what must be alike in all ranks. PyTorch's own calls may stand in for any other."""
    if any(x in caller.f_code.co_filename for x in ("/nn/parallel/", "/distributed/algorithms/")):
        return ""
    if (
        name in ("all_reduce", "broadcast", "reduce")
        and arguments
        and hasattr(arguments[0], "numel")
    ):
        return f"{name} of {arguments[0].numel()} {str(arguments[0].dtype).rpartition('.')[2]}"
    return name


def last_frame(trace: Any) -> Any:
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace.tb_frame if trace is not None else sys._getframe()


class ImportWatch:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "abreast":
            self.stand_down()
        if name != "torch.distributed.distributed_c10d" or "ABREAST_RANK" not in os.environ:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module: Any) -> None:
            execute(module)
            Rank(module, self.settings["pipe"]).install()

        spec.loader.exec_module = execute_and_wrap
        return spec

    def stand_down(self) -> None:
        """The program is one of Abreast's own, which starts its workers itself."""
        os.environ.pop("ABREAST_RANK", None)
        for name, (given, original) in self.settings["to_restore"].items():
            if os.environ.get(name) == given:
                os.environ.pop(name)
                os.environ.update({} if original is None else {name: original})


def import_the_hidden_one() -> None:
    """A Python may have a sitecustomize of its own."""
    sys.path[:] = [entry for entry in sys.path if entry != str(FOLDER)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


import_the_hidden_one()
if "ABREAST_RANK" in os.environ:
    sys.meta_path.insert(0, ImportWatch(json.loads(os.environ["ABREAST_RANK"])))
