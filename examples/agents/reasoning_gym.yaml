# Trains SmolLM2 on three tasks of reasoning-gym, on two CPU cores. Run tools/agents-env.sh, and then:
#   .venv-agents/bin/python -m shardline --config examples/agents/reasoning_gym.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: reasoning_tasks.csv               # beside this file: a row gives a new question at every step
  max_prompt_tokens: 256
rollout:
  engine: torch
  samples_per_prompt: 8
  max_new_tokens: 16
agent:
  environment: reasoning_task.py:ReasoningTask
  max_turns: 1
algorithm:
  advantage: grpo
kl:
  coef: 0.0
train:
  steps: 10
  prompts_per_step: 3
actor:
  lr: 4.0e-5
output:
  dir: runs/reasoning_gym
