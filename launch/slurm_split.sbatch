#!/bin/bash
# Trains on some nodes while the others sample. Before the time limit it saves and requeues itself.
#
#   SAMPLING_NODES=5 sbatch --nodes=8 launch/slurm_split.sbatch --config dapo_7b_split.yaml [key.path=value ...]
#
# The config must set rollout.lag, or the two sides take turns. This script only sets rollout.ranks, and then
# becomes slurm_multi_node.sbatch. Slurm runs a copy of it, so LAUNCH_DIR says where that other script is.
#
#SBATCH --job-name=shardline
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${SAMPLING_NODES:=$((SLURM_JOB_NUM_NODES / 2))}"
: "${LAUNCH_DIR:=launch}"
ranks_per_node=${NPROC_PER_NODE:-auto}
if [[ $ranks_per_node == auto ]]; then
    ranks_per_node=${SLURM_GPUS_ON_NODE:?the job has no GPUs, so set NPROC_PER_NODE to a number}
fi

if ((SAMPLING_NODES < 1 || SAMPLING_NODES >= SLURM_JOB_NUM_NODES)); then
    echo "SAMPLING_NODES=$SAMPLING_NODES must leave a node for each side, and the job has $SLURM_JOB_NUM_NODES." >&2
    exit 1
fi

# The last ranks sample, and ranks are numbered node by node.
exec bash "$LAUNCH_DIR/slurm_multi_node.sbatch" "$@" "rollout.ranks=$((SAMPLING_NODES * ranks_per_node))"
