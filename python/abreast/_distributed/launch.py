"""Runs the user's script as the worker process on each device."""

import faulthandler
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import torch

from abreast._distributed import single_writer
from abreast._installation import PACKAGE_FOLDER
from abreast._native import engine
from abreast._sharding import tensors
from abreast._sharding.compilation import compilation
from abreast._utils import amp, rng
from abreast._utils.options import to_cli_options
from abreast.errors import InputError

SUPERVISE = """import json, sys
sys.path[:], job = json.loads(sys.argv[1])
from abreast._native import engine
engine.supervise(*job)"""

is_worker = False
has_started = False
forces_resume = False
is_seeded = False  # This is True if all random numbers drawn so far follow from the job's seed.


def start(**options: Any) -> None:
    """Runs this script again on each device. Call it at the top, before a custom loop.

    The process that was started becomes the supervisor, and exits when the workers have. The
    options are those of `abreast train`.
    """
    global has_started, forces_resume
    if has_started and options:
        raise InputError("the workers have started already", "give all options to abreast.start()")
    has_started = True
    forces_resume |= bool(options.pop("force_resume", False))
    # A child that multiprocessing has spawned imports the script again, and must not launch a job.
    if is_worker or getattr(multiprocessing.current_process(), "_inheriting", False):
        return
    main = sys.modules["__main__"]
    can_run_again = Path(getattr(main, "__file__", "")).is_file() or sys.argv[0] == "-c"
    if not can_run_again or "ipykernel" in sys.modules or hasattr(sys, "ps1"):
        raise InputError(
            "a custom loop runs its script once on each device, and this is no script",
            "put the loop in a file, or use abreast.fit(), which works in a notebook",
        )
    sys.stdout.flush()
    job = [sys.executable, *sys.orig_argv[1:]], to_cli_options(options)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        # The script has created a CUDA context, and only exec() frees all of its GPU memory.
        sys.stderr.flush()
        text = json.dumps([list(map(os.fspath, sys.path)), job])
        os.execv(sys.executable, [sys.executable, "-c", SUPERVISE, text])
    engine.supervise(*job)


def fail(error: BaseException) -> NoReturn:
    """Sends the error to the supervisor, which prints it once, without Abreast's own frames."""
    summary = traceback.TracebackException.from_exception(error)
    ours = (f"{PACKAGE_FOLDER}/", "<frozen runpy>")
    theirs = [frame for frame in summary.stack if not frame.filename.startswith(ours)]
    summary.stack = traceback.StackSummary.from_list(theirs or summary.stack)
    sys.stdout.flush()
    engine.fail(error, "".join(summary.format()).rstrip())


# It replaces a function of PyTorch, so torch.jit.script must be able to compile it.
def pack_by_lengths_on_host(
    x: torch.Tensor, lengths: torch.Tensor, batch_first: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Moves the lengths to the CPU, where PyTorch needs them, since whole batches go to the GPU."""
    return torch._pack_padded_sequence(x, lengths.cpu(), batch_first)


def join() -> None:
    """Joins the job. A worker calls it on import, so that the whole script runs on its device."""
    global is_worker, is_seeded
    unused = torch.Generator("cpu").manual_seed(torch.initial_seed()).get_state()
    is_seeded = rng.is_torch_seeded() or torch.equal(torch.get_rng_state(), unused)
    is_worker = engine.join()
    del os.environ["ABREAST_WORKER"]
    faulthandler.register(*engine.stack_signal_and_file(), all_threads=True)
    os.environ["KERAS_TORCH_DEVICE"] = engine.device()
    if engine.device() != "cpu":
        # CUDA would otherwise defer its seeding until first use.
        torch.cuda.init()  # type: ignore[no-untyped-call]
        torch._VF._pack_padded_sequence = pack_by_lengths_on_host  # type: ignore[assignment]
    amp.watch_scalers()
    single_writer.writer.install()
    rng.seed_all(engine.seed())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    tensors.install()
    compilation.watch()

    def report(_: object, error: BaseException, __: TracebackType | None) -> None:
        fail(error)

    sys.excepthook = report
