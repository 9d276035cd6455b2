# Stage 3 of the recipe chain: PPO trains the model of sft.yaml against that of reward_model.yaml.
model:
  path: runs/sft/model
data:
  train: shop/complaints.jsonl                 # beside this file
  validation: shop/complaints_held_out.jsonl   # with names and items that training never has
  max_prompt_tokens: 32
rollout:
  max_new_tokens: 20
  validation: {temperature: 1.0}               # greedy decoding would hide how often the policy refuses
reward:
  model: runs/reward_model/model
  function: shop/rule.py:good_reply
  weights: [0.0]                               # the rule is only reported, so PPO cannot learn to please it
algorithm:
  advantage: gae
kl:
  placement: reward
  coef: 0.05
train:
  steps: 8
  prompts_per_step: 24
actor:
  lr: 3.0e-5
critic:
  path: runs/reward_model/model                # the critic starts as the reward model, head included
  lr: 3.0e-5
output:
  dir: runs/ppo_reward_model
  validate_every: 4
