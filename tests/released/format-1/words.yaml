model: {path: words-model}
data: {train: words.txt, max_prompt_tokens: 8}
rollout: {engine: torch, samples_per_prompt: 4, max_new_tokens: 4}
reward: {function: "reward.py:vowels", workers: 1}
algorithm: {advantage: grpo}
train: {steps: 4, prompts_per_step: 2}
actor: {lr: 1e-4}
output: {dir: runs/words, samples: all, save_every: 2, keep: 2, trackers: []}
