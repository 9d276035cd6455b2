"""Blockwise log-probs and entropy against the whole softmax."""

import pytest
import torch
from torch.testing import assert_close

from shardline.model.kernels.logprobs import Head, head_outputs


@pytest.mark.parametrize("kept_logits", [0, 9 * 150, 9 * 300])
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("weights", [(1.0, 0.5), (1.0, 0), (0, 1.0)])
def test_blocks_equal_the_whole_softmax(softcap, weights, kept_logits):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((9, 16), (300, 16), (300,))]
    hidden, weight, bias = inputs
    targets = torch.tensor([0, 63, 64, 299, 128, 5, 5, 200, 256])  # on both sides of the blocks' edges

    logits = 0.5 * (hidden @ weight.T + bias)
    logits = (torch.tanh(logits / softcap) * softcap if softcap else logits) / 0.7
    whole = torch.distributions.Categorical(logits=logits)
    expected = whole.log_prob(targets), whole.entropy()
    head = Head(0.7, 0.5, softcap, logits_per_chunk=9 * 64, max_kept_logits=kept_logits)
    ours = head_outputs(*inputs, targets, head, True)
    got = ours.log_probs, ours.entropies

    def gradients(outputs):
        terms = zip(weights, outputs, strict=True)
        return torch.autograd.grad(
            sum(w * (output * torch.arange(9)).mean() for w, output in terms if w), inputs
        )

    assert_close(got, expected)
    assert_close(gradients(got), gradients(expected), atol=1e-5, rtol=1e-5)
