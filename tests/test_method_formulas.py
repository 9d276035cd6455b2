"""DPPO, GMPO, ReMax, the optimal token baseline and top-k distillation, against verl.

support/verl_methods.json holds what verl 0.9.1's functions returned for its inputs, padded and in float64:
`compute_policy_loss_{dppo_tv,dppo_kl,geo_mean}` with token-mean, `compute_remax_outcome_advantage`,
`compute_optimal_token_baseline_advantage`, and `compute_forward_kl_topk`, which rounds to float32.
"""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from shardline.algorithm import advantages, losses
from shardline.algorithm.distillation import top_k_forward_kl
from shardline.algorithm.ragged import per_token
from shardline.training.functions import AlgorithmFunction

VERL = json.loads((Path(__file__).parent / "support/verl_methods.json").read_text())


def tensor(numbers):
    return torch.tensor(numbers, dtype=torch.float64)


INPUTS = {name: tensor(numbers) for name, numbers in VERL["inputs"].items()}
INPUTS |= {name: INPUTS[name].long() for name in ("lengths", "groups")}


@pytest.mark.parametrize("name", VERL["losses"])
def test_a_loss_has_verls_value_gradient_and_metrics(name):
    case = VERL["losses"][name]
    log_probs = INPUTS["log_probs"].clone().requires_grad_()
    function = AlgorithmFunction(getattr(losses, name))
    token_losses, metrics = function(INPUTS | case["settings"] | {"log_probs": log_probs})
    aggregation = "seq-mean-token-mean" if name == "geo_mean" else "token-mean"
    weights = losses.aggregation_weights(INPUTS["lengths"], aggregation, 1)
    loss = (per_token(weights, INPUTS["lengths"]) * token_losses).sum()

    assert loss.item() == pytest.approx(case["loss"], abs=1e-8)
    assert_close(torch.autograd.grad(loss, log_probs)[0], tensor(case["gradient"]), atol=1e-8, rtol=0)
    assert {key: mask.double().mean().item() for key, mask in metrics.items()} == pytest.approx(
        case["metrics"]
    )


@pytest.mark.parametrize("name", VERL["advantages"])
def test_an_advantage_has_verls_values(name):
    inputs = dict(INPUTS)
    if name != "with_importance_weights":
        del inputs["importance_weights"]
    function = advantages.remax if name == "remax" else advantages.optimal_token_baseline
    assert_close(AlgorithmFunction(function)(inputs), tensor(VERL["advantages"][name]), atol=1e-8, rtol=0)


@pytest.mark.parametrize("case", VERL["top_k"]["cases"])
def test_the_top_k_kl_has_verls_values_and_gradient(case):
    given = VERL["top_k"]
    logits = tensor(given["logits"]).requires_grad_()
    log_probs = logits.log_softmax(1).gather(1, torch.tensor(given["teacher_ids"]))
    kl = top_k_forward_kl(log_probs, tensor(given["teacher_log_probs"]), case["min_log_prob"], case["clamp"])
    assert_close(kl, tensor(case["kl"]), atol=1e-6, rtol=0)
    assert_close(torch.autograd.grad(kl.sum(), logits)[0], tensor(case["gradient"]), atol=1e-6, rtol=0)


@pytest.mark.parametrize("seed", range(10))
def test_the_token_baseline_of_a_group_does_not_depend_on_the_other_groups(seed):
    """The groups are interleaved, and some responses are empty. Some tokens are certain."""
    torch.manual_seed(seed)
    lengths = torch.randint(0, 5, (12,)) * (seed > 0)
    groups = torch.randint(0, 4, (12,)) + (1 << 40)
    rewards = torch.randn(int(lengths.sum()))
    log_probs = torch.randn_like(rewards).clamp(max=0)
    squares = log_probs.exp().square() - 1e-6
    together = advantages.optimal_token_baseline(rewards, log_probs, squares, groups, lengths)
    assert together.isfinite().all() and together.shape == rewards.shape
    for group in groups.unique():
        samples = groups == group
        tokens = per_token(samples, lengths)
        alone = advantages.optimal_token_baseline(
            rewards[tokens], log_probs[tokens], squares[tokens], groups[samples], lengths[samples]
        )
        assert_close(together[tokens], alone)
