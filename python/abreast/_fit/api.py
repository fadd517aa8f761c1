"""Implements fit(), evaluate(), predict() and plan()."""

import dataclasses
import json
import math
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

from abreast import _installation
from abreast._data import formats, sampling, tables
from abreast._data.datasets import EpochLength
from abreast._distributed import launch
from abreast._fit import fit_history
from abreast._fit.callbacks import CallbackRunner, is_from_keras
from abreast._keras.records import PORTING
from abreast._model import placement
from abreast._model.adapter import ModelAdapter
from abreast._model.payload import Payload
from abreast._model.weights import is_keras
from abreast._native import engine
from abreast._state import identity
from abreast._torch.adapter import ModuleAdapter
from abreast._torch.schedulers import EachEpoch, assign_schedulers, settings_of
from abreast._utils import amp, nested
from abreast._utils.options import to_cli_options
from abreast.errors import InputError, NotFiniteError

# Garbage collection would take a quarter of the time of importing PyTorch, and would free nothing.
RUN_WORKER = """import gc
gc.disable()
from abreast._fit.worker import main
gc.freeze()
gc.enable()
main()"""
IS_STALE = "_abreast_is_stale"


class Report(dict[str, Any]):
    """The contents of report.json, with the attributes of Keras' History."""

    @property
    def history(self) -> dict[str, list[float]]:
        scores: dict[str, list[float]] = {}
        for row in self["history"]:
            for name in (name for name in row if name != "epoch"):
                scores.setdefault(name, []).append(math.nan if row[name] is None else row[name])
        return scores

    @property
    def epoch(self) -> list[int]:
        return [row["epoch"] - 1 for row in self["history"]]


def adapter_for(model: Any, task: engine.Task) -> ModelAdapter:
    if isinstance(model, str | os.PathLike):
        return ModelAdapter(model)
    if getattr(model, "__dict__", {}).get(IS_STALE):
        raise InputError(
            "this host had no part in the model's last training, so it lacks the weights"
        )
    if is_keras(model):
        from abreast._fit.own_step import OwnStepAdapter, own_methods
        from abreast._keras.adapter import KerasAdapter

        takes_own_steps = task != engine.Task.predict and own_methods(model)
        return OwnStepAdapter(model) if takes_own_steps else KerasAdapter(model)
    if isinstance(model, torch.nn.Module):
        return ModuleAdapter(model)
    kind = type(model)
    if any(base.__module__.startswith(("tf_keras", "tensorflow")) for base in kind.__mro__):
        raise InputError(
            f"{kind.__name__} is TensorFlow's, not Keras 3's",
            f"save it as .h5 and give the path; or {PORTING}",
        )
    raise InputError(
        f"a {kind.__name__} is neither a Keras model, nor a torch.nn.Module, nor a path"
    )


def length_option(
    source: Any, options: dict[str, Any], name: str, limit: int | None = None
) -> EpochLength:
    """Takes the option if it gives the length of a stream. For other data it is the engine's."""
    given = options.pop(name, None) if formats.is_stream(source) else None
    if given is not None and given < 1:
        raise InputError(f"{name}= is a count above 0")
    return EpochLength(name, given, limit)


