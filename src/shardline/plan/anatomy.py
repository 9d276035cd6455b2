"""The sizes in a model that its memory depends on, read from its config.json."""

from dataclasses import dataclass

import torch
from torch import nn

from shardline.config.models import ModelSpec, model_specs
from shardline.config.schema import Config, Role
from shardline.model.flops import FlopCounter, Heads, experts_per_token, heads_of
from shardline.model.kernels.delta_net import CHUNK, delta_nets
from shardline.model.lora.peft_format import adapter_plan
from shardline.model.probe.capabilities import probe_model
from shardline.parallel.tensor import dense_plan, planned_styles
from shardline.weights.building import ModelParts, empty_model, model_config, parameter_count


@dataclass(frozen=True)
class Block:
    whole: int  # parameters that every tensor rank holds
    split: int  # parameters that tensor ranks share out
    experts: int  # parameters of routed experts
    mlp: int  # units of the dense MLP, or of the shared experts
    expert_mlp: int  # units of one routed expert
    norms: int  # the widths of its norms, added up, but for those of single heads
    norms_heads: bool
    heads: Heads
    mixer: int  # numbers a token that its recurrent mixer keeps for the backward pass
    state: int  # numbers that the mixer holds for a sequence, in place of keys and values

    @property
    def parameters(self) -> int:
        return self.whole + self.split + self.experts


class Anatomy:
    def __init__(self, spec: ModelSpec) -> None:
        config, classifier = model_config(spec.path), spec.head == "classes"
        parts = self.parts = ModelParts(empty_model(config, torch.float32, None, classifier))
        self.spec, self.capabilities, self.hidden = spec, probe_model(config, classifier), parts.hidden
        # DeepSeek's attention, of which SGLang and vLLM cache one short vector a token.
        self.latent = parts.layer_setting(0, "kv_lora_rank") + parts.layer_setting(0, "qk_rope_head_dim")
        self.splits_attention = any("attn" in pattern for pattern in dense_plan(parts.config))
        self.experts_per_token, self.flop_counter = experts_per_token(parts), FlopCounter(parts).of_role(spec)
        self.adapter = adapter_plan(spec, parts).parameters if spec.adapter else 0

        styles = planned_styles(parts.backbone)
        modules = (parts.backbone.get_submodule(name) for name in styles if styles[name].endswith("wise"))
        split = {id(parameter) for module in modules for parameter in module.parameters()}
        self.blocks = [self._block(layer, split) for layer in range(len(parts.blocks))]
        widest = max((block.heads for block in self.blocks), default=Heads())
        self.heads, self.kv_heads = max(1, widest.queries), max(1, widest.kv)
        self.embedding, self.tied = parameter_count(parts.embedding), parts.tied
        self.vocabulary = parts.vocabulary if spec.head == "tokens" else 0  # logits a token
        self.head, inside = self.vocabulary * self.hidden, sum(block.parameters for block in self.blocks)
        self.rest = parameter_count(parts.backbone) - inside - self.embedding  # last norm, learned positions
        self.parameters = inside + self.embedding + self.rest + (0 if self.tied else self.head)

    def _block(self, layer: int, split: set[int]) -> Block:
        block, heads = self.parts.blocks[layer], heads_of(self.parts, layer)
        stacks = {
            name: weight for name, weight in block.named_parameters() if "expert" in name and weight.ndim == 3
        }
        routed = sum(weight.numel() for weight in stacks.values())
        shared_out = sum(parameter.numel() for parameter in block.parameters() if id(parameter) in split)
        layers = {name: module for name, module in block.named_modules() if isinstance(module, nn.Linear)}
        mlp = sum(module.in_features for name, module in layers.items() if name.endswith("down_proj"))
        norms = {name: module for name, module in block.named_modules() if "Norm" in type(module).__name__}
        of_heads = {name for name in norms if name.endswith(("q_norm", "k_norm"))}
        mixer = state = 0
        for net in delta_nets(block):  # torch's form of the rule keeps float32 products for each chunk
            state = net.num_v_heads * net.head_k_dim * net.head_v_dim
            mixer = 5 * net.conv_dim + net.num_v_heads * (16 * net.head_v_dim + 5 * CHUNK) + state // CHUNK
        if not (heads.queries or mixer):
            mixer = 8 * self.hidden
        return Block(
            whole=parameter_count(block) - shared_out - routed,
            split=shared_out,
            experts=routed,
            mlp=mlp or (0 if stacks else 4 * self.hidden),
            expert_mlp=sum(weight[0].numel() for name, weight in stacks.items() if "down" in name)
            // self.hidden,
            norms=sum(
                len(weight)
                for name in norms.keys() - of_heads
                for weight in list(norms[name].parameters())[:1]
            ),
            norms_heads=bool(of_heads),
            heads=heads,
            mixer=mixer,
            state=state,
        )


def anatomies(config: Config, training: bool = True) -> dict[Role, Anatomy]:
    return {role: Anatomy(spec) for role, spec in model_specs(config, training).items()}
