#!/usr/bin/env bash
# Builds with the CMake preset `address` or `thread`, and runs what has threads, signals or shared memory.
set -euo pipefail
cd "$(dirname "$0")/.."

preset=$1
build=build/$preset
cmake --preset "$preset" --log-level=WARNING
cmake --build "$build" --parallel "$2" --target abreast core-tests comm-tests

"$build/tests/core-tests" --gtest_brief=1
# The sanitizer cannot see OpenMP's barriers, and would take LibTorch's own loops for races.
OMP_NUM_THREADS=1 "$build/tests/comm-tests" --gtest_brief=1 --gtest_filter='*Communicator*SharedMemory*'

# The supervisor under the sanitizer, with the usual workers: LibTorch is not instrumented, and would
# miss the tests' deadlines.
cmake --preset dev --log-level=WARNING
cmake --build build --parallel "$2" --target abreast faulty-abreast
mixed=$build/mixed
for folder in bin tests/faulty; do
  mkdir -p "$mixed/$folder"
  cp "$build/bin/abreast" "build/$folder/abreast-worker" "$mixed/$folder"
done
cp build/tests/libunkillable.so "$mixed/tests"
ABREAST_BUILD=$PWD/$mixed .venv/bin/python -m pytest -q -m 'not gpu and not emulated' \
  tests/agent/supervisor/test_recovery.py tests/agent/cluster/test_launchers.py \
  tests/runtime/comm/test_links.py tests/train/checkpoint/test_checkpoints.py
