"""Reads the sizes that a model's memory depends on, from a copy of it that is built without weights."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from shardline.config.models import ModelSpec, model_specs
from shardline.config.schema import Config, ModelConfig
from shardline.model.flops import FlopCounter, Heads, experts_per_token, heads_of
from shardline.model.kernels.delta_net import CHUNK, delta_nets
from shardline.model.lora.peft_format import adapter_plan
from shardline.model.probe.capabilities import probe_model
from shardline.model.quantizable import Quantizable, find_quantizable
from shardline.parallel.tensor import dense_plan, planned_styles
from shardline.plan.tower_sizes import TowerSizes, measure_tower
from shardline.weights.building import ModelParts, empty_model, model_config, parameter_count

# Widths that are assumed for a block whose layers are not recognised, as multiples of the hidden size.
ASSUMED_MLP_RATIO = 4
ASSUMED_MIXER_RATIO = 8


class Mixer(NamedTuple):
    """The sizes of a recurrent layer that takes the place of attention. Both are 0 without one."""

    saved_elements: int = 0  # per token, saved for the backward pass
    state_elements: int = 0  # per sequence, cached in place of keys and values


@dataclass(frozen=True)
class Block:
    """The sizes of one transformer block. A width is a number of elements per token."""

    replicated_parameters: int  # held whole by every tensor parallel rank
    split_parameters: int  # divided among the tensor parallel ranks
    expert_parameters: int  # of all routed experts
    mlp_width: int  # of the dense MLP, or of the shared experts
    expert_width: int  # of one routed expert's MLP
    norm_width: int  # summed over the block's norms, except those of queries and keys
    has_qk_norm: bool
    heads: Heads
    mixer: Mixer

    @property
    def parameters(self) -> int:
        return self.replicated_parameters + self.split_parameters + self.expert_parameters


class ModelSizes:
    """The sizes of one whole model. They do not depend on the layout or on the compute type."""

    def __init__(self, spec: ModelSpec, settings: ModelConfig) -> None:
        hf_config = model_config(spec.path)
        is_classifier = spec.head == "classes"
        parts = ModelParts(empty_model(hf_config, torch.float32, None, is_classifier))
        self.spec = spec
        self.parts = parts
        self.capabilities = probe_model(hf_config, is_classifier)
        self.flop_counter = FlopCounter(parts).of_role(spec)

        self.hidden_size = parts.hidden_size
        self.vocab_size = parts.vocab_size if spec.head == "tokens" else 0  # logits per token
        self.experts_per_token = experts_per_token(parts)
        split_ids = _split_parameter_ids(parts.backbone)
        self.blocks = [_measure_block(parts, layer, split_ids) for layer in range(len(parts.blocks))]

        widest_heads = max((block.heads for block in self.blocks), default=Heads())
        self.num_heads = max(1, widest_heads.num_heads)
        self.num_kv_heads = max(1, widest_heads.num_kv_heads)
        self.splits_attention = any("attn" in pattern for pattern in dense_plan(parts.config))
        # For DeepSeek's latent attention, SGLang and vLLM cache one vector of this width per token and
        # layer, in place of keys and values. The width is 0 for other models.
        compressed_width = parts.layer_setting(0, "kv_lora_rank")
        rotary_width = parts.layer_setting(0, "qk_rope_head_dim")
        self.latent_width = compressed_width + rotary_width

        block_parameters = sum(block.parameters for block in self.blocks)
        backbone_parameters = parameter_count(parts.backbone)
        self.tied = parts.tied
        self.embedding_parameters = parameter_count(parts.embedding)
        self.head_parameters = self.vocab_size * self.hidden_size
        # The last norm and any learned position embeddings.
        self.other_parameters = backbone_parameters - block_parameters - self.embedding_parameters
        self.parameters = backbone_parameters + (0 if self.tied else self.head_parameters)
        self.adapter_parameters = adapter_plan(spec, parts).parameters if spec.adapter else 0

        # `parameters` leaves the tower out. `--plan` reads no data, so it cannot tell what `auto` becomes.
        self.tower: TowerSizes | None = None
        if (settings.uses_vision or settings.train_vision) and not is_classifier:
            is_trained = settings.train_vision and spec.trains_weights
            self.tower = measure_tower(hf_config, is_trained, self.capabilities.supports_packing)

        self._quantizable: dict[bool, Quantizable] = {}  # The search for a layout asks many times.

    def quantizable(self, on_gpu: bool) -> Quantizable:
        """Returns the weights that `rollout.quantization` applies to."""
        if on_gpu not in self._quantizable:
            self._quantizable[on_gpu] = find_quantizable(self.parts, on_gpu)
        return self._quantizable[on_gpu]

    @property
    def own_tower_parameters(self) -> int:
        """The parameters of a tower that is sharded with this model, and that its engine copies."""
        return self.tower.parameters if self.tower and not self.tower.is_shared else 0


def model_sizes(config: Config, training: bool = True) -> dict[str, ModelSizes]:
    """Returns the sizes of every model of the run."""
    return {role: ModelSizes(spec, config.model) for role, spec in model_specs(config, training).items()}


def _split_parameter_ids(backbone: nn.Module) -> set[int]:
    """Returns the `id` of each parameter that tensor parallelism splits by rows or by columns."""
    ids: set[int] = set()
    for name, style in planned_styles(backbone).items():
        if style.endswith("wise"):  # such as colwise and rowwise
            ids.update(map(id, backbone.get_submodule(name).parameters()))
    return ids


def _measure_block(parts: ModelParts, layer: int, split_ids: set[int]) -> Block:
    block = parts.blocks[layer]
    heads = heads_of(parts, layer)

    split_parameters = 0
    expert_parameters = 0
    down_projection_parameters = 0  # of one expert
    for name, weight in block.named_parameters():
        if id(weight) in split_ids:
            split_parameters += weight.numel()
        if "expert" in name and weight.ndim == 3:  # the first dimension counts the experts
            expert_parameters += weight.numel()
            if "down" in name:
                down_projection_parameters += weight[0].numel()

    mlp_width = _dense_mlp_width(block)
    if not mlp_width and not expert_parameters:
        mlp_width = ASSUMED_MLP_RATIO * parts.hidden_size
    mixer = _measure_mixer(block)
    if not heads.num_heads and not mixer.saved_elements:
        mixer = Mixer(saved_elements=ASSUMED_MIXER_RATIO * parts.hidden_size)
    norm_width, has_qk_norm = _measure_norms(block)

    return Block(
        replicated_parameters=parameter_count(block) - split_parameters - expert_parameters,
        split_parameters=split_parameters,
        expert_parameters=expert_parameters,
        mlp_width=mlp_width,
        expert_width=down_projection_parameters // parts.hidden_size,
        norm_width=norm_width,
        has_qk_norm=has_qk_norm,
        heads=heads,
        mixer=mixer,
    )


def _dense_mlp_width(block: nn.Module) -> int:
    width = 0
    for name, module in block.named_modules():
        if isinstance(module, nn.Linear) and name.endswith("down_proj"):
            width += module.in_features
    return width


def _measure_norms(block: nn.Module) -> tuple[int, bool]:
    """Returns `Block.norm_width` and `Block.has_qk_norm`."""
    width = 0
    has_qk_norm = False
    for name, module in block.named_modules():
        if "Norm" not in type(module).__name__:
            continue
        weight = next(module.parameters(), None)
        if name.endswith(("q_norm", "k_norm")):
            has_qk_norm = True
        elif weight is not None:
            width += len(weight)
    return width, has_qk_norm


def _measure_mixer(block: nn.Module) -> Mixer:
    """Returns the sizes of the block's gated delta net (linear attention), or zeros if it has none."""
    mixer = Mixer()
    for net in delta_nets(block):
        state_elements = net.num_v_heads * net.head_k_dim * net.head_v_dim
        # The torch form of the delta rule saves float32 products, and one state, for each chunk of tokens.
        convolution_elements = 5 * net.conv_dim
        product_elements = net.num_v_heads * (16 * net.head_v_dim + 5 * CHUNK)
        mixer = Mixer(convolution_elements + product_elements + state_elements // CHUNK, state_elements)
    return mixer
