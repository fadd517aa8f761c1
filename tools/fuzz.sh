#!/usr/bin/env bash
# tools/fuzz.sh SECONDS JOBS [TARGET...] builds tests/fuzz with clang, and runs each target that long.
set -euo pipefail
cd "$(dirname "$0")/.."

seconds=$1
jobs=$2
shift 2
all=(array table keras graph config launchers manifest plan profile safetensors doctor report)
targets=("$@")
[ $# -gt 0 ] || targets=("${all[@]}")

build=build/fuzz
CXX=${CLANG:-clang++-22} cmake --preset fuzz --log-level=WARNING
cmake --build $build --parallel "$jobs" --target fuzz-parsers

fixtures=tests/fixtures
mkdir -p "${all[@]/#/$build/corpus/}"
cp $fixtures/checkpoint-1/*.npy $fixtures/keras-2/2.19.h5.npz $build/corpus/array
printf 'A title\nkind;"a ""b""";c\r\ncat;1,5;-2e3\n\ndog;+3;4\n' > $build/corpus/table/headed
printf '1\t0.24\t.5\n2\t1\t7\n' > $build/corpus/table/bare
python3 -m zipfile -e $fixtures/keras-2/2.19.keras $build/unpacked
cp $build/unpacked/config.json $build/corpus/keras
.venv/bin/python tests/fuzz/seed_graphs.py $build/corpus/graph
printf '%s\n' '# A run' 'x = ["a.npy", "b=c.npz:d"]' 'devices = "cpu:0-1,gpu:1"' 'place = "d0..d3=gpu:1"' \
  'memory_limit = 1.5GB' 'checkpoint-every = 50steps' 'coordinator = "[::1]:9"' > $build/corpus/config/run
cp $fixtures/checkpoint-1/checkpoints/*/manifest.json $build/corpus/manifest
echo 'TF_CONFIG={"cluster":{"chief":["a:1"],"worker":["[::1]:2"]},"task":{"type":"worker","index":0}}' \
  > $build/corpus/launchers/tf
printf '%s\n' SLURM_{PROCID,LOCALID,STEP_ID,JOB_ID}=1 SLURM_STEP_NUM_{TASKS,NODES}=3 'SLURM_STEP_NODELIST=n[01-02,7],b' \
  > $build/corpus/launchers/slurm
printf '%s\n' RANK=1 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=9 > $build/corpus/launchers/torch
cp $fixtures/profile-1.json $build/corpus/profile
cp deploy/*.yaml $build/corpus/doctor
cp $fixtures/report-1.json $build/corpus/report
cp $fixtures/plan-1.json $build/corpus/plan
cp $fixtures/checkpoint-1/checkpoints/*/state.safetensors $build/corpus/safetensors

printf '%s\n' "${targets[@]}" | xargs -P "$jobs" -I {} env FUZZ_TARGET={} $build/tests/fuzz-parsers \
  -max_total_time="$seconds" -timeout=10 -verbosity=0 -print_final_stats=1 \
  -artifact_prefix=$build/{}- $build/corpus/{}
