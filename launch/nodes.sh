#!/usr/bin/env bash
# Runs a training script on several nodes, each with a rank per GPU, or with RANKS ranks.
# Give the same command on every node, in any order. They meet at HEAD, which is one of them.
#   NODES=2 HEAD=node-a launch/nodes.sh examples/train.py --epochs 1
set -euo pipefail
: "${1:?usage: NODES=2 HEAD=HOST[:PORT] nodes.sh SCRIPT [ARGUMENT...]}"
: "${NODES:?set it to the number of nodes}" "${HEAD:?set it to the host name of one node}"

# torchrun reads $$ in an argument as $.
exec torchrun --nnodes="$NODES" --nproc-per-node="${RANKS:-gpu}" \
    --rdzv-backend=c10d --rdzv-endpoint="$HEAD" -- "${@//\$/\$\$}"
