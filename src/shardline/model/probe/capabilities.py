"""Finds out which fast paths a model supports, by testing them on a tiny random copy of it.

The reference is always the copy's own forward pass with eager attention, one sequence at a time. The probe
asks these questions in order:

1. Is the model causal? If a token's output depends on later tokens, the model cannot be trained.
2. Are its logits a linear function of its last hidden states? If so, log-probs can be computed without
   holding all the logits. If not, the model's own code computes them, one sequence at a time.
3. Does it give the same hidden states in a pack? If not, it runs one sequence at a time.
4. If it can be packed: can it be cut into pipeline stages, and does a pass use all of its weights?

The answers depend only on the model's config, so every rank gets the same ones without communication.
"""

import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardline.data.packed_images import TwoWayLayers
from shardline.data.packing import Pack
from shardline.data.sequences import TokenSequence
from shardline.model.kernels.attention import PACKED_ATTENTION
from shardline.model.kernels.delta_net import delta_nets, enable_packing
from shardline.model.kernels.logprobs import Head
from shardline.model.probe.block_chain import is_simple_chain, record_calls
from shardline.model.probe.tiny_model import (
    TINY_VOCAB_SIZE,
    random_model,
    shrunken_configs,
    tiny_model_context,
)
from shardline.parallel.collectives import ALONE
from shardline.parallel.expert import ExpertDispatcher, expert_modules
from shardline.weights.building import ModelParts, empty_model

# The largest accepted error, relative to the largest output. Rounding is far below it, and a fault far above.
TOLERANCE = 1e-3
# A near tie between two experts can make correct code disagree, so a mismatch is retried with other weights.
NUM_SEEDS = 2
CAUSALITY_PREFIX_LENGTH = 15  # the outputs of this many tokens must not change when more tokens follow


@dataclass(frozen=True)
class Capabilities:
    """What the probe found out about a model. The defaults describe the slowest and safest path."""

    # Whether several sequences can share a pack. If not, the model runs one sequence at a time.
    supports_packing: bool = False
    # Whether the model is packed and has layers that carry a state from token to token.
    recurrent: bool = False
    # Whether the function `plain_head` reproduces the logits. If not, the model's own code computes them.
    plain_head: bool = False
    # The `attn_implementation` to build the model with. None is transformers' default.
    attention: str | None = "eager"
    # Whether only the hidden states pass from block to block.
    supports_pipeline: bool = False
    # Whether a pass may leave some weights of a block without a gradient.
    has_unused_weights: bool = True
    # Why the model cannot be packed, as a clause for a message. Empty if it can be.
    no_packing_reason: str = ""
    # Whether a token's output depends only on itself and earlier tokens. If not, it cannot be trained.
    is_causal: bool = True
    # The config of the tiny copy, or None if no copy could be run.
    tiny_config: Any = None
    # The layers in which the tokens of an image attend both ways. `images.py` sets this and the next.
    two_way: TwoWayLayers = "none"
    # The number of first blocks after each of which further features of an image are added.
    deepstack_depth: int = 0

    def __str__(self) -> str:
        """Returns the short name of the model's path, as the table in docs/models.md has it."""
        if not self.supports_packing:
            return f"one sequence at a time, since {self.no_packing_reason}"
        return "packed recurrent" if self.recurrent else "packed attention"

    def describe(self) -> str:
        """Returns a sentence for the log that says how the model is run."""
        if not self.supports_packing:
            return f"sequences run one at a time, because {self.no_packing_reason}."
        sentence = "sequences are packed, and shared prefixes are computed once."
        if self.recurrent:
            sentence += " Its recurrent layers continue from the state at the end of the prefix."
        return sentence


def plain_head(config: Any, temperature: float = 1.0) -> Head:
    """Returns the scale and soft cap that a model's config prescribes for its logits."""
    multiplier = getattr(config, "logit_scale", None) or 1
    divisor = getattr(config, "logits_scaling", None) or 1
    return Head(temperature, multiplier / divisor, getattr(config, "final_logit_softcapping", None))


def probe_model(config: Any, classifier: bool = False) -> Capabilities:
    """Returns the capabilities of the model with this transformers config. The result is cached."""
    return _probe_cached(HashableConfig(config.to_json_string(use_diff=False), config), classifier)


