model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: tickets.csv
  validation: held_out.csv
  prompt_key: message
  answer_key: subject
  system: Write a subject line of at most six words, with the order number.
train:
  method: sft
  steps: 12
  prompts_per_step: 8
actor:
  lr: 2.0e-4
  schedule: linear
output:
  dir: runs/subject_sft
