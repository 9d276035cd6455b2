# On-policy distillation on two CPU cores. Asked for a sum, the small SmolLM2 starts a long explanation, and the
# larger one gives the result. The small one learns that from the teacher's probabilities alone.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  top_k: 32
data:
  train: sums.csv                  # beside this file
  validation: sums_held_out.csv    # other pairs of numbers
  system: Answer briefly.
  max_prompt_tokens: 64
rollout:
  max_new_tokens: 18
  temperature: 0.7
reward:                            # only measured: with the advantage none, nothing is learned from it
  function: gsm8k
  kwargs: {method: flexible}       # the last number of the response must be the sum
algorithm:
  advantage: none
kl:
  coef: 0.0
train:
  steps: 16
  prompts_per_step: 12
actor:
  lr: 3.0e-5
  schedule: linear
parallel:
  shard: 1
output:
  dir: runs/distill