@dataclass(frozen=True)
class HashableConfig:
    """A transformers config that is hashed and compared by its JSON form, to serve as a cache key."""

    json: str
    config: Any = field(compare=False)


class _ProbeResult(NamedTuple):
    """The outcome of probing one tiny model."""

    capabilities: Capabilities
    # Whether a test failed only because numbers disagreed. Other random weights might pass it.
    numerical_mismatch: bool = False


@lru_cache(maxsize=8)
def _probe_cached(key: HashableConfig, classifier: bool) -> Capabilities:
    """Probes the first tiny version of the model that can be built and run."""
    capabilities = Capabilities()
    with warnings.catch_warnings(action="ignore"):
        # This imports the model's code, or raises the error that says why transformers cannot build it.
        empty_model(key.config, torch.float32, None, classifier)
        for tiny_settings in shrunken_configs(key.config):
            try:
                return _probe_with_retry(key.config, tiny_settings, classifier)
            except Exception as error:
                reason = f"no tiny copy of it could be built and run for a test ({summarize(error)})"
                capabilities = Capabilities(no_packing_reason=reason)
    return capabilities


def _probe_with_retry(config: Any, tiny_settings: dict[str, Any], classifier: bool) -> Capabilities:
    for seed in range(NUM_SEEDS):
        with tiny_model_context(config, seed), torch.enable_grad():
            tiny_config = type(config).from_dict(deepcopy(tiny_settings))
            result = _ModelProbe(tiny_config, classifier).run()
        if not result.numerical_mismatch:
            break
    return result.capabilities


