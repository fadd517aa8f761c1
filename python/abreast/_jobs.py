"""fit(), evaluate(), predict() and plan()."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from abreast import _data, _installation, _mixed_precision, _placement, _program, _trees
from abreast._callbacks import Callbacks
from abreast._keras_records import PORTING
from abreast._native import engine
from abreast._options import spell
from abreast._trainee import ModuleTrainee, Trainee
from abreast._weights import is_keras
from abreast._worker import Cargo
from abreast.errors import InputError

Report = dict[str, Any]
IS_STALE = "_abreast_is_stale"


def trainee_of(model: Any) -> Trainee:
    if isinstance(model, str | os.PathLike):
        return Trainee(model)
    if getattr(model, "__dict__", {}).get(IS_STALE):
        raise InputError(
            "this host had no part in the model's last training, so it lacks the weights"
        )
    if is_keras(model):
        from abreast._keras_trainee import KerasTrainee

        return KerasTrainee(model)
    if isinstance(model, torch.nn.Module):
        return ModuleTrainee(model)
    kind = type(model)
    if any(base.__module__.startswith(("tf_keras", "tensorflow")) for base in kind.__mro__):
        raise InputError(
            f"{kind.__name__} is TensorFlow's, not Keras 3's",
            f"save it as .h5 and give the path; or {PORTING}",
        )
    raise InputError(
        f"a {kind.__name__} is neither a Keras model, nor a torch.nn.Module, nor a path"
    )


class Job:
    def __init__(
        self, task: engine.Task, model: Any, x: Any, y: Any, options: dict[str, Any], folder: Path
    ) -> None:
        if _program.is_worker:
            raise InputError(
                "this script is running on every device already",
                "leave abreast.start() out: fit() starts its own workers",
            )
        self.folder = folder
        self.trainee = trainee_of(model)
        self.cargo = Cargo(steps_per_epoch=options.pop("steps_per_epoch", None))
        self.trainee.take_options(options, self.cargo, has_loss=task != engine.Task.predict)
        facts = self.take_data(x, y, options)
        if options.get("precision") is None and isinstance(model, torch.nn.Module):
            options["precision"] = _mixed_precision.precision_around(model)
        self.request = engine.Request(task, spell(options))
        self.request.own.facts = facts
        self.request.own.has_data = self.cargo.data is not None
        self.trainee.send(self.request, self.cargo, folder)
        self.request.own.has_code = not self.cargo.is_empty()

    def take_data(self, x: Any, y: Any, options: dict[str, Any]) -> dict[str, str]:
        """Returns what tells a data set that is code from another."""
        cargo, facts = self.cargo, {}
        arrays = {"x": x, "y": y} | {
            name: options.pop(name, None)
            for name in ("sample_weight", "val_x", "val_y", "val_sample_weight")
        }
        if (held_out := options.pop("validation_data", None)) is not None:
            if arrays["val_x"] is not None:
                raise InputError("give validation_data or val_x, but not both")
            parts = (
                _trees.unpack(held_out)
                if isinstance(held_out, tuple | list)
                else (held_out, None, None)
            )
            arrays |= dict(zip(("val_x", "val_y", "val_sample_weight"), parts, strict=True))
        for prefix, place in (("", "data"), ("val_", "validation")):
            source = arrays[f"{prefix}x"]
            if source is None or _data.is_in_arrays(source):
                continue
            _data.check_source(source)
            if any(arrays[prefix + name] is not None for name in ("y", "sample_weight")):
                raise InputError("a data set gives its own labels and weights, so leave those out")
            setattr(cargo, place, source)
            facts[f"--{prefix.replace('_', '-')}x"] = _data.describe(source)
            arrays[f"{prefix}x"] = None
        self.check_data_options(options)
        if arrays["x"] is not None:
            cargo.nesting.inputs, cargo.nesting.labels = _trees.outline(x), _trees.outline(y)
        for name, tree in arrays.items():
            options[name] = _data.as_files(tree, self.folder, name, self.trainee.takes_names)
        return facts

    def check_data_options(self, options: dict[str, Any]) -> None:
        data = self.cargo.data
        is_stream = data is not None and not _data.is_by_sample(data) and not _data.is_batched(data)
        if (count := self.cargo.steps_per_epoch) is not None and (not is_stream or count < 1):
            raise InputError(
                "steps_per_epoch= is a count above 0, for data that is an iterable of batches"
            )
        if is_stream and options.get("shuffle"):
            raise InputError(
                "shuffle=True cannot reorder an iterable of batches", "shuffle inside it"
            )
        if self.cargo.validation is not None and options.get("validation_split"):
            raise InputError("give data to validate on, or validation_split, but not both")

    def run(self, callbacks: Callbacks | None = None, draft: int = -1) -> Any:
        command = (
            _installation.native_worker() if self.cargo.is_empty() else self.cargo.send(self.folder)
        )
        torch.cuda.empty_cache()  # what this process has finished with is the workers' to use
        sys.stdout.flush()
        sys.stderr.flush()
        try:
            text = self.request.run(command, callbacks.review if callbacks else None, draft)
        except Exception:
            if callbacks and callbacks.error:
                raise callbacks.error from None
            raise
        return None if text is None else json.loads(text)


@contextmanager
def job_for(
    task: engine.Task, model: Any, x: Any, y: Any, options: dict[str, Any]
) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(prefix="abreast-") as folder:
        yield Job(task, model, x, y, options, Path(folder))


def fit(
    model: Any, x: Any = None, y: Any = None, *, callbacks: Sequence[Any] = (), **options: Any
) -> Report | None:
    """Trains a Keras model or a torch.nn.Module on all devices, and leaves the weights in it.

    `x` and `y` are arrays, tensors or paths, alone or in a list or a dictionary. Or `x` is a
    map-style Dataset, a Keras PyDataset, or a function that returns an iterable of batches.

    The options are those of `abreast train`, such as epochs=, batch_size=, devices= and out=.
    Besides names, loss=, metrics= and optimizer= take the framework's own objects. There are also
    shuffle=, validation_data=, steps_per_epoch= and init=; docs/python.md has them all.

    Returns the report, as report.json has it. Under a cluster's launcher only the chief has one.
    """
    with job_for(engine.Task.train, model, x, y, options) as job:
        request, trainee, draft = job.request, job.trainee, job.folder / "draft"
        if not request.out and trainee.layers:
            request.out, request.own.is_out_temporary = str(job.folder / "out"), True
        hooks = Callbacks(callbacks, trainee, draft)
        request.own.reviews = hooks.reviews()
        rank, tasks = request.task_among_hosts()
        with draft.open("w+b") as file:
            report: Report | None = job.run(hooks, file.fileno())
        if rank != 0:
            if draft.stat().st_size > 0:
                trainee.load_draft(draft)
            elif trainee.layers:
                vars(model)[IS_STALE] = True
            return None
        report = report or json.loads((Path(request.out) / "report.json").read_text())
        # The other hosts' optimizers would not have this one's state, were fit() called again.
        trainee.load_result(Path(request.out), with_optimizer=tasks == 1)
        _placement.note_devices(trainee.layers, report)
        hooks.end()
        return report


def evaluate(model: Any, x: Any = None, y: Any = None, **options: Any) -> dict[str, float] | None:
    """The loss and each metric, by name. It takes the options of `abreast evaluate`."""
    with job_for(engine.Task.evaluate, model, x, y, options) as job:
        report = job.run()
    return report and {
        name: value for name, value in report["history"][0].items() if name != "epoch"
    }


def predict(model: Any, x: Any = None, **options: Any) -> Any:
    """The outputs as an array, or a list or dictionary of them, with the samples first."""
    with job_for(engine.Task.predict, model, x, None, options) as job:
        job.request.out = job.request.out or str(job.folder / "outputs.npz")
        # If out= is a table, which has no shapes, the arrays come in this file too.
        arrays = job.folder / "arrays.npz"
        with arrays.open("w+b") as file:
            if job.run(None, file.fileno()) is None:
                return None
        stored = np.load(arrays if arrays.stat().st_size > 0 else job.request.out)
        if isinstance(stored, np.ndarray):
            return stored
        with stored:
            outputs = dict(stored)
    is_named = (
        isinstance(getattr(model, "_outputs_struct", None), dict)
        if is_keras(model)
        else "output_0" not in outputs
    )
    if len(outputs) == 1 and not (is_named and job.trainee.layers):
        return next(iter(outputs.values()))
    return outputs if is_named else list(outputs.values())


def plan(model: Any, x: Any = None, y: Any = None, **options: Any) -> dict[str, Any] | None:
    """Measures the devices and explains what fit() would do, as `abreast plan --json` does."""
    with job_for(engine.Task.plan, model, x, y, options) as job:
        explanation: dict[str, Any] | None = job.run()
    return explanation
