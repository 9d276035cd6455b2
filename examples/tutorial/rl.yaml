model:
  path: runs/subject_sft/model
data:
  train: tickets.csv
  validation: held_out.csv
  prompt_key: message
  answer_key: order
  system: Write a subject line of at most six words, with the order number.
reward:
  function: reward.py:check_subject
rollout:
  samples_per_prompt: 4
  max_new_tokens: 20
  validation:
    temperature: 1.0
algorithm:
  advantage: grpo
kl:
  coef: 0.0
train:
  steps: 8
  prompts_per_step: 4
actor:
  lr: 2.0e-5
output:
  dir: runs/subject_rl
