# Trains Granite as the model of a LangGraph agent, on two CPU cores. Run tools/agents-env.sh, and then:
#   .venv-agents/bin/python -m shardline --config examples/agents/langgraph.yaml
model:
  path: ibm-granite/granite-4.0-350m
data:
  train: products.csv                      # beside this file
  max_prompt_tokens: 320
rollout:
  engine: torch
  samples_per_prompt: 4
  max_new_tokens: 48
agent:
  function: langgraph_agent.py:solve
  on_error: score                          # a mistake of the policy can make the framework raise
  max_turns: 3
  max_tokens: 256
algorithm:
  advantage: grpo
kl:
  coef: 0.0
train:
  steps: 10
  prompts_per_step: 2
actor:
  lr: 1.0e-4
  lora: {rank: 16}
output:
  dir: runs/langgraph
