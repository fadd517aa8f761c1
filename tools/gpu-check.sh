#!/usr/bin/env bash
# Builds against the PyTorch that a Python has already, and runs the GPU tests and the speed table.
# It installs nothing, and needs no network.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "$1") || { echo "error: there is no $1" >&2; exit 2; }
jobs=$2
build=$PWD/build/gpu

"$python" - <<'PROGRAM'
import importlib.util, sys

needed = ["torch", "cloudpickle", "h5py", "keras", "numpy", "pytest", "safetensors"]
if missing := [name for name in needed if not importlib.util.find_spec(name)]:
    print(f"error: {sys.executable} lacks {', '.join(missing)}", file=sys.stderr)
    print("hint: install those, or name another Python in TORCH_PYTHON", file=sys.stderr)
    sys.exit(2)
import torch

if not torch.cuda.is_available():
    print(f"error: the PyTorch of {sys.executable} sees no GPU", file=sys.stderr)
    print("hint: `build/bin/abreast doctor` may say why", file=sys.stderr)
    sys.exit(2)
PROGRAM

cmake --preset dev -B "$build" --log-level=WARNING -DABREAST_REQUIRE_CUDA=ON \
  "-DPython3_EXECUTABLE=$python" "${@:3}"
cmake --build "$build" --parallel "$jobs"

status=0
ctest --test-dir "$build" --label-regex gpu --parallel "$jobs" --output-on-failure || status=$?
ABREAST_BUILD=$build PYTHONPATH=$build/python${PYTHONPATH:+:$PYTHONPATH} \
  "$python" -m bench gpu ${BENCH_FLAGS:-}
exit "$status"
