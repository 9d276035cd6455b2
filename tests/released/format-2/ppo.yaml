model: {path: model}
data: {train: prompts.csv, max_prompt_tokens: 32}
rollout: {engine: torch, samples_per_prompt: 2, max_new_tokens: 8, temperature: 0.9}
reward: {function: "reward.py:vowels", workers: 1}
algorithm: {entropy_bonus: 0.01}
kl: {target: 0.01}
train: {steps: 4, prompts_per_step: 4, prompts_per_update: 2}
actor: {lr: 1e-4}
critic: {lr: 1e-4}
output: {dir: runs/ppo, samples: all, save_every: 2, keep: 2}
