"""fit(), evaluate(), predict() and plan()."""

import dataclasses
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from abreast import (
    _calls,
    _data,
    _identity,
    _installation,
    _mixed_precision,
    _placement,
    _program,
    _samples,
    _trees,
)
from abreast._callbacks import Callbacks, is_kerass
from abreast._keras_records import PORTING
from abreast._module_trainee import ModuleTrainee
from abreast._native import engine
from abreast._options import spell
from abreast._schedulers import EachEpoch, settings_of, take_schedulers
from abreast._sources import Length
from abreast._trainee import Trainee
from abreast._weights import is_keras
from abreast._worker import Cargo
from abreast.errors import InputError, NotFiniteError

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
        self.cargo = cargo = Cargo(trains=task in (engine.Task.train, engine.Task.plan))
        most = options.get("steps") if isinstance(options.get("steps"), int) else None
        cargo.lengths = (
            Length("steps_per_epoch", options.pop("steps_per_epoch", None), most),
            Length("validation_steps", options.pop("validation_steps", None)),
        )
        self.trainee.take_options(options, cargo, has_loss=task != engine.Task.predict)
        self.callbacks = list(options.pop("callbacks", ())) if task == engine.Task.train else []
        if task == engine.Task.train:
            others = cargo.objects() | {"callbacks": self.callbacks}
            cargo.schedulers, by_epoch = take_schedulers(cargo.optimizer, options, others)
            self.callbacks += by_epoch
        forces_resume = task == engine.Task.train and bool(options.pop("force_resume", False))
        facts = self.take_data(x, y, options)
        self.trainee.data_state = cargo.data_state()
        if options.get("precision") is None and isinstance(model, torch.nn.Module):
            options["precision"] = _mixed_precision.precision_around(model)
        self.request = engine.Request(task, spell(options))
        self.request.own.facts, self.request.own.forces_resume = facts, forces_resume
        self.request.own.has_data = self.cargo.data is not None
        batch = _samples.first_batch(cargo.data, self.arrays) if self.trainee.layers else None
        self.trainee.send(self.request, cargo, folder, batch)
        self.request.has_code = not self.cargo.is_empty()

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
        self.arrays = arrays["x"], arrays["y"], arrays["sample_weight"]
        cargo.has_small_numbers = (
            cargo.data is None
            and cargo.validation is None
            and all(map(_data.has_small_numbers, _trees.leaves([arrays["x"], arrays["val_x"]])))
        )
        if arrays["x"] is not None:
            cargo.nesting.inputs, cargo.nesting.labels = _trees.outline(x), _trees.outline(y)
        for name, tree in arrays.items():
            options[name] = _data.as_files(tree, self.folder, name, self.trainee.takes_names)
        return facts

    def check_data_options(self, options: dict[str, Any]) -> None:
        for source, length in zip(
            (self.cargo.data, self.cargo.validation), self.cargo.lengths, strict=True
        ):
            if length.given is not None and (not _data.is_stream(source) or length.given < 1):
                raise InputError(
                    f"{length.option}= is a count above 0, for data that is an iterable of batches"
                )
        if _data.is_stream(self.cargo.data) and options.get("shuffle"):
            raise InputError(
                "shuffle=True cannot reorder an iterable of batches", "shuffle inside it"
            )
        if self.cargo.validation is not None and options.get("validation_split"):
            raise InputError("give data to validate on, or validation_split, but not both")

    def describe_data(self) -> dict[str, str]:
        sources = {"the data": self.cargo.data, "the validation data": self.cargo.validation}
        facts = {x.option: str(x.given) for x in self.cargo.lengths if x.given}
        for name, source in sources.items():
            facts |= {} if source is None else _identity.describe_data(source, name)
        return facts

    def describe_schedules(self) -> dict[str, str]:
        """Those that callbacks follow."""
        facts: dict[str, str] = {}
        for callback in self.callbacks:
            if isinstance(callback, EachEpoch):
                facts |= settings_of(callback.schedulers)
            elif is_kerass(callback, "LearningRateScheduler"):
                facts |= _identity.describe({"the schedule": callback.schedule})
        return facts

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
    shuffle=, validation_data=, scheduler_interval= and a few more; docs/python.md has them all.

    Returns the report, as report.json has it. Under a cluster's launcher only the chief has one.
    """
    with job_for(engine.Task.train, model, x, y, options | {"callbacks": callbacks}) as job:
        request, trainee = job.request, job.trainee
        earlier = _calls.earlier(trainee)
        request.own.stream, earlier.count = earlier.count, earlier.count + 1
        if not request.out and trainee.layers:
            with temporary_out() as request.out:
                request.own.is_out_temporary = True
                return train(job)
        details = _calls.describe(trainee, request.out)
        whole = dataclasses.replace(
            details,
            code=details.code | job.describe_data(),
            tuning=details.tuning | job.describe_schedules(),
        )
        request.own.details = whole.for_engine()
        try:
            return train(job)
        finally:
            _calls.note_return(trainee, request.out, details)


@contextmanager
def temporary_out() -> Iterator[str]:
    """If the job is stopped or fails, its checkpoints stay, and it has said where."""
    out = Path(tempfile.mkdtemp(prefix="abreast-"))
    try:
        yield str(out)
    except BaseException:
        if not (out / "checkpoints").exists():
            shutil.rmtree(out)
        raise
    shutil.rmtree(out)


def train(job: Job) -> Report | None:
    request, trainee, draft, out = (
        job.request,
        job.trainee,
        job.folder / "draft",
        Path(job.request.out),
    )
    hooks = Callbacks(job.callbacks, trainee, draft, out)
    request.callback_level = hooks.reviews()
    rank, tasks = request.task_among_hosts()
    began = {file: file.stat().st_mtime_ns for file in out.glob("model.*")}
    try:
        with draft.open("w+b") as file:
            report: Report | None = job.run(hooks, file.fileno())
    except NotFiniteError:
        if any(began.get(file) != file.stat().st_mtime_ns for file in out.glob("model.*")):
            trainee.load_result(out, None)  # the best weights
        raise
    if rank != 0:
        if draft.stat().st_size > 0:
            trainee.load_draft(draft)
        elif trainee.layers:
            vars(trainee.model)[IS_STALE] = True
        return None
    report = report or json.loads((out / "report.json").read_text())
    # The other hosts' optimizers would not have this one's state, were fit() called again. And the
    # callbacks have had the last word.
    trainee.load_result(out, report["steps"] if tasks == 1 and not hooks.has_ended else None)
    _placement.note_devices(trainee.layers, report)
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
