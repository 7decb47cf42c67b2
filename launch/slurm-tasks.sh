#!/usr/bin/env bash
# Runs a training script under Slurm with a task for each rank, and the variables that init_process_group reads.
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 launch/slurm-tasks.sh train.py
set -euo pipefail
: "${1:?usage: sbatch [OPTION...] slurm-tasks.sh SCRIPT [ARGUMENT...]}"
: "${SLURM_JOB_ID:?start this script with sbatch}"

MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export MASTER_ADDR MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"  # jobs may share a node
# shellcheck disable=SC2016  # each task expands these for itself
task='RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec python3 -u "$@"'
# Some versions of srun do not inherit --cpus-per-task.
exec srun --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c "$task" task "$@"
