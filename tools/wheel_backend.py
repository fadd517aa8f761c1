"""scikit-build-core, made to build against the PyTorch of the Python that installs Abreast.

pip builds in an environment of its own. A PyTorch fetched into that could be another than the
user's, and the two would not link.
"""

import json
import os
import subprocess
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_wheel,
)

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
    return [*build.get_requires_for_build_wheel(config_settings), *cuda_headers(users_torch()[1])]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    ours = {
        "cmake.define.TORCH_ROOT": users_torch()[0],
        "cmake.define.ABREAST_SITES": ";".join(filter(None, sys.path)),
    }
    name: str = build.build_wheel(
        wheel_directory, ours | (config_settings or {}), metadata_directory
    )
    return name