class Job:
    def __init__(
        self, task: engine.Task, model: Any, x: Any, y: Any, options: dict[str, Any], folder: Path
    ) -> None:
        if launch.is_worker:
            raise InputError(
                "this script is running on every device already",
                "leave abreast.start() out: fit() starts its own workers",
            )
        self.folder = folder
        self.adapter = adapter_for(model, task)
        self.payload = payload = Payload(trains=task in (engine.Task.train, engine.Task.plan))
        self.adapter.extract_objects(options, payload, has_loss=task != engine.Task.predict)
        self.callbacks = list(options.pop("callbacks", ())) if task == engine.Task.train else []
        if task == engine.Task.train:
            others = payload.objects() | {"callbacks": self.callbacks}
            payload.schedulers, by_epoch = assign_schedulers(payload.optimizer, options, others)
            self.callbacks = [*self.adapter.callbacks, *self.callbacks, *by_epoch]
        forces_resume = task == engine.Task.train and bool(options.pop("force_resume", False))
        facts = self.prepare_data(x, y, options)
        self.adapter.dataset_tracker = payload.dataset_tracker()
        if options.get("precision") is None and isinstance(model, torch.nn.Module):
            options["precision"] = amp.precision_around(model)
        self.request = engine.Request(task, to_cli_options(options))
        self.request.validates_averages = any(
            is_from_keras(x, "SwapEMAWeights") for x in self.callbacks
        )
        self.request.python = sys.executable
        self.initial_epoch = int(options.get("initial_epoch") or 0)
        self.request.user.facts, self.request.user.forces_resume = facts, forces_resume
        self.request.user.has_data = self.payload.data is not None
        batch = sampling.first_batch(payload.data, self.arrays) if self.adapter.layers else None
        self.adapter.send(self.request, payload, folder, batch)
        self.request.has_code = not self.payload.is_empty()

    def prepare_data(self, x: Any, y: Any, options: dict[str, Any]) -> dict[str, str]:
        """Saves arrays as files and puts datasets in the payload.

        Returns facts that identify the latter.
        """
        payload, facts = self.payload, {}
        arrays = {"x": x, "y": y} | {
            name: options.pop(name, None)
            for name in ("sample_weight", "val_x", "val_y", "val_sample_weight")
        }
        if (held_out := options.pop("validation_data", None)) is not None:
            if arrays["val_x"] is not None:
                raise InputError("give validation_data or val_x, but not both")
            parts = (
                nested.unpack(held_out)
                if isinstance(held_out, tuple | list)
                else (held_out, None, None)
            )
            arrays |= dict(zip(("val_x", "val_y", "val_sample_weight"), parts, strict=True))
        tables.save_tables(options, self.folder)
        label = options.pop("label", None) if tables.is_hugging_face(x) else None
        for prefix, field in (("", "data"), ("val_", "validation")):
            source = tables.as_source(arrays[f"{prefix}x"], label, options.get("batch_size"))
            if source is None or formats.is_in_arrays(source):
                continue
            formats.check_source(source)
            if any(arrays[prefix + name] is not None for name in ("y", "sample_weight")):
                raise InputError("a data set gives its own labels and weights, so leave those out")
            setattr(payload, field, source)
            facts[f"--{prefix.replace('_', '-')}x"] = formats.describe(source)
            arrays[f"{prefix}x"] = None
        self.check_data_options(options)
        self.arrays = arrays["x"], arrays["y"], arrays["sample_weight"]
        payload.has_small_numbers = (
            payload.data is None
            and payload.validation is None
            and all(map(formats.has_small_numbers, nested.leaves([arrays["x"], arrays["val_x"]])))
        )
        if arrays["x"] is not None:
            payload.batch_spec.inputs, payload.batch_spec.labels = (
                nested.structure_of(x),
                nested.structure_of(y),
            )
        for name, tree in arrays.items():
            options[name] = formats.as_files(tree, self.folder, name, self.adapter.takes_names)
        return facts

    def check_data_options(self, options: dict[str, Any]) -> None:
        limit = options.get("steps") if isinstance(options.get("steps"), int) else None
        self.payload.lengths = (
            length_option(self.payload.data, options, "steps_per_epoch", limit),
            length_option(self.payload.validation, options, "validation_steps"),
        )
        if formats.is_stream(self.payload.data) and options.get("shuffle"):
            raise InputError(
                "shuffle=True cannot reorder an iterable of batches", "shuffle inside it"
            )
        if self.payload.validation is not None and options.get("validation_split"):
            raise InputError("give data to validate on, or validation_split, but not both")

    def describe_data(self) -> dict[str, str]:
        sources = {"the data": self.payload.data, "the validation data": self.payload.validation}
        facts = {x.option: str(x.given) for x in self.payload.lengths if x.given}
        for name, source in sources.items():
            facts |= {} if source is None else sampling.describe_data(source, name)
        return facts

    def describe_schedules(self) -> dict[str, str]:
        """Describes the learning-rate schedules that callbacks apply."""
        facts: dict[str, str] = {}
        for callback in self.callbacks:
            if isinstance(callback, EachEpoch):
                facts |= settings_of(callback.schedulers)
            elif is_from_keras(callback, "LearningRateScheduler"):
                facts |= identity.describe({"the schedule": callback.schedule})
        return facts

    def run(self, callbacks: CallbackRunner | None = None, staging: int = -1) -> Any:
        command = _installation.native_worker()
        if not self.payload.is_empty():
            self.payload.write(self.folder)
            command = [sys.executable, "-c", RUN_WORKER, str(self.folder)]
            command += ["--optimizer"] if self.payload.optimizer else []
        torch.cuda.empty_cache()  # This leaves the cached GPU memory to the workers.
        sys.stdout.flush()
        sys.stderr.flush()
        try:
            text = self.request.run(command, callbacks.handle if callbacks else None, staging)
        except Exception:
            if callbacks and callbacks.error:
                raise callbacks.error from None
            raise
        return None if text is None else json.loads(text)

    def infer(self, file: Path) -> Any:
        """Leaves stateful layers in their last states, which come back through the file."""
        self.request.returns_states = bool(self.adapter.states())
        with file.open("w+b") as staging:
            report = self.run(None, staging.fileno())
        if self.request.returns_states and report is not None:
            self.adapter.load_states(file)
        return report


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
        request, adapter = job.request, job.adapter
        history = fit_history.history_of(adapter)
        request.user.stream, history.count = history.count, history.count + 1
        if not request.out and adapter.layers:
            with temporary_out() as request.out:
                request.user.is_out_temporary = True
                return train(job)
        details = fit_history.describe(adapter, request.out)
        whole = dataclasses.replace(
            details,
            code=details.code | job.describe_data(),
            tuning=details.tuning | job.describe_schedules(),
        )
        request.user.details = whole.for_engine()
        try:
            return train(job)
        finally:
            fit_history.record_return(adapter, request.out, details)


