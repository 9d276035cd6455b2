# Stage 1 of the recipe chain: SFT teaches a small GPT-2 to answer a shop's customers in a fixed format.
# reward_model.yaml and ppo_reward_model.yaml follow. shop/write_data.py generated the data of all three.
model:
  path: distilbert/distilgpt2
data:
  train: shop/replies.jsonl                 # beside this file
  validation: shop/replies_held_out.jsonl   # with names and items that training never has
  template: shop/template.jinja             # GPT-2 has no chat template. The exported model keeps this one.
train:
  method: sft
  data_passes: 1
  prompts_per_step: 16
actor:
  lr: 2.0e-4
  schedule: linear
output:
  dir: runs/sft
  validate_every: 5
