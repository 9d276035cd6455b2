"""A model's weights, laid out over the ranks. With adapters, several roles run on one body."""

from typing import Any

import torch
from torch import Tensor, nn

from shardline.config.models import ModelSpec
from shardline.config.schema import Config
from shardline.model.blocks import BlockRunner
from shardline.model.flops import FlopCounter
from shardline.model.kernels.delta_net import delta_nets, follow_packs
from shardline.model.kernels.fusion import Fusion
from shardline.model.network import Network
from shardline.model.probe.capabilities import probe_model
from shardline.model.probe.checks import layout_problem
from shardline.model.routing_replay import RoutingReplay
from shardline.parallel import tensor
from shardline.parallel.expert import Dispatcher, expert_modules
from shardline.parallel.fsdp import FSDPUnits
from shardline.parallel.mesh import Mesh
from shardline.parallel.pipeline import stage_blocks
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

NEW_HEAD = ("score.weight", "score.bias")


class BaseModel:
    """With `weights=False` it is laid out but stays on the meta device."""

    def __init__(self, spec: ModelSpec, config: Config, mesh: Mesh, weights: bool) -> None:
        self.mesh, self.dtype, classifier = (
            mesh,
            mesh.kind.compute_dtype(config.model.dtype),
            spec.head == "classes",
        )
        self.hf_config = model_config(spec.path)
        capabilities = self.capabilities = probe_model(self.hf_config, classifier)
        stored, dtype = StoredModel(spec.path, classifier) if weights else None, self.dtype
        dtype = torch.float32 if spec.trains_weights else dtype

        def empty(attention: str | None) -> ModelParts:
            if stored:
                return stored.empty(dtype, attention)
            return ModelParts(empty_model(self.hf_config, dtype, attention, classifier))

        parts, self.head_apart = empty(capabilities.attention), bool(stored and stored.head_apart)
        # A classifier that cannot be packed on this layout runs its own forward pass, on padded rows.
        padded = classifier and bool(
            not capabilities.supports_packing or layout_problem(parts, capabilities, config.parallel)
        )
        parts = self.parts = empty(None) if padded else parts
        # A compiled block must be the same code for every length, which only the probe of packs shows.
        fuses = config.model.fuses(mesh.kind.fast_path) and (capabilities.supports_packing or padded)
        self.fusion, self.flop_counter = (
            Fusion(fuses, forgiving=not config.model.fuses(False)),
            FlopCounter(parts),
        )
        self.dispatchers: dict[str, Dispatcher] = {}
        self.tensor_partial: list[str] = []  # weights of whose gradient each tensor rank computes a part
        self.tied_across_stages: str | None = None  # the embedding, on a stage that has it or its copy
        self.replay = (
            RoutingReplay(parts) if config.algorithm.routing_replay and spec.role == "actor" else None
        )
        use_training_kernels(parts.model, mesh.device)
        self.module: Any = parts.model if padded else self._lay_out(spec, config)

        for parameter in self.module.parameters():
            parameter.requires_grad &= spec.trains_weights
        blocks = [block for block in parts.blocks if parameter_count(block)]
        self.runner = BlockRunner(
            blocks,
            self.fusion,
            mesh.heartbeat,
            capabilities.has_unused_weights and mesh.size > 1,
            self.replay,
        )
        on_host = spec.role in config.memory.offload_layers
        self.fsdp = FSDPUnits(self.module, blocks, mesh, self.dtype, on_host)
        if stored:
            materialize(self.module, torch.device("cpu") if on_host else mesh.device, mesh.device)
            stored.fill(self.tensors(), NEW_HEAD if spec.head == "values" else (), mesh.heartbeat.beat)

    def _lay_out(self, spec: ModelSpec, config: Config) -> Network:
        """Applies pipeline, tensor and expert parallelism, in that order."""
        mesh, parts = self.mesh, self.parts
        network = Network(parts, self.capabilities, mesh, config.rollout.temperature, self.fusion)
        network.replay = self.replay
        stage, tokens, tied = network.stage, spec.head == "tokens", parts.tied and spec.head == "tokens"
        if self.capabilities.plain_head or not tokens:
            parts.keep_only(parts.prefix, *[parts.head_name] * (tokens and stage.last))
        if not tokens and stage.last and not spec.adapter:
            network.score = parts.head if spec.head == "classes" else self.value_head("meta")
        if mesh.pipeline.size > 1:
            sizes = [parameter_count(block) for block in parts.blocks]
            ends = parameter_count(parts.embedding), parts.head.weight.numel() * tokens
            kept = stage_blocks(sizes, *ends, mesh.pipeline.size)[mesh.pipeline.rank]
            stage.keep(parts.backbone, parts.blocks, kept, self.dtype)
            if tied and (stage.first or stage.last):
                self.tied_across_stages = f"{parts.embedding_name}.weight"
        if mesh.tensor.size > 1:
            self.tensor_partial = [
                f"{parts.prefix}.{name}" for name in tensor.split_blocks(parts.backbone, mesh)
            ]
            tensor.split_embedding(parts.embedding, mesh)
            if tokens:
                tensor.split_rows(parts.head, mesh)
            if tied:
                parts.head.weight = parts.embedding.weight
        for mixer in delta_nets(parts.backbone) if self.capabilities.supports_packing else ():
            follow_packs(mixer)
        self.dispatchers = {
            name: Dispatcher(each, mesh) for name, each in expert_modules(parts.model).items()
        }
        return network.eval()

    def value_head(self, device: torch.device | str) -> nn.Linear:
        width = self.parts.head.in_features if self.capabilities.plain_head else self.parts.hidden
        return nn.Linear(width, 1, device=device)

    def tensors(self) -> dict[str, Tensor]:
        """This rank's parameters and persistent buffers, under the names they have on any layout."""
        if not isinstance(self.module, Network):
            return stored_tensors(self.module)
        tensors = self.module.tensors()
        if self.tied_across_stages and self.module.stage.last:
            tensors[self.tied_across_stages] = tensors.pop(f"{self.parts.head_name}.weight")
        return tensors
