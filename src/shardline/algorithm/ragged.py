"""Operations on flat per-token tensors, which hold sequences end to end. `lengths` has each one's size."""

import torch
from torch import Tensor


def per_token(numbers: Tensor, lengths: Tensor) -> Tensor:
    """[sequences] -> [tokens]: repeats each sequence's number for all of its tokens."""
    return numbers.repeat_interleave(lengths)


def sequence_sums(tokens: Tensor, lengths: Tensor) -> Tensor:
    """[tokens] -> [sequences]: the sum over each sequence."""
    sequence_index = torch.repeat_interleave(lengths, output_size=len(tokens))
    return tokens.new_zeros(len(lengths)).index_add(0, sequence_index, tokens)


def sequence_means(tokens: Tensor, lengths: Tensor) -> Tensor:
    """[tokens] -> [sequences]: the mean over each sequence, or 0 if it is empty."""
    return sequence_sums(tokens, lengths) / lengths.clamp(min=1)


def on_last_token(numbers: Tensor, lengths: Tensor) -> Tensor:
    """[sequences] -> [tokens]: each sequence's number on its last token, and 0 elsewhere."""
    tokens = numbers.new_zeros(int(lengths.sum()))
    has_tokens = lengths > 0
    tokens[lengths.cumsum(0)[has_tokens] - 1] = numbers[has_tokens]
    return tokens


def tokens_after(lengths: Tensor) -> Tensor:
    """Returns, for each token, the number of tokens that follow it in its sequence."""
    sequence_ends = per_token(lengths.cumsum(0), lengths)
    return sequence_ends - 1 - torch.arange(len(sequence_ends), device=sequence_ends.device)


def discounted_sums(tokens: Tensor, lengths: Tensor, discount: float) -> Tensor:
    """Returns y with `y[t] = tokens[t] + discount * y[t + 1]` within each sequence.

    A loop over positions would be slow. Instead, `sums[t]` covers a window of tokens that starts at t, and
    each pass doubles the window, so log2(longest sequence) passes suffice.
    """
    sums = tokens.clone()
    remaining = tokens_after(lengths)
    longest = int(lengths.max()) if len(lengths) else 0
    window = 1
    while window < longest:
        next_window = torch.where(remaining[:-window] >= window, sums[window:], 0)
        sums[:-window] += discount**window * next_window
        window *= 2
    return sums


def running_sums(tokens: Tensor, lengths: Tensor) -> Tensor:
    """Returns each token's number plus those of the earlier tokens in its sequence."""
    return discounted_sums(tokens.flip(0), lengths.flip(0), 1.0).flip(0)


def whiten(tokens: Tensor) -> Tensor:
    """Shifts and scales a tensor to a mean of 0 and a variance of 1."""
    if len(tokens) < 2:
        return torch.zeros_like(tokens)
    variance, mean = torch.var_mean(tokens)
    return (tokens - mean).mul_(torch.rsqrt(variance + 1e-8))
