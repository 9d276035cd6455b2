"""The built-in engine: a whole copy of the actor on each rank, which samples wherever torch runs."""

import sys
from collections import deque
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from shardline.config.models import engine_shares_base
from shardline.config.resources import Resources
from shardline.config.schema import Config
from shardline.engine.builtin.generation import Generation
from shardline.engine.builtin.kv_cache import LayerShape, Pages
from shardline.engine.builtin.own_cache import find_batching, generate_with, next_batch
from shardline.engine.builtin.phases import ATTENTION, Survey
from shardline.engine.builtin.residents import Residents
from shardline.engine.interface import RequestSource
from shardline.engine.requests import RequestState, RequestTracker
from shardline.errors import UserError
from shardline.model.flops import heads_of
from shardline.model.probe.capabilities import probe_model
from shardline.model.routing_replay import RoutingRecorder
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard, held_shards
from shardline.runtime import cpu
from shardline.runtime.device import capacity, empty_cache
from shardline.runtime.heartbeat import Interrupted
from shardline.weights.building import materialize, stored_tensors
from shardline.weights.loading import StoredModel
from shardline.weights.reshard import Resharder

LOGIT_COPIES = 6  # float32 rows of the vocabulary's size that sampling holds per sequence, at its peak


class TorchEngine:
    ranks = 1

    def __init__(
        self, config: Config, mesh: Mesh, tokenizer: PreTrainedTokenizerBase, resources: Resources
    ) -> None:
        self.config, self.mesh, self.tokenizer, self.resources = config.rollout, mesh, tokenizer, resources
        self.lengths = (
            config.data.max_prompt_tokens,
            max(config.response_tokens, config.rollout.longest_response),
        )
        self.shares = engine_shares_base(config, mesh.size)
        stored, self.dtype = StoredModel(config.model.path), mesh.kind.compute_dtype(config.model.dtype)
        capabilities = probe_model(stored.config)
        self.paged = capabilities.supports_packing and not capabilities.recurrent
        if not self.paged:
            capabilities = (
                replace(capabilities, attention=None) if capabilities.supports_packing else capabilities
            )
            self.batching = find_batching(capabilities)
        parts = self.parts = stored.empty(self.dtype, ATTENTION if self.paged else capabilities.attention)
        if capabilities.plain_head:
            parts.keep_only(parts.prefix, parts.head_name)
        self.model: Any = parts.model.requires_grad_(False)
        self.shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        for parameter in self.model.parameters():
            parameter.data = parameter.new_empty(0)
        materialize(self.model, mesh.device)
        self.burst, self.resharder = mesh.kind.burst, Resharder(mesh, int(self.config.bucket_mb * 2**20))
        rotates = getattr(parts.config, "rope_parameters", None)  # else its learned positions end
        self.context = (
            sys.maxsize if rotates else parts.layer_setting(0, "max_position_embeddings") or sys.maxsize
        )
        self.recorder = RoutingRecorder(parts) if config.algorithm.routing_replay else None
        self.awake = False

    def update_weights(self, shards: list[Shard]) -> int:
        self._free_weights()
        lent = {shard.name: shard for shard in shards if self.shares and self._can_borrow(shard)}
        for name, parameter in self.model.named_parameters():
            parameter.data = lent[name].tensor if name in lent else parameter.new_empty(self.shapes[name])
        own = {name: tensor for name, tensor in stored_tensors(self.model).items() if name not in lent}
        self.weight_bytes = sum(tensor.nbytes for tensor in own.values())
        received = self.resharder.fill(held_shards(own.items()), shards)
        embedding = next(self.parts.embedding.parameters())
        cpu.use_decoding_kernels(self.model, self.parts.head, embedding, exclusive=self.paged)
        for name, shard in lent.items():
            if shard.update:
                layer = self.model.get_submodule(name.rpartition(".")[0])
                layer.forward = partial(_with_update, layer, *(x.to(self.dtype) for x in shard.update))
        self.awake = True
        return received

    def _can_borrow(self, shard: Shard) -> bool:
        """An adapter's update is merged if that costs no memory, as decoding copies the weight anyway."""
        owner = self.model.get_submodule(shard.name.rpartition(".")[0])
        beside = type(owner) is nn.Linear and not cpu.repacks(shard.tensor)
        return self.shapes.get(shard.name) == shard.tensor.shape and (not shard.update or beside)

    @torch.no_grad()
    def run(self, feed: RequestSource) -> None:
        if not self.awake:
            raise RuntimeError("the engine has no weights: call refresh first")
        drafts = RequestTracker(feed, self.config.max_sequences, self.context, self.tokenizer)
        (self._run_paged if self.paged else self._run_with_own_cache)(drafts)

    def _poll(self, drafts: RequestTracker, advanced: list[RequestState]) -> list[list[RequestState]]:
        groups = drafts.poll(advanced)
        if drafts.open and self.mesh.heartbeat.shutdown_requested:
            raise Interrupted
        self.mesh.heartbeat.beat()
        return groups

    def _run_paged(self, drafts: RequestTracker) -> None:
        like = torch.empty(0, dtype=self.dtype, device=self.mesh.device)
        lengths = self.lengths
        prompts, own = (Pages(self._layers, longest, like) for longest in lengths)
        residents = Residents((prompts, own), self._room, self._row_bytes, self.config.max_sequences)
        spare_rows = self.mesh.kind.spare_rows if self.config.drafting else 0
        generation = Generation(
            self.parts, residents, self.resources.max_tokens_no_grad, self.burst, spare_rows, self.recorder
        )
        groups = self._poll(drafts, [])
        while drafts.open:
            if groups:
                self._fitting(
                    max(len(each.request.ids) + each.limit for group in groups for each in group),
                    own.page_bytes / own.tokens,
                )
            residents.add(groups)
            while drafts.ended:
                residents.kept.pop(drafts.ended.pop(), None)
            groups = self._poll(drafts, generation.advance())

    def _run_with_own_cache(self, drafts: RequestTracker) -> None:
        """A batch cannot be joined. Once half of it is done, the rest starts again with those that wait."""
        heads = [heads_of(self.parts, layer) for layer in range(len(self.parts.blocks))]
        token_bytes = (
            2 * self.dtype.itemsize * sum(each.kv * (each.width + each.value_width) for each in heads)
        )
        waiting, batch = deque[RequestState](), list[RequestState]()

        def poll() -> bool:
            waiting.extend(draft for group in self._poll(drafts, batch) for draft in group)
            return (
                bool(waiting) and self.batching.padded and 2 * sum(each.done for each in batch) >= len(batch)
            )

        poll()
        while waiting := deque(draft for draft in (*batch, *waiting) if not draft.done):
            batch = next_batch(waiting, self.batching, partial(self._fitting, token_bytes=token_bytes))
            generate_with(self.model, batch, self.batching, poll, self.recorder)

    def sleep(self) -> None:
        """The KV cache lives only during `run`."""
        if self.config.release:
            self._free_weights()

    def close(self) -> None:
        self._free_weights()

    def _free_weights(self) -> None:
        cpu.drop_kernels(self.model)
        for parameter in self.model.parameters():
            parameter.data = parameter.new_empty(0)
        self.awake = False
        empty_cache(self.mesh.device)

    @property
    def _room(self) -> float:
        return self.resources.engine_fraction * capacity(self.mesh.device) - self.weight_bytes

    @property
    def _row_bytes(self) -> int:
        return LOGIT_COPIES * 4 * self.parts.vocabulary

    def _fitting(self, tokens: int, token_bytes: float) -> int:
        """How many sequences of this length fit."""
        if (needed := tokens * token_bytes + self._row_bytes) > self._room:
            raise UserError(
                f"The engine needs {(self.weight_bytes + needed) / 1e9:.3g} GB for its weights and one "
                f"sequence, and has {(self.weight_bytes + self._room) / 1e9:.3g} GB. Raise "
                "rollout.memory_fraction, or lower rollout.max_new_tokens or data.max_prompt_tokens."
            )
        return min(int(self._room // needed), self.config.max_sequences)

    @cached_property
    def _layers(self) -> list[LayerShape]:
        token, survey = torch.zeros(1, 1, dtype=torch.long, device=self.mesh.device), Survey()
        self.parts.backbone(input_ids=token, position_ids=token, use_cache=False, phase=survey)
        return survey.shapes


def _with_update(layer: Any, up: Tensor, down: Tensor, x: Tensor) -> Tensor:
    return cpu.linear(x, layer.weight, layer.bias) + F.linear(F.linear(x, down), up)
