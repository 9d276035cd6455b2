#!/bin/bash
# Trains on several nodes without a scheduler. Run the same command on each of them:
#
#   NNODES=2 HEAD_ADDR=10.0.0.1 launch/multi_node.sh --config gsm8k_grpo.yaml [key.path=value ...]
#
# NNODES may be a range, such as 2:4. The run then goes on with the nodes that are there.
set -euo pipefail

: "${NNODES:?set it to the number of nodes}"
: "${HEAD_ADDR:?set it to the name or address of one node, the same on all}"
: "${PORT:=29400}"
: "${JOB_ID:=shardline}"
: "${NPROC_PER_NODE:=auto}" # one rank per GPU
: "${MAX_RESTARTS:=3}"
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${SAVE_SECONDS:-840}
# While the agents share one store, torchrun never tells a node that joins late where that store is.
if [[ $NNODES == *:* ]]; then export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1; fi

options=(--nnodes="$NNODES" --nproc-per-node="$NPROC_PER_NODE" --max-restarts="$MAX_RESTARTS")
options+=(--rdzv-backend=c10d --rdzv-endpoint="$HEAD_ADDR:$PORT" --rdzv-id="$JOB_ID")
# Where host names do not resolve, NODE_ADDR gives this node's own address.
if [[ ${NODE_ADDR:-} ]]; then options+=(--local-addr="$NODE_ADDR"); fi
if [[ ${NODE_ADDR:-} == "$HEAD_ADDR" ]]; then options+=(--rdzv-conf=is_host=true); fi

program=(-m shardline)
if [[ -d src/shardline ]]; then program=(train.py); fi
exec torchrun "${options[@]}" "${program[@]}" "$@"
