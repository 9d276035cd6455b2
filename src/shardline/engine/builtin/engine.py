"""The built-in engine. Each rank holds a whole copy of the actor, and samples wherever torch runs."""

import sys
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from shardline.config.models import engine_shares_base
from shardline.config.resources import Resources
from shardline.config.schema import Config
from shardline.engine.builtin.compiled_decode import CompiledBlocks, should_compile
from shardline.engine.builtin.forward_mode import ATTENTION_NAME, ShapeProbeMode
from shardline.engine.builtin.generate_images import BatchImages, FeatureImages, PixelImages
from shardline.engine.builtin.hf_generate import GenerateRunner, probe_batching
from shardline.engine.builtin.kv_cache import KVCacheManager, LayerShape, PagePool, ceil_div
from shardline.engine.builtin.model_runner import ModelRunner
from shardline.engine.builtin.quantized import QuantizedWeights
from shardline.engine.builtin.scheduler import Scheduler
from shardline.engine.builtin.token_sampler import BannedTokens
from shardline.engine.images import EngineVision
from shardline.engine.interface import RequestSource
from shardline.engine.requests import RequestState, RequestTracker
from shardline.errors import UserError
from shardline.model.flops import heads_of
from shardline.model.probe.capabilities import probe_model
from shardline.model.quantizable import find_quantizable
from shardline.model.routing_replay import RoutingRecorder
from shardline.model.vision.vision import Vision
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard, local_shards
from shardline.runtime import cpu
from shardline.runtime.device import capacity, empty_cache, is_gpu
from shardline.runtime.heartbeat import Interrupted
from shardline.weights.building import ModelParts, materialize, stored_tensors
from shardline.weights.loading import StoredModel
from shardline.weights.reshard import Resharder

# At its peak, the sampler holds this many float32 tensors of the vocabulary's size for each sequence.
LOGIT_COPIES = 6


