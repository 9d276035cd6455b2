# DAPO without dynamic sampling for 8 nodes of 8 GPUs with 80 GB each, of which 5 sample while 3 train.
# Compare perf/trainer_wait_s with perf/sampler_wait_s, and resume with more ranks on the side that waits less.
# Get the data (by ByteDance Seed and Tsinghua AIR) into the folder that you run from:
#   hf download BytedTsinghua-SIA/DAPO-Math-17k data/dapo-math-17k.parquet --repo-type dataset --local-dir .
#   hf download BytedTsinghua-SIA/AIME-2024 data/aime-2024.parquet --repo-type dataset --local-dir .
model:
  path: Qwen/Qwen2.5-7B
data:
  train: data/dapo-math-17k.parquet        # holds each problem 100 times
  validation: data/aime-2024.parquet       # holds each problem 32 times, so one sample a row is mean@32
  answer_key: reward_model.ground_truth
  max_prompt_tokens: 2048
rollout:
  samples_per_prompt: 16
  max_new_tokens: 20480
  lag: 1                                   # a step's samples are drawn during the step before it
  ranks: 40                                # the last 40 ranks only sample
  carry_over: 0.25                         # so that neither side waits for the longest response
  bucket_mb: 512
  validation:
    temperature: 1.0
    top_p: 0.7
reward:
  function: dapo
  timeout_score: -1.0                      # what this rule gives a wrong answer
  overlong_tokens: 4096
  overlong_penalty: 1.0
algorithm:
  advantage: grpo
  aggregation: token-mean
  clip_low: 0.2
  clip_high: 0.28
  dual_clip: 10.0
kl:
  coef: 0.0
train:
  steps: 400
  prompts_per_step: 512
  prompts_per_update: 32
actor:
  lr: 1.0e-6
  warmup: 10
  weight_decay: 0.1
parallel:
  sequence: 2
output:
  dir: runs/dapo_7b_split
  save_every: 5
  validate_every: 5
