# prompts: ba8cd34f2691e7404de699274ac4548baf3c22abbae9d6b092fdbfe0b55c9580
seed: 0
model:
  path: model
  dtype: auto
  fused: auto
  compile: false
data:
  train:
  - prompts.csv
  weights: null
  validation: []
  encoding: null
  prompt_key: prompt
  answer_key: answer
  source_key: data_source
  tools_key: tools
  template: auto
  template_args: {}
  system: null
  format: '{prompt}'
  max_prompt_tokens: 32
  overlong: drop
  shuffle: true
rollout:
  engine: torch
  samples_per_prompt: 2
  max_new_tokens: 8
  temperature: 0.9
  top_p: 1.0
  top_k: 0
  stop: []
  ignore_eos: false
  max_sequences: 256
  carry_over: 0.0
  drafting: true
  tensor_parallel: 1
  expert_parallel: 1
  memory_fraction: auto
  release: true
  bucket_mb: 32.0
  max_logprob_gap: auto
  sglang_process: same
  sglang: {}
  vllm: {}
  validation:
    samples_per_prompt: 1
    max_new_tokens: null
    temperature: 0.0
    top_p: 1.0
    top_k: 0
reward:
  function: reward.py:vowels
  weights: null
  kwargs: {}
  model: null
  label: null
  workers: 1
  concurrency: null
  special_tokens: false
  on_error: stop
  timeout: 30.0
  timeout_score: 0.0
  max_timeouts: 0.1
  overlong_tokens: 0
  overlong_penalty: 1.0
agent:
  tools: []
  environment: null
  servers: []
  function: null
  concurrency: 256
  max_calls: 8
  max_turns: 8
  max_tokens: null
  timeout: 30.0
  max_output_tokens: 1024
algorithm:
  advantage: gae
  gamma: 1.0
  lam: 0.95
  divide_by_std: true
  critic: false
  loss: ppo
  aggregation: token-mean
  loss_scale: null
  clip_low: 0.2
  clip_high: 0.2
  clip_final: null
  dual_clip: 3.0
  value_clip: 0.5
  cov_ratio: 0.0002
  kl_cov_coef: 0.1
  clip_cov_min: 1.0
  clip_cov_max: 5.0
  sapo_tau:
  - 1.0
  - 1.05
  gdpo_keys: []
  gdpo_weights: null
  mask_truncated: false
  importance: none
  importance_cap: 2.0
  importance_floor: null
  importance_normalize: false
  old_logprobs: trainer
  routing_replay: false
  sampling_mask: false
  entropy_bonus: 0.01
  epochs: 1
  critic_warmup: 0
  filter_groups: null
  filter_rounds: 10
  filter_prompts: null
kl:
  placement: reward
  coef: 0.02
  reference: null
  estimator: auto
  target: 0.01
  horizon: 10000
  warn: null
  halt: null
  early_stop: null
teacher:
  path: null
  coef: 1.0
  clamp: null
train:
  steps: 4
  data_passes: null
  prompts_per_step: 4
  prompts_per_update: 2
  max_tokens_per_rank: auto
  max_tokens_no_grad: auto
  max_bad_updates: 3
actor:
  lr: 0.0001
  schedule: constant
  warmup: 0
  warmup_ratio: 0.0
  min_lr_ratio: 0.0
  beta1: 0.9
  beta2: 0.999
  weight_decay: 0.01
  max_grad_norm: 1.0
  lora:
    rank: 0
    alpha: null
    targets: all-linear
    exclude: []
    path: null
critic:
  lr: 0.0001
  schedule: constant
  warmup: 0
  warmup_ratio: 0.0
  min_lr_ratio: 0.0
  beta1: 0.9
  beta2: 0.999
  weight_decay: 0.01
  max_grad_norm: 1.0
  lora:
    rank: 0
    alpha: null
    targets: all-linear
    exclude: []
    path: null
  path: null
parallel:
  shard: auto
  sequence: 1
  tensor: 1
  pipeline: 1
  expert: 1
  forward_prefetch: true
  backward_prefetch: true
  min_group_parameters: 0
  timeout: 1800.0
memory:
  offload: auto
  offload_layers: []
  recompute: auto
  keep_gathered: auto
output:
  dir: runs/ppo
  save_every: 2
  keep: 2
  validate_every: 0
  validate_first: true
  best: null
  samples: all
  trackers:
  - tensorboard
  project: shardline
  name: null
  profile_steps: []
  profile_ranks:
  - 0
