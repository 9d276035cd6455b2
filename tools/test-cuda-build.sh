#!/usr/bin/env bash
# Runs the tests in tests/cuda, which need a CUDA build of torch but no GPU. Arguments go to pytest.
#
# They run in .venv-cuda, which holds what `pip install ".[vllm]"` gives a user, plus pytest and the
# plugin that lets vLLM run on a CPU. Delete that folder to pick up newer releases of the dependencies.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=.venv-cuda
checksum=$(cat pyproject.toml tools/test-cuda-build.sh tools/vllm-cpu/plugin/*/*.py | cksum)
if [ "$(cat $venv/installed 2>/dev/null)" != "$checksum" ]; then
    echo "Installing into $venv" >&2
    [ -x $venv/bin/uv ] || { "${PYTHON:-python3}" -m venv $venv && $venv/bin/pip install --quiet uv; }
    $venv/bin/uv pip install --quiet --python $venv/bin/python --reinstall-package vllm-plain-cpu \
        --editable ".[vllm]" tools/vllm-cpu/plugin pytest pytest-timeout pytest-xdist
    echo "$checksum" >$venv/installed
fi

unset PYTHONDONTWRITEBYTECODE # the tests start Python many times
export PATH=$PWD/$venv/bin:$PATH
export CUDA_VISIBLE_DEVICES= # the tests take the same paths on a machine that has a GPU
exec pytest tests/cuda tests/test_vllm.py "$@"
