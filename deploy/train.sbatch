#!/bin/bash
# sbatch deploy/train.sbatch MODEL --x FILE --y FILE --out DIR [more of train's options]
#SBATCH --job-name=abreast
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=04:00:00
# The tasks finish a step and save before time runs out. A job that is queued again goes on from there.
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A secret of its own for each job, which needs no shared home.
ABREAST_TOKEN=$(head -c 24 /dev/urandom | base64)
export ABREAST_TOKEN

# Without srun, only the first node would work. Some versions of it do not inherit the cores.
# A task that fails must not take the others with it: the others go on without that host.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 abreast train "$@"
