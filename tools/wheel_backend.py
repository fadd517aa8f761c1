"""scikit-build-core, made to build against the PyTorch of the Python that installs Abreast.

pip builds in an environment of its own. A PyTorch fetched into that could be another than the
user's, and the two would not link. Libraries that the system lacks are fetched, and go into the
wheel.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_wheel,
)

import private_packages
import wheel_bundle
from torch_builds import cuda_headers

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

ASK = "import json, torch; print(json.dumps([torch.__path__[0], torch.version.cuda or '']))"


def users_torch() -> tuple[str, str]:
    """Its folder, and its version of CUDA."""
    # pip hides the user's packages by way of these.
    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    python = os.environ.get("TORCH_PYTHON") or sys.executable
    result = subprocess.run(
        [python, "-c", ASK], env=variables, capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        sys.exit(
            f"error: Abreast is built against your PyTorch, and {python} cannot import torch\n"
            "hint: install PyTorch first, or name a Python that has it in TORCH_PYTHON"
        )
    folder, cuda = json.loads(result.stdout.splitlines()[-1])
    return folder, cuda


Settings = dict[str, Any] | None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    bundlers = ["auditwheel", "patchelf"] if private_packages.missing() else []
    headers = cuda_headers(users_torch()[1])
    return [*build.get_requires_for_build_wheel(config_settings), *headers, *bundlers]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = {
        "cmake.define.TORCH_ROOT": users_torch()[0],
        "cmake.define.ABREAST_SITES": ";".join(filter(None, sys.path)),
    } | (config_settings or {})
    if not (missing := private_packages.missing()):
        return str(build.build_wheel(wheel_directory, settings, metadata_directory))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ |= private_packages.unpack(missing, folder)
        if not private_packages.has_python_headers():
            headers = folder / f"root/usr/include/python{sysconfig.get_python_version()}"
            settings["cmake.define.Python3_INCLUDE_DIR"] = str(headers)
        linked = folder / build.build_wheel(name, settings, metadata_directory)
        repaired = wheel_bundle.repair(linked, folder / "repaired")
        shutil.move(repaired, wheel_directory)
        return repaired.name
