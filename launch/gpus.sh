#!/usr/bin/env bash
# Runs a training script with a rank on each visible GPU of this machine, or with RANKS ranks.
#   CUDA_VISIBLE_DEVICES=0,1 launch/gpus.sh examples/train.py --epochs 1
set -euo pipefail
: "${1:?usage: gpus.sh SCRIPT [ARGUMENT...]}"

# Port 0 picks a free one, so that jobs can run side by side. torchrun reads $$ in an argument as $.
exec torchrun --nproc-per-node="${RANKS:-gpu}" \
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 -- "${@//\$/\$\$}"
