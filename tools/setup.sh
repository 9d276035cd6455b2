#!/usr/bin/env bash
# Installs shardline, SGLang and the test tools into .venv. It does nothing if they are up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$(cat pyproject.toml tools/setup.sh tools/sglang-cpu/requirements.txt tools/sglang-cpu/plugin/*/*.py | cksum)
if [ "$(cat .venv/installed 2>/dev/null)" = "$wanted" ]; then
    exit 0
fi

echo "Installing into .venv" >&2
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/pip install --quiet uv
extras=dev,images,math,wandb,swanlab
sources=()
if nvidia-smi -L >/dev/null 2>&1; then
    extras=$extras,sglang
    # Some of SGLang's kernels are pre-releases, and all are built for a newer CUDA than PyPI's torch.
    sources=(--prerelease=allow --extra-index-url https://download.pytorch.org/whl/cu134 --index-strategy unsafe-best-match)
elif [ "$(uname -sm)" = "Linux x86_64" ]; then
    bash tools/sglang-cpu/setup.sh .venv
fi
.venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode "${sources[@]}" --editable ".[$extras]"
echo "$wanted" >.venv/installed
