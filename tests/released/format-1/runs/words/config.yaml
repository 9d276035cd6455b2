# prompts: 73b4c27017c4fb86c38b2e6ee131c5bf29a0a8f305fb18d4cd6e72fcbe9c6531
seed: 0
model:
  path: words-model
  dtype: auto
  compile: false
data:
  train:
  - words.txt
  validation: []
  prompt_key: prompt
  answer_key: answer
  source_key: data_source
  template: auto
  template_args: {}
  system: null
  format: '{prompt}'
  max_prompt_tokens: 8
  overlong: drop
  shuffle: true
rollout:
  engine: torch
  samples_per_prompt: 4
  max_new_tokens: 4
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  stop: []
  ignore_eos: false
  max_sequences: 256
  tensor_parallel: 1
  expert_parallel: 1
  memory_fraction: auto
  release: true
  bucket_mb: 32.0
  sglang_process: same
  sglang: {}
  validation:
    samples_per_prompt: 1
    max_new_tokens: null
    temperature: 0.0
    top_p: 1.0
    top_k: 0
reward:
  function: reward.py:vowels
  kwargs: {}
  model: null
  label: null
  workers: 1
  timeout: 30.0
  timeout_score: 0.0
  max_timeouts: 0.1
  overlong_tokens: 0
  overlong_penalty: 1.0
algorithm:
  advantage: grpo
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
  importance: none
  importance_cap: 2.0
  importance_normalize: false
  entropy_bonus: 0.0
  epochs: 1
  critic_warmup: 0
  filter_groups: null
  filter_rounds: 10
  filter_prompts: null
kl:
  placement: reward
  coef: 0.02
  estimator: auto
  target: null
  horizon: 10000
  warn: null
  halt: null
  early_stop: null
train:
  steps: 4
  data_passes: null
  prompts_per_step: 2
  prompts_per_update: null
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
critic:
  lr: 1.0e-05
  schedule: constant
  warmup: 0
  warmup_ratio: 0.0
  min_lr_ratio: 0.0
  beta1: 0.9
  beta2: 0.999
  weight_decay: 0.01
  max_grad_norm: 1.0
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
  dir: runs/words
  save_every: 2
  keep: 2
  validate_every: 0
  validate_first: true
  samples: all
  trackers: []
  project: shardline
  name: null
  profile_steps: []
  profile_ranks:
  - 0
