#!/usr/bin/env bash
# Runs a training script with a rank on each visible GPU of this machine, with the torchrun on PATH.
#   CUDA_VISIBLE_DEVICES=0,1 launch/gpus.sh examples/train.py --epochs 1
# It has not been run on a machine with GPUs.
set -euo pipefail
: "${1:?usage: launch/gpus.sh SCRIPT [ARGUMENT...]}"

# Port 0 picks a free one, so that jobs can run side by side.
exec torchrun --nproc-per-node=gpu \
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 -- "$@"
