"""Log-probs, values and gradients on every layout, against plain transformers."""

from unittest import mock

import pytest
import torch

from shardline.config.resources import Resources
from shardline.config.schema import Config, ModelConfig
from shardline.parallel.mesh import Mesh
from shardline.runtime import cpu
from support.model_cases import case, check_cases
from support.models import sharded
from support.plain import random_batch
from support.ranks import on_ranks
from support.tiny import FAMILIES


def test_every_family_on_one_rank(tiny):
    cases = [case(tiny(family)) for family in FAMILIES]
    cases += [
        case(tiny("gemma2", attn_logit_softcapping=2.0, final_logit_softcapping=3.0, sliding_window=4)),
        case(tiny("gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)),
        case(tiny("llama", attention_dropout=0.5), resources={"max_tokens": 1, "recompute": True}),
    ]
    on_ranks(1, check_cases, cases)


def check_through_onednn(cases):
    cpu.USE_ONEDNN = True
    with mock.patch.object(cpu, "onednn_linear", wraps=cpu.onednn_linear) as multiply:
        check_cases(cases)
    return multiply.call_count


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_wide_models_train_through_onednn_on_any_processor(tiny):
    cases = [
        case(tiny("llama", hidden_size=256, intermediate_size=256, vocab_size=300, initializer_range=0.02)),
        case(tiny("gpt2", hidden_size=256, initializer_range=0.02)),
    ]
    assert on_ranks(1, check_through_onednn, cases)[0] > 0


def test_packs_keep_sequences_apart(tiny):
    longer_than_a_chunk = {"groups": [(270, [30, 2]), (3, [280])]}
    cases = [
        case(tiny("gpt2", max_position_embeddings=16), {"groups": [(3, [3]), (4, [5]), (6, [6])]}),
        case(tiny("gemma3_text"), {"groups": [(5, [5]), (1, [2]), (4, [5])]}),
        case(tiny("llama"), longer_than_a_chunk),
        case(tiny("mistral"), longer_than_a_chunk),
    ]
    on_ranks(1, check_cases, cases)


@pytest.mark.slow
def test_every_family_sharded_with_ulysses(tiny):
    on_ranks(2, check_cases, [case(tiny(family), sequence=2) for family in FAMILIES])


@pytest.mark.slow
def test_uneven_work_on_two_ranks(tiny):
    small = {"max_tokens": 32, "max_tokens_no_grad": 32}
    cases = [
        case(tiny("qwen2"), {"groups": [(2, [3])]}),  # one rank has nothing
        case(tiny("qwen2"), {"groups": [(2, [3]), (2, [0])]}),
        case(tiny(), {"groups": [(2, [28])] * 4 + [(2, [2])] * 4}, small),
        case(tiny("qwen2"), resources={**small, "keep_gathered": True, "recompute": True}),
        case(tiny(num_hidden_layers=4), resources={**small, "fitting_tokens": (12, 100)}),
        case(tiny(), resources=small, shard=1, forward_prefetch=False, backward_prefetch=False),
        case(tiny(num_hidden_layers=3), resources=small, min_group_parameters=10_000),
        case(tiny(num_attention_heads=12, num_key_value_heads=3, hidden_size=48), sequence=2),
        case(tiny(num_attention_heads=9, num_key_value_heads=3, hidden_size=36), sequence=2),
        *(case(tiny(), {"groups": [(1, [tokens])]}, sequence=2) for tokens in (1, 7, 13)),
    ]
    on_ranks(2, check_cases, cases)


@pytest.mark.sweep
def test_data_and_sequence_layouts_on_four_ranks(tiny):
    small = {"max_tokens": 12, "keep_gathered": True}
    cases = [
        case(tiny("qwen2")),
        case(tiny("qwen2"), resources=small, shard=2),
        case(tiny("qwen2"), resources=small, sequence=2),
        case(tiny(num_attention_heads=8), sequence=4),
        case(tiny(num_attention_heads=6, hidden_size=48), sequence=4, shard=2),
        case(tiny("qwen3_moe"), expert=2, tensor=2),
    ]
    on_ranks(4, check_cases, cases)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.sweep)])
def test_tensor_parallel(tiny, ranks):
    families = ["qwen2", "qwen3", "gemma3_text", "qwen3_moe", "deepseek_v3"]
    cases = [case(tiny(family), tensor=2) for family in families]
    cases.append(case(tiny(vocab_size=67, attention_bias=True, mlp_bias=True, pad_token_id=40), tensor=2))
    if ranks == 4:
        cases.append(case(tiny("qwen2"), resources={"recompute": True}, tensor=2, sequence=2))
    on_ranks(ranks, check_cases, cases)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.sweep)])
def test_pipeline_parallel(tiny, ranks):
    cases = [case(tiny(family), pipeline=2) for family in ("llama", "gemma3_text", "gpt2", "mixtral")]
    deep = tiny("qwen2", num_hidden_layers=5)
    cases += [
        case(deep, resources={"max_tokens": 12, "keep_gathered": True, "recompute": True}, pipeline=2),
        case(deep, pipeline=ranks),
        case(deep, {"groups": [(2, [3])]}, pipeline=ranks),
    ]
    if ranks == 4:
        cases += [case(deep, pipeline=2, tensor=2), case(deep, pipeline=2, sequence=2)]
    on_ranks(ranks, check_cases, cases)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.sweep)])
def test_expert_parallel(tiny, ranks):
    cases = [case(tiny(family), expert=2) for family in ("qwen3_moe", "mixtral", "deepseek_v3")]
    # One token reaches two of eight experts, so most get none.
    cases.append(case(tiny("qwen3_moe", num_experts=8), {"groups": [(1, [1])]}, expert=ranks))
    # One rank's pack is long enough to be recomputed and the other's is not, yet both must swap tokens.
    uneven = {"groups": [(2, [40]), (2, [5])]}
    cases.append(case(tiny("qwen3_moe"), uneven, {"fitting_tokens": (20, 40)}, expert=2))
    if ranks == 4:
        moe, small = tiny("qwen3_moe"), {"max_tokens": 12, "keep_gathered": True, "recompute": True}
        cases += [
            case(moe, resources=small, expert=2, sequence=2),
            case(moe, expert=2, shard=2),
            case(moe, expert=2, tensor=2),
            case(moe, expert=2, pipeline=2),
        ]
    on_ranks(ranks, check_cases, cases)


def blocks_run_twice(path):
    config, counts = Config(model=ModelConfig(path)), {}
    actor = sharded("actor", path, config, Mesh(config.parallel), Resources(fitting_tokens=(10, 50)))
    for tokens in (10, 12, 16, 25, 80):
        calls = []
        for index, block in enumerate(actor.module.backbone.layers):
            block.input_layernorm.register_forward_hook(lambda *_, i=index, calls=calls: calls.append(i))
        actor.backward(random_batch([(1, [tokens])]), lambda _, output: output.log_probs.sum())
        counts[tokens] = [index for index in range(4) if calls.count(index) == 2]
    return counts


def test_a_pack_recomputes_only_as_many_blocks_as_it_needs(tiny):
    """The memory holds 40 units. A token needs 4 with no block recomputed, and 0.8 with all recomputed."""
    expected = {10: [], 12: [0], 16: [0, 1], 25: [0, 1, 2], 80: [0, 1, 2, 3]}
    assert on_ranks(1, blocks_run_twice, tiny(num_hidden_layers=4)) == [expected]
