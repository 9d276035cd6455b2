"""Chooses the fastest way through a model that agrees with its own forward pass, by trying them."""

import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardline.compat import private_api
from shardline.data.batch import TokenSequence
from shardline.data.packing import Pack
from shardline.model.kernels.attention import PACKED_ATTENTION
from shardline.model.kernels.delta_net import delta_nets, follow_packs
from shardline.model.kernels.logprobs import Head
from shardline.model.probe.tiny_model import VOCABULARY, random_model, shrunken_configs, trying_out
from shardline.parallel.collectives import ALONE
from shardline.parallel.expert import Dispatcher, expert_modules
from shardline.weights.building import ModelParts, empty_model

TOLERANCE = 1e-3  # of the largest output. Rounding stays far below it, and a fault far above


@dataclass(frozen=True)
class Capabilities:
    supports_packing: bool = False  # else one sequence at a time
    recurrent: bool = False  # some of its mixers carry a state along a pack
    plain_head: bool = (
        False  # its logits are a product of its last hidden states; else its own code makes them
    )
    attention: str | None = "eager"  # as transformers names it; None is its default
    supports_pipeline: bool = False  # only the hidden states pass from block to block
    has_unused_weights: bool = True  # a pass may leave some of a block's weights unused
    reason: str = ""  # why it takes no packs
    refusal: str = ""  # why it cannot be trained at all
    tiny_config: Any = None  # the config on which this was tried

    def __str__(self) -> str:
        if not self.supports_packing:
            return f"one sequence at a time, since {self.reason}"
        return "packs with state" if self.recurrent else "tree packs"


def plain_head(config: Any, temperature: float = 1.0) -> Head:
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return Head(temperature, scale, getattr(config, "final_logit_softcapping", None))


@dataclass(frozen=True)
class _Settings:
    """A config that a cache can look up."""

    text: str
    config: Any = field(compare=False)


def probe_model(config: Any, classifier: bool = False) -> Capabilities:
    return _find(_Settings(config.to_json_string(use_diff=False), config), classifier)


@lru_cache(maxsize=8)
def _find(settings: _Settings, classifier: bool) -> Capabilities:
    config, kind = settings.config, type(settings.config)
    with warnings.catch_warnings(action="ignore"):
        empty_model(config, torch.float32, None, classifier)  # imports its code, or says why it cannot
        capabilities = Capabilities()
        for smaller in shrunken_configs(config):
            for seed in range(2):  # a near tie between two experts can spoil one trial
                try:
                    with trying_out(config, seed), torch.enable_grad():
                        capabilities = _Trial(kind.from_dict(deepcopy(smaller)), classifier).capabilities()
                except Exception as error:
                    capabilities = Capabilities(
                        reason=f"no smaller copy of it could be tried ({_first_line(error)})"
                    )
                    break
                if capabilities.supports_packing or not capabilities.reason.endswith("differ"):
                    return capabilities
            if capabilities.tiny_config:
                break
    return capabilities


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"


def agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool(
        (found - expected).abs().max() < TOLERANCE * expected.abs().max()
    )


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except Exception:
        return False


