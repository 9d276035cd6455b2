"""Builds a transformers model, splits it over the ranks, and loads this rank's part of its weights."""

from typing import Any

import torch
from torch import Tensor, nn

from shardline.config.models import ModelSettings, ModelSpec
from shardline.config.schema import ModelConfig, ParallelConfig
from shardline.model.blocks import BlockRunner
from shardline.model.flops import FlopCounter
from shardline.model.kernels.delta_net import delta_nets, enable_packing
from shardline.model.kernels.fusion import Fusion
from shardline.model.network import Network
from shardline.model.probe.capabilities import probe_model
from shardline.model.probe.layout import layout_problem
from shardline.model.routing_replay import RoutingReplay
from shardline.model.vision.model_images import ModelImages
from shardline.model.vision.vision import Vision
from shardline.parallel import tensor
from shardline.parallel.expert import ExpertDispatcher, expert_modules
from shardline.parallel.fsdp import FSDPUnits
from shardline.parallel.mesh import Mesh
from shardline.parallel.pipeline import Stage, partition_blocks
from shardline.runtime.cpu import use_training_kernels
from shardline.weights.building import (
    ModelParts,
    empty_model,
    materialize,
    model_config,
    parameter_count,
    stored_tensors,
)
from shardline.weights.loading import StoredModel

VALUE_HEAD_NAMES = ("score.weight", "score.bias")  # the value head, which a critic's checkpoint may lack


