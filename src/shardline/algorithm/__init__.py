"""Advantages, losses and KL control, as pure tensor functions. This package is public.

Per-token tensors are flat. They hold the sampled tokens of all responses end to end, without padding, and
`lengths` has the number of tokens in each response. For two responses of 2 and 3 tokens:

    lengths     [2, 3]            shape [samples]
    log_probs   [a, a, b, b, b]   shape [tokens]

The module `ragged` has the operations that this layout needs.
"""
