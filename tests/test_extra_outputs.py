"""What the log-prob kernel computes besides log-probs and entropy, against whole logits."""

from functools import partial

import pytest
import torch

from shardline.algorithm.distillation import top_k_forward_kl
from shardline.model.extra_outputs import SumPiSquared, TeacherKl, TopK
from shardline.model.kernels.logprobs import MASKED_LOGIT, Head, head_outputs

TOKENS = 7
VOCABULARY = 150  # Three blocks, the last of which has fewer than K ids that the actor knows.
ACTOR_VOCABULARY = 131
K = 5


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("allowed_ids", [None, 3, 20])
def test_blocks_give_the_results_and_gradients_of_whole_logits(softcap, allowed_ids):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(TOKENS, 8), (VOCABULARY, 8), VOCABULARY]]
    hidden, weight, bias = leaves
    shuffled_ids = torch.rand(TOKENS, ACTOR_VOCABULARY).argsort(1)
    targets = shuffled_ids[:, 0]
    mask = shuffled_ids[:, :allowed_ids] if allowed_ids else None
    head = Head(temperature=0.7, scale=0.5, softcap=softcap, logits_per_chunk=64 * TOKENS)
    kernel = partial(head_outputs, hidden, weight, bias, targets, head, True, mask)

    logits = 0.5 * (hidden @ weight.T + bias)
    logits = (softcap * (logits / softcap).tanh() if softcap else logits) / 0.7
    if allowed_ids:
        is_allowed = torch.zeros_like(logits, dtype=torch.bool).scatter(1, mask, True)
        logits = logits.masked_fill(~is_allowed, MASKED_LOGIT)
    table = logits.log_softmax(1)

    _, (squares,) = SumPiSquared().from_kernel(kernel, hidden)
    torch.testing.assert_close(squares, table.exp().square().sum(1))

    top_k = TopK(K, ACTOR_VOCABULARY)
    found = top_k.named(top_k.from_kernel(kernel, hidden)[1].unbind())
    torch.testing.assert_close(found["top_log_probs"], table[:, :ACTOR_VOCABULARY].topk(K).values)
    torch.testing.assert_close(found["top_log_probs"], table.gather(1, found["top_ids"].long()))

    teacher_ids = shuffled_ids[:, :K]  # The target is among them, and with a narrow mask so are masked ids.
    teacher_log_probs = torch.randn(TOKENS, K + 1).log_softmax(1)[:, :K]
    outputs, (kl, mass) = TeacherKl(teacher_ids, teacher_log_probs, -9.0, None).from_kernel(kernel, hidden)
    expected_kl = top_k_forward_kl(table.gather(1, teacher_ids), teacher_log_probs, -9.0)
    torch.testing.assert_close(kl, expected_kl)
    torch.testing.assert_close(mass, table.gather(1, teacher_ids).exp().sum(1))

    factors = torch.randn(3, TOKENS)
    ours = torch.stack([kl, outputs.log_probs, outputs.entropies])
    entropies = -(table.exp() * table).sum(1)
    expected = torch.stack([expected_kl, table.gather(1, targets[:, None])[:, 0], entropies])
    torch.testing.assert_close(
        torch.autograd.grad((factors * ours).sum(), leaves),
        torch.autograd.grad((factors * expected).sum(), leaves),
    )
