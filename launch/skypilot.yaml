# From the checkout's root:
#
#   sky jobs launch launch/skypilot.yaml --env RUN=first --env ARGS="--config grpo.yaml"
#
# After a preemption SkyPilot starts the task again, and it resumes from the volume.
name: shardline
num_nodes: 2
workdir: .

resources:
  accelerators: H100:8
  image_id: docker:nvidia/cuda:13.4.1-devel-ubuntu24.04 # SGLang compiles kernels, with its own CUDA version
  disk_size: 512
  network_tier: best

# The run folder needs a file system that all nodes share and that renames folders atomically, which
# a mounted bucket does not. Make a ReadWriteMany volume of this name with `sky volumes apply`.
volumes:
  /runs: shardline-runs

envs:
  RUN: first
  ARGS: --config grpo.yaml # split at spaces; put other settings in a config file

setup: |
  set -e
  sudo apt-get update
  sudo apt-get install -y python3-dev python3-venv libnuma1 libibverbs1 ibverbs-providers librdmacm1
  /usr/bin/python3 -m venv ~/shardline-venv
  ~/shardline-venv/bin/pip install uv
  ~/shardline-venv/bin/uv pip install --python ~/shardline-venv --prerelease=allow \
    --extra-index-url https://download.pytorch.org/whl/cu134 --index-strategy unsafe-best-match ".[sglang,math]"

run: |
  set -ef
  source ~/shardline-venv/bin/activate
  mapfile -t addresses <<< "$SKYPILOT_NODE_IPS"
  export NNODES=$SKYPILOT_NUM_NODES NPROC_PER_NODE=$SKYPILOT_NUM_GPUS_PER_NODE
  export HEAD_ADDR=${addresses[0]} NODE_ADDR=${addresses[$SKYPILOT_NODE_RANK]}
  export SHARDLINE_LAUNCH_ID=${SKYPILOT_TASK_ID:-} # so that a preemption does not repeat --restart
  exec bash launch/multi_node.sh $ARGS "output.dir=/runs/$RUN"
