"""Estimates a run's memory and speed from its config, without reading any weights.

Each module builds on the ones before it:

- `anatomy` reads the sizes of a model.
- `activations` and `footprint` turn those sizes into the bytes of one model on one rank.
- `estimate` adds up all models and the engine for each phase of a step.
- `host_memory` adds the host memory of live episodes.
- `fitting` resolves the `auto` settings, and `layout_search` looks for a layout that fits.
- `sides` estimates the training ranks and the sampling ranks of a run with `rollout.ranks`.
- `pass_speed`, `carry_over` and `speed` predict the time of each phase on one of the GPUs in `gpus`.
- `step_samples` makes up a step's samples, with which `placement` compares colocated ranks with splits.
- `planner` holds the entry points, and `formatting` the text that `--plan` prints.

The package uses these terms:

- A group is one prompt with all its responses.
- A pack is a micro-batch whose sequences are concatenated without padding. A token budget limits its size.
- A pass runs one model over all the packs of a batch. In each round of a pass, every rank runs one pack.
- Scoring is any pass without gradients, whether it computes log-probs, values or rewards.
- A layout is the set of parallel sizes, such as `parallel.tensor`.
"""
