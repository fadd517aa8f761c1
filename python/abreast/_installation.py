"""Locates the compiled parts of the package, and the PyTorch that they need."""

import importlib.util
import os
import re
import sys
from pathlib import Path

PACKAGE_FOLDER = Path(__file__).parent


def torch_folder() -> Path | None:
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def check_torch() -> None:
    """Checks PyTorch's version without importing it.

    LibTorch's C++ ABI changes with every build.
    """
    wanted = (PACKAGE_FOLDER / "built-for.txt").read_text().strip()
    folder = torch_folder()
    text = (folder / "version.py").read_text() if folder else ""
    found = re.search(r"^__version__ = ['\"](.*)['\"]", text, re.MULTILINE)
    if found and found[1] == wanted:
        return
    raise ImportError(
        f"this Abreast was built for PyTorch {wanted}, and this Python has "
        f"{found[1] if found else 'none'}\n"
        f"hint: install torch=={wanted}, or build Abreast again beside this PyTorch: "
        "pip install --force-reinstall --no-deps --no-cache-dir PATH_OR_URL"
    )


def library_path() -> str:
    """Returns LD_LIBRARY_PATH with PyTorch's libraries, which an installed wheel cannot locate."""
    return os.pathsep.join(
        filter(None, [f"{torch_folder()}/lib", os.environ.get("LD_LIBRARY_PATH")])
    )


def native_worker() -> list[str]:
    return [
        "/usr/bin/env",
        f"LD_LIBRARY_PATH={library_path()}",
        str(PACKAGE_FOLDER / "bin/abreast-worker"),
    ]


def command(name: str = "abreast") -> None:
    program = PACKAGE_FOLDER / "bin" / name
    if not program.exists():
        print(
            f"error: this Abreast was built without {name}, whose libraries were missing\n"
            "hint: install those that docs/recipes.md names, and build Abreast again",
            file=sys.stderr,
        )
        sys.exit(2)
    variables = (
        {"ABREAST_PYTHON": sys.executable} | os.environ | {"LD_LIBRARY_PATH": library_path()}
    )
    os.execve(program, [str(program), *sys.argv[1:]], variables)


def detect_command() -> None:
    command("abreast-detect")


def speech_command() -> None:
    command("abreast-speech")
