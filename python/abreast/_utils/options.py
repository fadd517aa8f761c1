"""Converts keyword arguments to command-line options."""

import os
from collections.abc import Mapping
from typing import Any

CliOptions = list[tuple[str, list[str]]]


def as_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def to_cli_options(options: Mapping[str, Any]) -> CliOptions:
    given = []
    for name, value in options.items():
        if value is None or (name == "verbose" and value == "auto"):
            continue
        if name == "verbose" and isinstance(value, bool):
            value = int(value)
        if name == "shuffle":
            name, value = "no_shuffle", not value
        if name == "header" and isinstance(value, bool):
            value = "yes" if value else "no"
        if isinstance(value, Mapping):
            value = [f"{as_text(key)}={as_text(item)}" for key, item in value.items()]
        values = value if isinstance(value, list | tuple) else [value]
        if name == "metrics" and not values:
            values = ["none"]
        given.append((name.replace("_", "-"), [as_text(item) for item in values]))
    return given
