# GRPO on Geometry3k's diagrams, for 8 GPUs of 80 GB. It needs `pip install ".[images,datasets,math]"`.
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
data:
  train: hf://hiyouga/geometry3k:train
  validation: hf://hiyouga/geometry3k:test
  prompt_key: problem            # It has <image> where the diagram belongs.
  answer_key: answer
  format: "{prompt} Reason step by step, then put the final answer in \\boxed{}."
  max_prompt_tokens: 2048
  image_args:
    min_pixels: 262144
    max_pixels: 1048576          # at most 1,337 tokens for a diagram
rollout:
  samples_per_prompt: 5
  max_new_tokens: 2048
reward:
  function: math
algorithm:
  advantage: grpo
kl:
  placement: loss
  coef: 0.01
train:
  data_passes: 15
  prompts_per_step: 512
  prompts_per_update: 128
actor:
  lr: 1.0e-6
output:
  dir: runs/geometry3k
  save_every: 10
  validate_every: 5
