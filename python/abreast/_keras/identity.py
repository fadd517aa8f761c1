"""Describes what a Keras model computes, regardless of how Keras has numbered its layers."""

import random
from typing import Any

import keras

from abreast._keras.archive import ModelArchive, without_own_schedule
from abreast._keras.records import LIVE, is_model_record
from abreast._state import identity
from abreast._state.identity import RunDetails, fingerprint

# A Lambda's stored code includes its position in a file, so the function is described instead.
IRRELEVANT = ("name", "shared_object_id", "function", "build_config", "compile_config", LIVE)
TUNING = ("learning_rate", "clipnorm", "global_clipnorm", "clipvalue")


def describe_keras(
    archive: ModelArchive, optimizer: Any, undecayed: list[str], are_weights_fixed: bool
) -> RunDetails:
    model, details = archive.model, RunDetails()
    numbers: dict[str, str] = {}
    records: list[dict[str, Any]] = []

    def collect(record: dict[str, Any]) -> None:
        numbers.setdefault(record["config"].get("name"), f"layer {len(numbers)}")
        records.append(record)
        for inner in record["config"]["layers"] if is_model_record(record) else []:
            collect(inner)

    def unnamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {unnamed(key): unnamed(x) for key, x in value.items() if key not in IRRELEVANT}
        if isinstance(value, list):
            return [unnamed(item) for item in value]
        return numbers.get(value, value) if isinstance(value, str) else value

    def add(facts: dict[str, str], prefix: str, settings: dict[str, Any]) -> None:
        for key, value in unnamed(settings).items():
            text = repr(value)
            facts[prefix + key] = (
                text if len(text) <= 40 else f"one with fingerprint {fingerprint(text)}"
            )

    collect(archive.config)
    for index, record in enumerate(records):
        settings = {key: value for key, value in record["config"].items() if key != "layers"}
        title = f"{record['class_name']} {index}." if index else "model."
        add(details.code, title, settings | {"inputs": record.get("inbound_nodes")})
    compiled = archive.config.get("compile_config") or {}
    add(
        details.code,
        "the ",
        {key: compiled.get(key) for key in ("loss", "loss_weights", "metrics")},
    )
    if optimizer is not None:
        with without_own_schedule(optimizer):
            options = optimizer.get_config()
        options |= {"class": type(optimizer).__name__, "undecayed": undecayed}
        add(details.code, "optimizer.", options)
        details.move_to_tuning(lambda name: name.removeprefix("optimizer.") in TUNING)
    details.code["which weights learn"] = fingerprint([x.trainable for x in model.weights])
    live = {f"{type(x).__name__} {index}": x for index, x in enumerate(archive.live)}
    details.code |= identity.describe(live, set(map(id, model.weights)))

    never_drawn = {
        id(getattr(layer, name, None))
        for layer in model._flatten_layers()
        for name in ("bias", "beta")
        if isinstance(getattr(layer, f"{name}_initializer", None), keras.initializers.Zeros)
    }
    weights = {str(id(variable)): variable for variable in model.weights}
    details.optional = identity.describe_weights(
        weights, set(map(str, never_drawn)), are_weights_fixed
    )
    return details


def seed_state() -> tuple[int, str] | None:
    """Uses Python's generator, from which Keras' initializers draw their seeds."""
    seed = keras.src.backend.common.global_state.get_global_attribute("global_random_seed")
    return None if seed is None else (seed, fingerprint(random.getstate()))
