#!/usr/bin/env bash
# Sets everything up and runs the tests. Arguments go to pytest. Without any, only the quick tests run.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ $# -eq 0 ]; then
    set -- -m "not slow and not sweep"
fi

tools/setup.sh
unset PYTHONDONTWRITEBYTECODE # the tests start Python many times
PATH=$PWD/.venv/bin:$PATH exec pytest --numprocesses=2 --dist=loadgroup "$@"
