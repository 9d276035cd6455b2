"""Stand-ins for the model runner's compiled helpers. `slots` gives each row's place in its tables."""

import numpy as np
import torch


def _owners(starts, rows):
    """For each token of the batch, its row and its index in that row's query."""
    starts = starts[: rows + 1].long()
    owner = torch.repeat_interleave(starts.diff())
    return owner, torch.arange(len(owner)) - starts[owner]


def prepare_prefill_inputs(input_ids, next_tokens, slots, starts, all_ids, prefill_lengths, computed):
    owner, index = _owners(starts, len(slots))
    slot = slots[owner]
    input_ids[: len(slot)] = all_ids[slot, computed[slot] + index]


def prepare_pos_seq_lens(slots, starts, computed, positions, lengths):
    owner, index = _owners(starts, len(slots))
    positions[: len(owner)] = computed[slots[owner]] + index
    lengths.zero_()[: len(slots)] = computed[slots] + starts[: len(slots) + 1].diff()


def prepare_mrope_positions(positions, prefill_positions, deltas, slots, starts, prefill_lengths, computed):
    """A prompt's positions are listed for each axis. A later token's are its index plus the row's delta."""
    owner, index = _owners(starts, len(slots))
    slot = slots[owner].long()
    at = computed[slot] + index
    listed = prefill_positions.unflatten(0, (-1, len(positions)))[slot, :, at].T
    positions[:, : len(slot)] = torch.where(at < prefill_lengths[slot], listed, at + deltas[slot])


def apply_logit_bias(logits, slots, positions, num_allowed, allowed, num_biases, token_ids, biases, *_):
    """The real kernel also serves `allowed_token_ids` and `min_tokens`, which nothing here sets."""
    for row, slot in zip(logits, slots.tolist(), strict=True):
        count = num_biases[slot]
        row[token_ids[slot, :count].long()] += biases[slot, :count]


def combine_sampled_and_draft_tokens(input_ids, slots, last_sampled, starts, lengths, prefill_lengths, *_):
    """Without drafts, a row's one logit is that of its last token."""
    last, decoding = starts[1 : len(slots) + 1].long() - 1, lengths > prefill_lengths[slots]
    input_ids[last[decoding]] = last_sampled[slots[decoding], 0].to(input_ids.dtype)
    return last


def gather_block_table(table, output, slots, block_counts, rows):
    used = torch.arange(table.shape[1]) < block_counts[slots, None]
    output[: len(slots)] = table[slots] * used


def compute_slot_mapping(table, places, slots, starts, positions, block_size, enabled, padding):
    places.fill_(padding)
    if enabled:
        owner, _ = _owners(starts, len(slots))
        at = positions[: len(owner)]
        places[: len(owner)] = table[slots[owner], at // block_size].long() * block_size + at % block_size


def post_update(slots, computed, last_sampled, counts, sampled, drawn, rejected, starts, all_ids, lengths):
    """`counts` serves the repetition penalties, which nothing here applies."""
    slot, token = slots[drawn > 0], sampled[drawn > 0, 0]
    last_sampled[slot, 0] = token.to(last_sampled.dtype)
    room = lengths[slot] < all_ids.shape[1]
    all_ids[slot[room], lengths[slot[room]]] = token[room].to(all_ids.dtype)
    lengths[slot] += 1
    computed[slots] += starts[: len(slots) + 1].diff() - rejected


def gumbel_sample(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    """As on a GPU, the noise depends on the seed and the position alone."""
    assert not apply_temperature
    scores = logits.double().numpy().copy()
    settings = zip(temperatures[slots].tolist(), seeds[slots].tolist(), positions.tolist(), strict=True)
    for row, (temperature, seed, position) in zip(scores, settings, strict=True):
        if temperature:
            row -= np.log(np.random.default_rng([position, seed % 2**64]).standard_exponential(len(row)))
    return torch.from_numpy(scores.argmax(-1))


ALL = (
    prepare_prefill_inputs,
    prepare_pos_seq_lens,
    prepare_mrope_positions,
    apply_logit_bias,
    combine_sampled_and_draft_tokens,
    gather_block_table,
    compute_slot_mapping,
    post_update,
    gumbel_sample,
)