class _ModelProbe:
    """Runs the tests of the module's docstring on one tiny model with random weights."""

    def __init__(self, tiny_config: Any, classifier: bool) -> None:
        self.tiny_config = tiny_config
        self.classifier = classifier
        self.reference = random_model(tiny_config, "eager", classifier)
        self.sequences = _test_sequences(self.reference)

    def run(self) -> _ProbeResult:
        """Returns the model's capabilities. Raises an error if even its own forward pass does not work."""
        capabilities = Capabilities(tiny_config=self.tiny_config)
        input_ids = _input_ids(self.sequences[0])
        expected = self._outputs(self.reference, input_ids)
        if not expected.isfinite().all():
            raise ValueError("its outputs are not finite")

        prefix_outputs = self._outputs(self.reference, input_ids[:, :CAUSALITY_PREFIX_LENGTH])
        if not is_close(prefix_outputs, expected[:CAUSALITY_PREFIX_LENGTH]):
            capabilities = replace(capabilities, is_causal=False, no_packing_reason="it is not causal")
            return _ProbeResult(capabilities, numerical_mismatch=True)

        has_plain_head = passes(lambda: self._has_plain_head(input_ids, expected))
        capabilities = replace(capabilities, plain_head=has_plain_head)
        numerical_mismatch = False
        if not has_plain_head:
            reason = "its logits are not a linear function of its last hidden states"
        else:
            try:
                packed_capabilities = self._try_packing(capabilities)
                if packed_capabilities is not None:
                    return _ProbeResult(packed_capabilities)
                reason = "it gives different results when sequences are packed"
                numerical_mismatch = True
            except Exception as error:
                reason = f"it fails on packed sequences ({summarize(error)})"

        attention = self._unpacked_attention(input_ids, expected)
        capabilities = replace(capabilities, no_packing_reason=reason, attention=attention)
        return _ProbeResult(capabilities, numerical_mismatch)

    @torch.no_grad()
    def _outputs(self, parts: ModelParts, input_ids: Tensor) -> Tensor:
        """Returns one row per token: the logits, or for a classifier the last hidden states."""
        if self.classifier:
            return _hidden_states(parts, input_ids)
        return parts.model(input_ids=input_ids, use_cache=False).logits[0]

    @torch.no_grad()
    def _has_plain_head(self, input_ids: Tensor, expected_logits: Tensor) -> bool:
        if type(self.reference.head) is not nn.Linear:
            return False
        if self.classifier:
            return True
        raw_logits = self.reference.head(_hidden_states(self.reference, input_ids))
        return is_close(plain_head(self.reference.config).logits(raw_logits), expected_logits)

    def _unpacked_attention(self, input_ids: Tensor, expected: Tensor) -> str | None:
        """Chooses transformers' default attention if it agrees with eager attention, which is slower."""

        def default_agrees() -> bool:
            return is_close(self._outputs(self._copy_with_attention(None), input_ids), expected)

        return None if passes(default_agrees) else "eager"

    def _copy_with_attention(self, attention: str | None) -> ModelParts:
        """Builds the model again with another attention implementation. It shares the reference's weights."""
        parts = ModelParts(empty_model(self.tiny_config, torch.float32, attention, self.classifier))
        parts.model.load_state_dict(self.reference.model.state_dict(), assign=True)
        return parts

    def _try_packing(self, capabilities: Capabilities) -> Capabilities | None:
        """Returns the capabilities of the packed model, or None if packing changes its results."""
        packed = self._copy_with_attention(PACKED_ATTENTION)
        prepare_for_packs(packed)
        if not self._pack_matches_reference(packed):
            return None

        # An empty pack holds one padding token, so it leaves as many weights unused as any pass can.
        calls = record_calls(packed)
        hidden = _packed_hidden_states(packed, Pack([], torch.device("cpu")))
        weights = [weight for weight in packed.blocks.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(hidden.sum(), weights, allow_unused=True)
        return replace(
            capabilities,
            supports_packing=True,
            recurrent=bool(delta_nets(packed.backbone)),
            attention=PACKED_ATTENTION,
            supports_pipeline=is_simple_chain(packed, calls),
            has_unused_weights=any(gradient is None for gradient in gradients),
        )

    @torch.no_grad()
    def _pack_matches_reference(self, packed: ModelParts) -> bool:
        """Compares the hidden states that predict the responses, in one pack and sequence by sequence."""
        expected = []
        for sequence in self.sequences:
            hidden = _hidden_states(self.reference, _input_ids(sequence))
            expected.append(hidden[len(sequence.prompt) - 1 :])
        pack = Pack(self.sequences, torch.device("cpu"))
        actual = _packed_hidden_states(packed, pack)[pack.prediction_indices]
        return is_close(actual, torch.cat(expected))


def prepare_for_packs(parts: ModelParts) -> None:
    """Replaces the same forward passes as training does. The model must have `PACKED_ATTENTION`."""
    for layer in delta_nets(parts.backbone):
        enable_packing(layer)
    for experts in expert_modules(parts.backbone).values():
        ExpertDispatcher(experts)


def _test_sequences(parts: ModelParts) -> list[TokenSequence]:
    """Returns four sequences of random tokens that cover each kind of sharing in a pack."""
    vocab_size = parts.layer_setting(0, "vocab_size") or TINY_VOCAB_SIZE
    # The first three ids and the last one are left out, because they may be special tokens.
    ids = np.random.default_rng(0).integers(3, min(TINY_VOCAB_SIZE - 1, vocab_size), 64, np.int32)
    prompt = ids[:13]
    prompt_with_same_prefix = np.append(ids[:9], ids[13:15])
    unrelated_prompt = ids[15:17]
    return [
        TokenSequence(prompt, ids[20:34]),
        TokenSequence(prompt, ids[34:39]),
        TokenSequence(prompt_with_same_prefix, ids[39:50]),
        TokenSequence(unrelated_prompt, ids[50:53]),
    ]


def _input_ids(sequence: TokenSequence) -> Tensor:
    """Returns a whole sequence as [1, tokens]."""
    return torch.from_numpy(np.append(sequence.prompt, sequence.continuation)).long()[None]


def _hidden_states(parts: ModelParts, input_ids: Tensor, **kwargs: Any) -> Tensor:
    """Returns the backbone's last hidden states as [tokens, hidden_size]."""
    return parts.backbone(input_ids=input_ids, use_cache=False, **kwargs).last_hidden_state[0]


def _packed_hidden_states(parts: ModelParts, pack: Pack) -> Tensor:
    return _hidden_states(parts, pack.ids[None], position_ids=pack.positions[None], pack=pack, sequence=ALONE)


def is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() < TOLERANCE * expected.abs().max())


def passes(test: Callable[[], bool]) -> bool:
    """Runs a test on a model's own code, and counts any exception as a failure."""
    try:
        return test()
    except Exception:
        return False


def summarize(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:120]}"
