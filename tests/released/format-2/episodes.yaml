seed: 1
model: {path: chat-model}
data: {train: prompts.csv, max_prompt_tokens: 64}
rollout: {engine: torch, samples_per_prompt: 2, max_new_tokens: 6, carry_over: 1}
agent: {environment: "game.py:Game", max_turns: 4, max_tokens: 160}
train: {steps: 4, prompts_per_step: 3}
actor: {lr: 1e-3, lora: {rank: 2}}
critic: {lr: 1e-3, lora: {rank: 2, targets: [v_proj]}}
output: {dir: runs/episodes, samples: all, save_every: 2, keep: 2, trackers: []}