class BaseModel:
    """The sharded weights of one model. With LoRA, several roles can share one frozen `BaseModel`.

    The model is built on the meta device. Pipeline, tensor and expert parallelism and FSDP2 are applied to
    it in that order. Only then is memory allocated, so no rank ever holds more than its own shards.

    Args:
        spec: The role that the model is loaded for.
        settings: What all models of the run share.
        mesh: The ranks to split the model over.
        weights: Whether to allocate and load the weights. If false, the model stays on the meta device.
        vision: The rank's images, in a run that has any. A classifier does not read them.
    """

    def __init__(
        self,
        spec: ModelSpec,
        settings: ModelSettings,
        mesh: Mesh,
        weights: bool,
        vision: Vision | None = None,
    ) -> None:
        is_classifier = spec.head == "classes"
        self.vision = None if is_classifier else vision
        self.mesh = mesh
        self.dtype = mesh.device_kind.compute_dtype(settings.model.dtype)
        self.hf_config = model_config(spec.path)
        self.capabilities = probe_model(self.hf_config, is_classifier)
        if self.vision:
            self.capabilities = self.vision.capabilities(spec.path)
        self.dispatchers: dict[str, ExpertDispatcher] = {}  # by the name of their experts' module
        # The weights for which each tensor parallel rank computes only a part of the gradient.
        self.partial_gradient_names: list[str] = []
        # The name of a tied embedding, on the first and last pipeline stages, which each hold a copy of it.
        self.tied_across_stages: str | None = None

        checkpoint = StoredModel(spec.path, is_classifier) if weights else None
        self.parts = self._build_on_meta(spec, checkpoint, self.capabilities.attention)
        # Whether the checkpoint stores an LM head of its own although its config ties it to the embedding.
        self.has_untied_head = bool(checkpoint and checkpoint.has_untied_head)
        # A classifier that cannot be packed on this layout runs its own forward pass, on padded rows.
        runs_padded = is_classifier and not self._can_pack(mesh.config)
        if runs_padded:
            self.parts = self._build_on_meta(spec, checkpoint, attention=None)

        self.images: ModelImages | None = None
        self._first_stage_extra = 0  # The parameters that the first pipeline stage holds for images.
        if self.vision:
            trains_tower = settings.model.train_vision and spec.trains_weights
            if trains_tower:
                self._first_stage_extra = sum(map(Tensor.numel, self.parts.vision_tensors().values()))
            self.images = ModelImages(self.vision, spec.path, self.parts, trains_tower, mesh)
            if weights and self.images.uses_frozen_tower:
                self.vision.frozen_tower(spec.path)  # loads it now, and not in the first step

        # A compiled block must run the same code for every length. The probe shows that only for a model
        # that can be packed. Padded rows are not packs, so `BlockRunner` runs their blocks eagerly anyway.
        can_compile = self.capabilities.supports_packing or runs_padded
        self.fusion = _choose_fusion(settings.model, mesh, can_compile)
        self.flop_counter = FlopCounter(self.parts)  # counts the whole model, so it comes before the split
        self.replay: RoutingReplay | None = None
        if settings.routing_replay and spec.role == "actor":
            self.replay = RoutingReplay(self.parts)
        use_training_kernels(self.parts.model, mesh.device)

        self.module: Any = self.parts.model
        if not runs_padded:
            self.module = self._build_network(spec, settings.temperature)
        for parameter in self.module.parameters():
            parameter.requires_grad &= spec.trains_weights

        # The blocks of other pipeline stages have no parameters on this rank.
        local_blocks = [block for block in self.parts.blocks if parameter_count(block)]
        self.runner = BlockRunner(
            local_blocks,
            self.fusion,
            mesh.heartbeat,
            fill_missing_gradients=self.capabilities.has_unused_weights and mesh.size > 1,
            replay=self.replay,
        )
        stays_on_host = spec.role in settings.memory.offload_layers
        self.fsdp = FSDPUnits(self.module, local_blocks, mesh, self.dtype, stays_on_host)
        if checkpoint:
            self._load_weights(spec, checkpoint, stays_on_host)

    def value_head(self, spec: ModelSpec) -> nn.Linear:
        """Returns a linear layer on the meta device that maps the last hidden states to one value."""
        input_size = self.parts.head.in_features if self.capabilities.plain_head else self.parts.hidden_size
        return nn.Linear(input_size, 1, bias=not spec.is_trained_reward_model, device="meta")

    def tensors(self) -> dict[str, Tensor]:
        """Returns this rank's parameters and persistent buffers, under names that no layout changes."""
        if not isinstance(self.module, Network):
            return stored_tensors(self.module)
        tensors = self.module.tensors()
        if self.tied_across_stages and self.module.stage.is_last:
            tensors[self.tied_across_stages] = tensors.pop(f"{self.parts.head_name}.weight")
        return tensors

    def _build_on_meta(
        self, spec: ModelSpec, checkpoint: StoredModel | None, attention: str | None
    ) -> ModelParts:
        # Trained weights are stored in float32, and FSDP2 casts them for each pass.
        storage_dtype = torch.float32 if spec.trains_weights else self.dtype
        with_tower = self.vision is not None
        if checkpoint:
            return checkpoint.empty(storage_dtype, attention, with_tower)
        model = empty_model(self.hf_config, storage_dtype, attention, spec.head == "classes")
        return ModelParts(model, with_tower)

    def _can_pack(self, parallel: ParallelConfig) -> bool:
        if not self.capabilities.supports_packing:
            return False
        return layout_problem(self.parts, self.capabilities, parallel) is None

    def _build_network(self, spec: ModelSpec, temperature: float) -> Network:
        """Gives the model its role's head, and applies pipeline, tensor and expert parallelism."""
        network = Network(self.parts, self.capabilities, self.mesh, temperature, self.fusion)
        network.replay = self.replay
        if self.images:
            network.read_images(self.images)
        has_lm_head = spec.head == "tokens"
        has_tied_head = has_lm_head and self.parts.tied
        self._choose_head(network, spec)
        if self.mesh.pipeline.size > 1:
            self._apply_pipeline_parallelism(network.stage, has_lm_head, has_tied_head)
        if self.mesh.tensor.size > 1:
            self._apply_tensor_parallelism(has_lm_head, has_tied_head)
        if self.capabilities.supports_packing:
            for layer in delta_nets(self.parts.backbone):
                enable_packing(layer)
        for name, experts in expert_modules(self.parts.model).items():
            self.dispatchers[name] = ExpertDispatcher(experts, self.mesh)
        return network.eval()

    def _choose_head(self, network: Network, spec: ModelSpec) -> None:
        """Removes the modules outside the backbone that this role and stage do not use, and adds a head."""
        parts = self.parts
        if spec.head == "tokens":
            # If the logits take more than a linear layer, the model's own code computes them, and it may
            # use any of its modules.
            if self.capabilities.plain_head:
                head_names = [parts.head_name] if network.stage.is_last else []
                parts.keep_only(parts.backbone_name, *head_names)
            return
        parts.keep_only(parts.backbone_name)
        if network.stage.is_last and not spec.adapter:  # an adapter brings its own value head
            network.score = parts.head if spec.head == "classes" else self.value_head(spec)

    def _apply_pipeline_parallelism(self, stage: Stage, has_lm_head: bool, has_tied_head: bool) -> None:
        parts = self.parts
        pipeline = self.mesh.pipeline
        block_sizes = [parameter_count(block) for block in parts.blocks]
        head_size = parts.head.weight.numel() if has_lm_head else 0
        input_size = parameter_count(parts.embedding) + self._first_stage_extra
        # Only the first stage has the features of images, which DeepStack adds after the first blocks.
        min_first_blocks = max(1, self.capabilities.deepstack_depth)
        blocks_by_stage = partition_blocks(
            block_sizes, input_size, head_size, pipeline.size, min_first_blocks
        )
        stage.keep(parts.backbone, parts.blocks, blocks_by_stage[pipeline.rank], self.dtype)
        if has_tied_head and (stage.is_first or stage.is_last):
            self.tied_across_stages = f"{parts.embedding_name}.weight"

    def _apply_tensor_parallelism(self, has_lm_head: bool, has_tied_head: bool) -> None:
        parts = self.parts
        names_in_backbone = tensor.split_blocks(parts.backbone, self.mesh)
        self.partial_gradient_names = [f"{parts.backbone_name}.{name}" for name in names_in_backbone]
        tensor.split_embedding(parts.embedding, self.mesh)
        if has_lm_head:
            tensor.split_rows(parts.head, self.mesh)
        if has_tied_head:  # splitting has replaced both parameters
            parts.head.weight = parts.embedding.weight

    def _load_weights(self, spec: ModelSpec, checkpoint: StoredModel, stays_on_host: bool) -> None:
        parameter_device = torch.device("cpu") if stays_on_host else self.mesh.device
        materialize(self.module, parameter_device, self.mesh.device)
        optional_names = VALUE_HEAD_NAMES if spec.head == "values" else ()
        checkpoint.fill(self.tensors(), optional_names, self.mesh.heartbeat.beat)


def _choose_fusion(model_settings: ModelConfig, mesh: Mesh, can_compile: bool) -> Fusion:
    """Applies `model.fused`. A failure to compile is an error only if the user asked for fused kernels."""
    enabled = model_settings.fuses(mesh.device_kind.fast_path) and can_compile
    explicitly_requested = model_settings.fuses(by_default=False)
    return Fusion(enabled, forgiving=not explicitly_requested)
