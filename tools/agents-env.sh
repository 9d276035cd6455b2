#!/usr/bin/env bash
# Creates .venv-agents, an environment with the current agent SDKs. SGLang pins an old openai, so they cannot
# be installed beside it. The new environment finds torch, transformers and shardline in the main one.
# Usage: tools/agents-env.sh [the main environment, by default .venv] [more packages...]
set -euo pipefail
cd "$(dirname "$0")/.."

main=${1:-.venv}
target=.venv-agents
packages=(anthropic gem-llm langchain-openai langgraph openai openai-agents reasoning-gym "${@:2}")

[ -d "$target" ] || "$main/bin/uv" venv --quiet --python "$main/bin/python" "$target"
"$main/bin/uv" pip install --quiet --python "$target/bin/python" "${packages[@]}"

# The main environment's packages come last on the path, so the newer versions here take precedence.
print_packages_folder='import sysconfig; print(sysconfig.get_path("purelib"))'
main_packages=$("$main/bin/python" -c "$print_packages_folder")
target_packages=$("$target/bin/python" -c "$print_packages_folder")
echo "import site; site.addsitedir('''$main_packages''')" >"$target_packages/main_environment.pth"

echo "Train with: $target/bin/python -m shardline --config examples/agents/agents_sdk.yaml"
