"""Plain transformers, one sequence at a time: what every layout must agree with."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from shardline.data.batch import Batch
from shardline.data.samples import Prompt, Sample


def random_batch(groups, seed=0, prefix=0, vocabulary=64):
    """`groups` lists (prompt length, response lengths). All prompts start with the same `prefix` tokens."""
    random = np.random.default_rng(seed)

    def ids(count):
        return random.integers(0, vocabulary, count).astype(np.int32)

    start, samples = ids(prefix), []
    for position, (length, responses) in enumerate(groups):
        prompt = Prompt(position, position, np.concatenate([start, ids(length)]))
        samples += [Sample(prompt, index, ids(count)) for index, count in enumerate(responses)]
    return Batch(samples)


def plain_model(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")


def _outputs(model, batch):
    for sample in batch.samples:
        if len(sample.ids):
            ids = torch.from_numpy(np.concatenate([sample.prompt.ids, sample.ids])).long()
            before = slice(len(sample.prompt.ids) - 1, -1)
            output = model(ids[None], output_hidden_states=True)
            columns = output.logits[0, before], output.hidden_states[-1][0, before], ids[-len(sample.ids) :]
            yield [
                column[slice(None) if sample.loss_mask is None else sample.loss_mask] for column in columns
            ]


def plain_policy(model, batch, temperature=1.0):
    """Flat log-probs and entropies."""
    log_probs, entropies = [], []
    for logits, _, targets in _outputs(model, batch):
        distribution = torch.distributions.Categorical(logits=logits / temperature)
        log_probs.append(distribution.log_prob(targets))
        entropies.append(distribution.entropy())
    return torch.cat(log_probs), torch.cat(entropies)


def plain_values(model, head, batch):
    return torch.cat([head(hidden)[:, 0] for _, hidden, _ in _outputs(model, batch)])