@contextmanager
def temporary_out() -> Iterator[str]:
    """Yields a temporary output folder, which is kept if the job fails after a checkpoint."""
    out = Path(tempfile.mkdtemp(prefix="abreast-"))
    try:
        yield str(out)
    except BaseException:
        if not (out / "checkpoints").exists():
            shutil.rmtree(out)
        raise
    shutil.rmtree(out)


def train(job: Job) -> Report | None:
    request, adapter = job.request, job.adapter
    staging, out = job.folder / "staging", Path(request.out)
    runner = CallbackRunner(job.callbacks, adapter, staging, job.initial_epoch)
    request.callback_level = runner.level()
    tasks = request.task_count()
    began = {file: file.stat().st_mtime_ns for file in out.glob("model.*")}
    try:
        with staging.open("w+b") as file:
            report = job.run(runner, file.fileno())
    except NotFiniteError:
        if any(began.get(file) != file.stat().st_mtime_ns for file in out.glob("model.*")):
            adapter.load_result(out, None)  # The job saved its best weights before it failed.
        raise
    if not request.is_chief:
        if staging.stat().st_size > 0:
            adapter.load_staged(staging)
        elif adapter.layers:
            vars(adapter.model)[IS_STALE] = True
        return None
    report = report or json.loads((out / "report.json").read_text())
    # The optimizer's state is not loaded in a job of several hosts, because the other hosts would
    # lack it in the next fit(). Nor is it loaded after on_train_end, whose changes it would
    # overwrite.
    adapter.load_result(out, report["steps"] if tasks == 1 and not runner.has_ended else None)
    placement.record_devices(adapter.layers, report)
    return Report(report)


def evaluate(model: Any, x: Any = None, y: Any = None, **options: Any) -> dict[str, float] | None:
    """Returns the loss and each metric, by name. It takes the options of `abreast evaluate`."""
    with job_for(engine.Task.evaluate, model, x, y, options) as job:
        report = job.infer(job.folder / "states")
    return report and {
        name: value for name, value in report["history"][0].items() if name != "epoch"
    }


def predict(model: Any, x: Any = None, **options: Any) -> Any:
    """Returns the outputs as an array, or a list or dictionary of arrays, with samples first."""
    with job_for(engine.Task.predict, model, x, None, options) as job:
        job.request.out = job.request.out or str(job.folder / "outputs.npz")
        # If out= is a table, which stores no shapes, the engine writes the arrays to this file too.
        arrays = job.folder / "arrays.npz"
        is_table = Path(job.request.out).suffix.lower() in (".csv", ".tsv")
        if is_table and job.adapter.states():
            raise InputError("a model with stateful layers needs a .npy or .npz file as out=")
        if job.infer(arrays) is None:
            return None
        stored = np.load(arrays if is_table else job.request.out)
        if isinstance(stored, np.ndarray):
            return stored
        with stored:
            outputs = dict(stored)
    is_named = (
        isinstance(getattr(model, "_outputs_struct", None), dict)
        if is_keras(model)
        else "output_0" not in outputs
    )
    if len(outputs) == 1 and not (is_named and job.adapter.layers):
        return next(iter(outputs.values()))
    return outputs if is_named else list(outputs.values())


def plan(model: Any, x: Any = None, y: Any = None, **options: Any) -> dict[str, Any] | None:
    """Measures the devices and explains what fit() would do, as `abreast plan --json` does."""
    with job_for(engine.Task.plan, model, x, y, options) as job:
        explanation: dict[str, Any] | None = job.run()
    return explanation
