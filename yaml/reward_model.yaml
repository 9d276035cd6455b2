# Stage 2 of the recipe chain: a reward model learns to prefer replies that offer a remedy. Run sft.yaml first.
model:
  path: runs/sft/model
data:
  train: shop/pairs.jsonl                 # beside this file
  validation: shop/pairs_held_out.jsonl   # with names, items and remedies that training never has
train:
  method: reward_model
  data_passes: 1
  prompts_per_step: 12
actor:
  lr: 1.0e-4
  schedule: linear
output:
  dir: runs/reward_model
  validate_every: 4
