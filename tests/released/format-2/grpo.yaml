model: {path: model}
data: {train: prompts.csv, validation: prompts.csv, max_prompt_tokens: 32}
rollout: {engine: torch, samples_per_prompt: 4, max_new_tokens: 8, top_p: 0.95, stop: [q], validation: {samples_per_prompt: 2, temperature: 0.7}}
reward: {function: "reward.py:vowels", workers: 1, overlong_tokens: 2, overlong_penalty: 0.1}
algorithm: {advantage: grpo, filter_groups: acc, importance: token}
kl: {placement: loss}
train: {steps: 3, prompts_per_step: 4}
actor: {lr: 1e-4}
memory: {offload: true}
output: {dir: runs/grpo, samples: all, trackers: []}