class _Trial:
    """Two responses to one prompt, a third to a prompt that begins alike, and a short one."""

    def __init__(self, config: Any, classifier: bool) -> None:
        self.config, self.classifier = config, classifier
        self.own = random_model(config, "eager", classifier)
        words = min(VOCABULARY - 1, self.own.layer_setting(0, "vocab_size") or VOCABULARY)
        ids = np.random.default_rng(0).integers(3, words, 64, np.int32)
        prompts = ids[:13], ids[:13], np.append(ids[:9], ids[13:15]), ids[15:17]
        self.branches = list(map(TokenSequence, prompts, (ids[20:34], ids[34:39], ids[39:50], ids[50:53])))
        self.rows = [
            torch.from_numpy(np.append(each.prompt, each.continuation)).long()[None] for each in self.branches
        ]

    def capabilities(self) -> Capabilities:
        capabilities, row = Capabilities(tiny_config=self.config), self.rows[0]
        with torch.no_grad():
            outputs = self._hidden if self.classifier else self._logits
            expected = outputs(self.own, row)
            if not expected.isfinite().all():
                raise ValueError("its outputs are not finite")
            if not agree(outputs(self.own, row[:, :15]), expected[:15]):
                return replace(
                    capabilities, refusal="a token's logits depend on the tokens after it", reason="differ"
                )
            capabilities = replace(
                capabilities, plain_head=_holds(lambda: self._has_plain_head(row, expected))
            )
        if not capabilities.plain_head:
            reason = "its logits are no plain product of its hidden states"
        else:
            try:
                if packed := self._packed(capabilities):
                    return packed
                reason = "its results in a pack differ"
            except Exception as error:
                reason = f"it cannot read a pack ({_first_line(error)})"
        with torch.no_grad():
            usual = _holds(lambda: agree(outputs(self._twin(None), row), expected))
        return replace(capabilities, reason=reason, attention=None if usual else "eager")

    def _logits(self, parts: ModelParts, row: Tensor) -> Tensor:
        return parts.model(input_ids=row, use_cache=False).logits[0]

    def _hidden(self, parts: ModelParts, row: Tensor, **arguments: Any) -> Tensor:
        return parts.backbone(input_ids=row, use_cache=False, **arguments).last_hidden_state[0]

    def _has_plain_head(self, row: Tensor, logits: Tensor) -> bool:
        if type(self.own.head) is not nn.Linear or self.classifier:
            return type(self.own.head) is nn.Linear
        products = self.own.head(self._hidden(self.own, row))
        return agree(plain_head(self.own.config).logits(products), logits)

    def _twin(self, attention: str | None) -> ModelParts:
        twin = ModelParts(empty_model(self.config, torch.float32, attention, self.classifier))
        twin.model.load_state_dict(self.own.model.state_dict(), assign=True)
        return twin

    def _packed(self, capabilities: Capabilities) -> Capabilities | None:
        twin = self._twin(PACKED_ATTENTION)
        for mixer in (mixers := delta_nets(twin.backbone)):
            follow_packs(mixer)
        for experts in expert_modules(twin.backbone).values():
            Dispatcher(experts)

        def run(branches: list[TokenSequence]) -> Tensor:
            pack = Pack(branches, torch.device("cpu"))
            hidden = self._hidden(
                twin, pack.ids[None], position_ids=pack.positions[None], pack=pack, sequence=ALONE
            )
            return hidden[pack.prediction_indices] if branches else hidden

        with torch.no_grad():
            pairs = zip(self.branches, self.rows, strict=True)
            expected = torch.cat([self._hidden(self.own, row)[len(each.prompt) - 1 :] for each, row in pairs])
            if not agree(run(self.branches), expected):
                return None
        calls = _record_calls(twin)
        weights = [weight for weight in twin.blocks.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(run([]).sum(), weights, allow_unused=True)
        has_unused_weights = any(gradient is None for gradient in gradients)
        supports_pipeline = _is_chain(twin, calls)
        return replace(
            capabilities,
            supports_packing=True,
            recurrent=bool(mixers),
            attention=PACKED_ATTENTION,
            supports_pipeline=supports_pipeline,
            has_unused_weights=has_unused_weights,
        )


def _record_calls(parts: ModelParts) -> list[tuple[Any, ...]]:
    """Will hold the module, arguments and result of each call of a block, or of a sibling with weights."""
    calls: list[tuple[Any, ...]] = []
    siblings = [
        each for each in parts.backbone.children() if each is not parts.blocks and list(each.parameters())
    ]
    for module in (*parts.blocks, *siblings):
        module.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True)
    return calls


def _is_chain(parts: ModelParts, calls: list[tuple[Any, ...]]) -> bool:
    """Whether embeddings come first, and then each module reads only what the one before it gave."""
    first = next((at for at, (module, *_) in enumerate(calls) if not isinstance(module, nn.Embedding)), 0)
    chain, blocks = calls[first:], list(parts.blocks)
    called = {id(parameter) for module, *_ in calls for parameter in module.parameters()}
    if [module for module, *_ in chain[: len(blocks)]] != blocks or len(called) != len(
        list(parts.backbone.parameters())
    ):
        return False
    previous = None
    for module, args, kwargs, result in chain:
        given = [dict(each) if isinstance(each, Mapping) else each for each in (*args[1:], *kwargs.values())]
        others = [leaf for leaf in private_api.leaves(given) if isinstance(leaf, Tensor)]
        fits = isinstance(result, Tensor) and result.shape == (1, 1, parts.config.hidden_size)
        if not (args and fits) or isinstance(module, nn.Embedding) or any(x.requires_grad for x in others):
            return False
        if previous is not None and not torch.equal(args[0], previous):
            return False
        previous = result
    return True
