"""The bytes that one model takes on one rank: at rest, and at the peak of a pass."""

from math import ceil

from shardline.config.resources import Resources
from shardline.config.schema import Config, ParallelConfig
from shardline.model.probe.checks import layout_problem
from shardline.parallel.pipeline import stage_blocks
from shardline.plan.anatomy import Anatomy, Block
from shardline.runtime.device import DeviceKind

FLOAT32 = 4


class Footprint:
    """Names without a unit are in bytes. `stage` is the rank's pipeline stage."""

    def __init__(self, model: Anatomy, config: Config, ranks: int, kind: DeviceKind, stage: int) -> None:
        parallel = config.parallel
        stage_ranks = ranks // (parallel.pipeline * parallel.tensor)
        self.shards = stage_ranks if parallel.shard == "auto" else parallel.shard
        if model.spec.head == "classes" and (
            not model.capabilities.supports_packing
            or layout_problem(model.parts, model.capabilities, parallel)
        ):
            parallel, stage = ParallelConfig(), 0  # it runs whole, under FSDP2 alone
        self.model, self.config, self.parallel, self.kind = model, config, parallel, kind
        self.size = kind.compute_dtype(config.model.dtype).itemsize  # of one number
        self.fused = config.model.fuses(kind.fast_path) and model.capabilities.supports_packing
        self.loss_mask = model.spec.optimizer is not None
        self.frozen = not model.spec.trains_weights
        self.on_host = (model.spec.shares_base_with or model.spec.role) in config.memory.offload_layers
        casts_or_reduces = not self.frozen and (self.size != FLOAT32 or stage_ranks > 1)
        self.gathers = self.shards > 1 or self.on_host or casts_or_reduces
        self.packs_in_flight = parallel.pipeline - stage

        sizes = [block.parameters for block in model.blocks]
        kept = stage_blocks(sizes, model.embedding, model.head, parallel.pipeline)[stage]
        self.blocks = [model.blocks[index] for index in kept]
        self.embedding_count = model.embedding / parallel.tensor if stage == 0 else 0
        self.head_count = model.head / parallel.tensor if stage == parallel.pipeline - 1 else 0
        self.tied = model.tied and parallel.pipeline == 1
        self.root_count = self.embedding_count + (0 if self.tied else self.head_count) + model.rest
        counts = [self._gathered_count(block) for block in self.blocks]
        self.block_count, self.gathered_count = max(counts), self.root_count + sum(counts)
        dense = self.root_count + sum(block.whole + block.split / parallel.tensor for block in self.blocks)
        experts = sum(block.experts for block in self.blocks) / parallel.tensor
        stored_count = (dense + experts) / self.shards  # expert ranks are among the FSDP2 ranks

        self.adapter = FLOAT32 * model.adapter / parallel.pipeline  # it stays on the device
        self.weights = (
            0 if model.spec.shares_base_with else stored_count * (self.size if self.frozen else FLOAT32)
        )
        self.gradients = (self.adapter if self.frozen else self.weights) if self.loss_mask else 0
        self.optimizer = 2 * self.gradients

        # Per token. Blocks are of a few kinds at most.
        saved = {block: self._saved(block) for block in set(self.blocks)}
        self.saved = [saved[block] for block in self.blocks]
        self.passing = max(map(self._passing, saved))

    def inference(self, tokens: int, resources: Resources) -> dict[str, float]:
        """What a pass without gradients adds at its peak."""
        # The block in use, the next one as it arrives, and the buffer in which this one came.
        gathered = self.root_count + min(3, len(self.blocks) + 1) * self.block_count
        if resources.keep_gathered:
            gathered = self.gathered_count + self.block_count
        streams = 4 * self.size * self.model.hidden * tokens
        moments = [
            (gathered * self.size, streams + self.passing * tokens),
            (2 * self.root_count * self.size, 0.0),  # the embedding and head arrive
            (self.root_count * self.size, streams + self._logits(tokens)),
        ]
        weights, activations = max(((w * self.gathers, a) for w, a in moments), key=sum)
        return {"gathered": weights, "activations": activations}

    def training(self, tokens: int, resources: Resources) -> dict[str, float]:
        """What a pass with gradients adds at its peak, from its second pack on."""
        size, stream = self.size, self.size * self.model.hidden
        recomputed = ceil(resources.recomputed_share(tokens) * len(self.blocks))
        kept = sum(self.saved[recomputed:])
        saved = (kept + stream * recomputed) * self.packs_in_flight
        again = max(0.0, max(self.saved) - kept) if recomputed else 0.0  # in the room of those that were kept
        whole = resources.keep_gathered and self.gathers
        if self.frozen:
            held = self.gathered_count if whole else self.root_count + 3 * self.block_count
            activations = max(
                (saved + 5 * stream) * tokens + self._logits(tokens),
                (saved + again + stream + self.passing / 2) * tokens,
            )
            return {
                "gradients": self.gradients,
                "gathered": size * held * self.gathers,
                "activations": activations,
            }
        held = (size + FLOAT32) * self.gathered_count if whole else size * self.root_count * self.gathers
        head = size * self.head_count  # its gradient
        ends = size * (self.embedding_count + self.head_count)
        # FSDP2 holds a block, its gradient, the next block, and the last gradient until it is reduced.
        per_block = (3 * size + FLOAT32) * self.block_count if self.gathers and not whole else 0
        reducing = (size + FLOAT32 + FLOAT32 / self.shards) * self.root_count if self.gathers else 0
        if not self.gathers and not self.tied:
            head, ends = 0, max(head, size * self.embedding_count)  # each is added to the sum at once
        moments = [  # the backward pass is at the head, the last block, the embedding, the last reduction
            (held + size * self.head_count, (saved + 5 * stream) * tokens + self._logits(tokens)),
            (held + head + per_block, (saved + again + stream + self.passing / 2) * tokens),
            (held + ends + (size * self.head_count if self.tied else 0), 0.0),
            (0.0 if whole else reducing, 0.0),
        ]
        gathered, activations = max(moments, key=sum)
        gradients = 0 if whole or self.on_host else self.gradients
        return {"gradients": gradients, "gathered": gathered, "activations": activations}

    def _gathered_count(self, block: Block) -> float:
        return block.whole + (block.split + block.experts / self.parallel.expert) / self.parallel.tensor

    def _logits(self, tokens: int) -> float:
        """A block of logits and their exponentials."""
        everything = tokens * self.head_count / self.model.hidden
        if not self.model.capabilities.plain_head:  # the model's own code makes all of them
            return 4 * FLOAT32 * everything
        return 2 * FLOAT32 * min(self.kind.logits_at_once, everything)

    def attention_widths(self, block: Block) -> tuple[float, float]:
        """Numbers per token in the queries, and in the keys."""
        width = block.heads.width / (self.parallel.tensor if self.model.splits_attention else 1)
        return block.heads.queries * width, block.heads.kv * width

    def _saved(self, block: Block) -> float:
        """What a block keeps of each token for its backward pass."""
        size, hidden, sequence = self.size, self.model.hidden, self.parallel.sequence
        queries, keys = self.attention_widths(block)
        norms = (FLOAT32 + 2 * size) * block.norms + (FLOAT32 + size) * (queries + keys) * block.norms_heads
        if self.fused:  # only the inputs of norms and activations
            norms = size * (block.norms + (queries + keys) * block.norms_heads)
        # Ulysses gives each rank one KV head at least, and each response has a copy of its prompt's keys.
        keys = max(keys, sequence * block.heads.width)
        prompt, response = self.config.data.max_prompt_tokens, self.config.response_tokens
        group = self.config.rollout.samples_per_prompt
        copies = 1 + group * prompt / (prompt + group * response) + (sequence > 1)
        outputs = 1 if self.kind.fast_path and sequence == 1 and not self.model.latent else 2
        attention = size * ((1 + outputs) * queries + 2 * copies * keys)
        routed = size * (hidden + 4 * block.expert_mlp) + 2 * FLOAT32 * hidden if block.experts else 0
        mlp = (2 if self.fused else 4) * size * block.mlp + self.model.experts_per_token * routed
        return norms + attention + FLOAT32 * block.mixer + mlp / self.parallel.tensor

    def _passing(self, block: Block) -> float:
        """The most that a block holds of each token at one time, if it keeps nothing."""
        queries, keys = self.attention_widths(block)
        rows = self.size * self.model.hidden
        routed = max(rows + 4 * self.size * block.expert_mlp, rows + 2 * FLOAT32 * self.model.hidden)
        mlp = max(3 * self.size * block.mlp, self.model.experts_per_token * routed * bool(block.experts))
        return max(mlp / self.parallel.tensor, 4 * self.size * (queries + keys), FLOAT32 * block.mixer / 2)
