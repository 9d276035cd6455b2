# Teaches a vision-language model to name a traffic light's colour in one word, on two CPU cores.
# It needs `pip install ".[images]"`. traffic_lights.py drew the pictures.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: traffic_lights.parquet                 # beside this file
  validation: traffic_lights_held_out.parquet
  max_prompt_tokens: 64
  image_args:                                   # one tile of 256 pixels in place of 17 tiles of 512
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16                           # the model makes one token of 64 x 64 pixels
rollout:
  samples_per_prompt: 8
  max_new_tokens: 2
reward:
  function: traffic_lights.py:right_word
algorithm:
  advantage: grpo
kl:
  coef: 0.0
train:
  steps: 12
  prompts_per_step: 8
actor:
  lr: 1.0e-5
parallel:
  shard: 1
output:
  dir: runs/traffic_lights
  validate_every: 6
