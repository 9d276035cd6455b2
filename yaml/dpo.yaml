# DPO on the pairs of reward_model.yaml: one stage in place of a reward model and PPO. Run sft.yaml first.
model:
  path: runs/sft/model                    # the reference too
data:
  train: shop/pairs.jsonl                 # beside this file
  validation: shop/pairs_held_out.jsonl   # with names, items and remedies that training never has
train:
  method: dpo
  steps: 8
  prompts_per_step: 12
dpo:
  beta: 0.5
actor:
  lr: 2.0e-5
  schedule: linear
output:
  dir: runs/dpo