class TorchEngine:
    """Implements `Engine` on the transformers model itself.

    Most models run with continuous batching over a paged KV cache (`ModelRunner`). The others fall back to
    transformers' `generate` (`GenerateRunner`). The engine has no weights until `update_weights` is called.
    """

    ranks = 1

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        tokenizer: PreTrainedTokenizerBase,
        resources: Resources,
        vision: Vision | None = None,
    ) -> None:
        self.config = config.rollout
        self.mesh = mesh
        self.tokenizer = tokenizer
        self.resources = resources
        self.dtype = mesh.device_kind.compute_dtype(config.model.dtype)
        self.burst = mesh.device_kind.burst  # decode steps between two reads of the tokens on the host
        self.max_prompt_tokens = config.data.max_prompt_tokens
        self.max_response_tokens = max(config.response_tokens, config.rollout.longest_response)
        samples_per_step = config.train.prompts_per_step * config.rollout.samples_per_prompt
        self.usual_rows = min(config.rollout.max_sequences, ceil_div(samples_per_step, mesh.size))
        # Whether the engine can use the frozen weights of a LoRA actor in place of a copy.
        self.shares_base_weights = engine_shares_base(config, mesh.size)

        stored = StoredModel(config.model.path)
        capabilities = vision.capabilities(config.model.path) if vision else probe_model(stored.config)
        self.paged = capabilities.supports_packing and not capabilities.recurrent
        if not self.paged:
            if capabilities.supports_packing:
                # The probe chose the trainer's attention function, which works only on a `Pack` of
                # sequences. `generate` makes none, so it gets transformers' default attention.
                capabilities = replace(capabilities, attention=None)
            self.batching = probe_batching(capabilities)

        # A model that does not pass the probe with images keeps its tower, and is given pixels.
        takes_pixels = vision is not None and not capabilities.supports_packing
        attention = ATTENTION_NAME if self.paged else capabilities.attention
        self.parts = stored.empty(self.dtype, attention, vision=takes_pixels)
        if capabilities.plain_head:  # the logits need no weights besides the backbone's and the head's
            self.parts.keep_only(self.parts.backbone_name, self.parts.head_name)
        self.model: Any = self.parts.model.requires_grad_(False)
        bucket_bytes = int(self.config.bucket_mb * 2**20)
        # The recorder comes first, because it finds the experts by their weights.
        self.recorder = RoutingRecorder(self.parts) if config.algorithm.routing_replay else None
        self.quantized = None
        if self.config.quantization:
            self.quantized = QuantizedWeights(
                self.parts,
                find_quantizable(self.parts, is_gpu(mesh.device)),
                self.config.quantization,
                mesh,
                self.dtype,
                bucket_bytes,
                self.max_response_tokens,
            )
        self.parameter_shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        self._empty_parameters()  # first, so that `materialize` allocates no weights yet
        materialize(self.model, mesh.device)

        self.compiled_blocks = None
        if self.paged and should_compile(config, mesh.device_kind, len(self.parts.blocks)):
            self.compiled_blocks = CompiledBlocks(list(self.parts.blocks), mesh.device)

        self.vision = None
        self.batch_images = BatchImages()  # for `generate`
        if vision and takes_pixels:
            self.batch_images = PixelImages(vision)
        elif vision:
            if not self.paged and capabilities.two_way != "none":
                raise UserError(
                    "The torch engine cannot sample from a recurrent model whose images attend both ways."
                )
            self.vision = EngineVision(vision, config, mesh)
            self.batch_images = FeatureImages(self.vision, self.parts)
        excluded_ids = vision.excluded_ids if vision else ()
        self.banned = BannedTokens((id_ for id_ in excluded_ids if id_ < self.parts.vocab_size), mesh.device)

        self.context = _max_model_len(self.parts)  # the most tokens that a sequence may have
        self.resharder = Resharder(mesh, bucket_bytes)
        self.weight_bytes = 0  # of the weights that the engine does not share with the actor
        self.awake = False

    def update_weights(self, shards: list[Shard]) -> int:
        self._free_weights()
        shared = {shard.name: shard for shard in shards if self._can_share(shard)}
        for name, parameter in self.model.named_parameters():
            if name in shared:
                parameter.data = shared[name].tensor
            else:
                parameter.data = parameter.new_empty(self.parameter_shapes[name])

        copied = {name: tensor for name, tensor in stored_tensors(self.model).items() if name not in shared}
        self.weight_bytes = sum(tensor.nbytes for tensor in copied.values())
        received_bytes = self.resharder.fill(local_shards(copied.items()), shards)
        if self.quantized:
            received_bytes += self.quantized.update(shards)
            self.weight_bytes += self.quantized.nbytes
        if self.vision:
            received_bytes += self.vision.update_weights(shards)
            self.weight_bytes += self.vision.weight_bytes

        embedding = next(self.parts.embedding.parameters())
        cpu.use_decoding_kernels(
            self.model, self.parts.head, embedding, exclusive=self.paged, usual_rows=self.usual_rows
        )
        for shard in shared.values():
            if shard.lora_factors:  # the reshard has merged LoRA into the copied weights, but not into these
                lora_b, lora_a = shard.lora_factors
                cpu.add_lora_to_decoding(self._module_of(shard), lora_b.to(self.dtype), lora_a.to(self.dtype))
        if self.compiled_blocks:
            self._run_one_token()  # A layer makes its kernel in its first call, which must not be compiled.
        self.awake = True
        return received_bytes

    def _can_share(self, shard: Shard) -> bool:
        """Whether the engine can use the actor's tensor itself as this parameter."""
        if not self.shares_base_weights:
            return False
        if self.parameter_shapes.get(shard.name) != shard.tensor.shape:
            return False
        if not shard.lora_factors:
            return True
        # A LoRA update can run beside a shared weight only in a plain linear layer. If the CPU kernels
        # convert the weight to their own layout, they copy it anyway, and merging costs no more memory.
        return type(self._module_of(shard)) is nn.Linear and not cpu.repacks(shard.tensor)

    def _module_of(self, shard: Shard) -> nn.Module:
        module_name, _, _ = shard.name.rpartition(".")
        return self.model.get_submodule(module_name)

    @torch.no_grad()
    def run(self, feed: RequestSource) -> None:
        if not self.awake:
            raise RuntimeError("The engine has no weights. Call update_weights before run.")
        tracker = RequestTracker(feed, self.config.max_sequences, self.context, self.tokenizer)
        if self.paged:
            self._run_paged(tracker)
        else:
            self._run_with_generate(tracker)

    def _run_paged(self, tracker: RequestTracker) -> None:
        device = self.mesh.device
        prefix_pool = PagePool(self._layer_shapes, self.max_prompt_tokens, self.dtype, device)
        suffix_pool = PagePool(self._layer_shapes, self.max_response_tokens, self.dtype, device)
        kv_bytes_per_token = suffix_pool.page_bytes / suffix_pool.page_size
        scheduler = Scheduler(
            KVCacheManager(prefix_pool, suffix_pool),
            budget_bytes=self._budget_bytes,
            sampler_bytes=self._sampler_bytes,
            max_sequences=self.config.max_sequences,
        )
        runner = ModelRunner(
            self.parts,
            scheduler,
            max_prefill_tokens=self.resources.max_tokens_no_grad,
            burst=self.burst,
            max_speculative_rows=self.mesh.device_kind.max_speculative_rows if self.config.drafting else 0,
            recorder=self.recorder,
            vision=self.vision,
            banned=self.banned,
            compiled=self.compiled_blocks is not None and self.compiled_blocks.in_use,
        )

        new_groups = self._poll(tracker, [])
        while tracker.active:
            if new_groups:
                self._check_one_sequence_fits(_max_length(new_groups), kv_bytes_per_token)
            scheduler.add(new_groups)
            while tracker.released_keys:
                scheduler.release(tracker.released_keys.pop())
            advanced = runner.step()
            new_groups = self._poll(tracker, advanced)

    def _run_with_generate(self, tracker: RequestTracker) -> None:
        kv_elements_per_token = 0
        for layer in range(len(self.parts.blocks)):
            heads = heads_of(self.parts, layer)
            kv_elements_per_token += heads.num_kv_heads * (heads.head_dim + heads.value_dim)
        # The factor 2 is a margin, because the model manages this cache itself.
        kv_bytes_per_token = 2 * self.dtype.itemsize * kv_elements_per_token
        runner = GenerateRunner(
            self.model,
            self.batching,
            poll=partial(self._poll, tracker),
            max_batch_size=partial(self._max_batch_size, kv_bytes_per_token=kv_bytes_per_token),
            recorder=self.recorder,
            images=self.batch_images,
            banned=self.banned,
        )
        runner.run()

    def _poll(self, tracker: RequestTracker, advanced: list[RequestState]) -> list[list[RequestState]]:
        new_groups = tracker.poll(advanced)
        if tracker.active and self.mesh.heartbeat.shutdown_requested:
            raise Interrupted
        self.mesh.heartbeat.beat()
        return new_groups

    def sleep(self) -> None:
        """Frees the weights, if `rollout.release` is set. The KV cache exists only during `run`."""
        if self.config.release:
            self._free_weights()

    def close(self) -> None:
        self._free_weights()

    def _free_weights(self) -> None:
        cpu.drop_kernels(self.model)
        self._empty_parameters()
        if self.quantized:
            self.quantized.free()
        if self.vision:
            self.vision.sleep()
        self.awake = False
        empty_cache(self.mesh.device)

    def _empty_parameters(self) -> None:
        for parameter in self.model.parameters():
            parameter.data = parameter.new_empty(0)

    @property
    def _budget_bytes(self) -> float:
        """The part of the engine's memory that is left for the KV cache and the sampler."""
        return self.resources.engine_fraction * capacity(self.mesh.device) - self.weight_bytes

    @property
    def _sampler_bytes(self) -> int:
        """The memory that the sampler needs for one sequence."""
        return LOGIT_COPIES * torch.float32.itemsize * self.parts.vocab_size

    def _sequence_bytes(self, length: int, kv_bytes_per_token: float) -> float:
        return length * kv_bytes_per_token + self._sampler_bytes

    def _check_one_sequence_fits(self, length: int, kv_bytes_per_token: float) -> None:
        sequence_bytes = self._sequence_bytes(length, kv_bytes_per_token)
        if sequence_bytes > self._budget_bytes:
            needed_gb = (self.weight_bytes + sequence_bytes) / 1e9
            available_gb = (self.weight_bytes + self._budget_bytes) / 1e9
            raise UserError(
                f"The engine needs {needed_gb:.3g} GB for its weights and one sequence, but it has only "
                f"{available_gb:.3g} GB. Raise rollout.memory_fraction, or lower rollout.max_new_tokens or "
                "data.max_prompt_tokens."
            )

    def _max_batch_size(self, length: int, kv_bytes_per_token: float) -> int:
        """How many sequences of this length can run at once."""
        self._check_one_sequence_fits(length, kv_bytes_per_token)
        num_fitting = int(self._budget_bytes // self._sequence_bytes(length, kv_bytes_per_token))
        return min(num_fitting, self.config.max_sequences)

    @cached_property
    def _layer_shapes(self) -> list[LayerShape]:
        """The shapes of the keys and values of each attention layer."""
        return self._run_one_token().shapes

    @torch.no_grad()
    def _run_one_token(self) -> ShapeProbeMode:
        """Passes one token through the model, without a KV cache."""
        zero = torch.zeros(1, 1, dtype=torch.long, device=self.mesh.device)
        probe = ShapeProbeMode()
        self.parts.backbone(input_ids=zero, position_ids=zero, use_cache=False, forward_mode=probe)
        return probe


def _max_model_len(parts: ModelParts) -> int:
    """Returns the model's length limit. Learned position embeddings have one, but RoPE does not."""
    if getattr(parts.config, "rope_parameters", None):
        return sys.maxsize
    return parts.layer_setting(0, "max_position_embeddings") or sys.maxsize


def _max_length(groups: list[list[RequestState]]) -> int:
    """The greatest length that one of these requests may reach, prompt included."""
    return max(len(state.request.ids) + state.limit for group in groups for state in group)
