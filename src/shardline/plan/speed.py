"""Predicts each phase's time on a GPU: its FLOPs at one rate, plus its other bytes at another."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from shardline.config.resources import Resources
from shardline.config.schema import Config, Role
from shardline.data.balance import Cost, Workload, micro_batches, segment_load
from shardline.data.batch import TokenSequence
from shardline.plan.anatomy import Block
from shardline.plan.estimate import SCORING_PHASES, Estimate
from shardline.plan.footprint import FLOAT32, Footprint
from shardline.plan.gpus import Gpu

# Numbers that a block reads and writes outside its matrix products and attention, per token and per unit of
# (hidden size, MLP units, queries, keys), forward and backward. benchmarks/gpu_speed.py counts them.
MOVES = {
    False: ((42, 5, 10, 15), (110, 9, 15, 20)),
    True: ((12, 3, 3, 10), (25, 6, 4, 14)),
}
LOGIT_BYTES = {False: (24, 30), True: (5, 8)}  # the same per logit, in bytes
ADAM_BYTES = 40  # per parameter: the update, and the gradient's norm and clipping
FLOAT32_SLOWDOWN = 15  # of matrix products, which then leave the tensor cores idle


@dataclass(frozen=True)
class Time:
    seconds: float = 0.0
    flops: float = 0.0  # of one rank, as perf/mfu counts them

    def __add__(self, other: "Time") -> "Time":
        return Time(self.seconds + other.seconds, self.flops + other.flops)

    def mfu(self, gpu: Gpu) -> float:
        return self.flops / self.seconds / gpu.peak_flops if self.seconds else 0.0


def synthetic_samples(prompt_tokens: int, groups: Sequence[Sequence[int]]) -> list[TokenSequence]:
    """One prompt for each group of response lengths. Only the lengths mean anything."""
    ids = np.zeros(max(map(max, groups)), np.int32)
    prompts = (np.full(prompt_tokens, place, np.int32) for place in range(len(groups)))
    return [
        TokenSequence(prompt, ids[: n - 1])
        for prompt, group in zip(prompts, groups, strict=True)
        for n in group
    ]


def full_length_samples(config: Config) -> list[TokenSequence]:
    group = [config.response_tokens] * config.rollout.samples_per_prompt
    return synthetic_samples(config.data.max_prompt_tokens, [group] * config.train.prompts_per_step)


class PassSpeed:
    """One model on one rank of one pipeline stage."""

    def __init__(self, footprint: Footprint, resources: Resources, gpu: Gpu) -> None:
        self.footprint, self.resources, self.gpu = footprint, resources, gpu
        self.flop_counter = footprint.model.flop_counter
        self.matmul_rate = gpu.matmul_rate / (FLOAT32_SLOWDOWN if footprint.size == FLOAT32 else 1)

    def seconds(self, load: Workload, backward: bool, longest: int, gathers: bool) -> float:
        """For a pack, in a round whose longest has so many tokens. `gathers`: FSDP2 communicates for it."""
        footprint, gpu, sequence = self.footprint, self.gpu, self.footprint.parallel.sequence
        tokens, blocks = load.tokens / sequence, len(footprint.blocks)
        share = self.resources.recomputed_share(-(-longest // sequence)) if backward else 0
        again = ceil(share * blocks) / blocks
        moved = tokens * self.block_bytes(backward, again) + self.logit_bytes(load, backward)
        copied, sent = self.fsdp_bytes(backward) if gathers else (0, 0)
        busy = self._flops(load, backward, again) / self.matmul_rate + (moved + copied) / gpu.memory_rate
        # FSDP2 prefetches, so its transfers count only where they outlast the computing. Others block it.
        passes = 2 + again if backward else 1
        return max(busy, sent / gpu.link_rate) + passes * tokens * self._exchanged() / gpu.link_rate

    def _flops(self, load: Workload, backward: bool, again: float) -> float:
        footprint, work, parallel = self.footprint, self.flop_counter, self.footprint.parallel
        dense: float = work.per_token * load.tokens
        attention: float = work.per_pair * load.pairs
        head = work.per_prediction * load.predictions * bool(footprint.head_count)
        if backward:  # which computes the attention scores and the logits again
            products = 2 if footprint.frozen else 3
            dense, attention, head = (
                (products + again) * dense,
                (3.5 + again) * attention,
                (products + 1) * head,
            )
        stage = len(footprint.blocks) / len(footprint.model.blocks)
        return (stage * (dense + attention) + head) / (parallel.sequence * parallel.tensor)

    def block_bytes(self, backward: bool, again: float = 0) -> float:
        """Per token. `again` is the share of the blocks that is recomputed."""
        forward, back = (
            sum(self._moves(block, way) for block in self.footprint.blocks) for way in (False, True)
        )
        return self.footprint.size * ((1 + again) * forward + back * backward)

    def _moves(self, block: Block, backward: bool) -> float:
        footprint, model = self.footprint, self.footprint.model
        widths = model.hidden, block.mlp / footprint.parallel.tensor, *footprint.attention_widths(block)
        dense = sum(n * width for n, width in zip(MOVES[footprint.fused][backward], widths, strict=True))
        # Experts are not fused, and each choice of one is gathered, weighted and added back.
        routed = MOVES[False][backward][1] * block.expert_mlp + 13 * model.hidden * bool(block.experts)
        return (
            dense
            + 4 * block.mixer * (1 + backward)
            + model.experts_per_token * routed / footprint.parallel.tensor
        )

    def logit_bytes(self, load: Workload, backward: bool) -> float:
        footprint = self.footprint
        rows = load.predictions / footprint.parallel.sequence
        logits = rows * footprint.head_count / footprint.model.hidden
        forward, back = LOGIT_BYTES[footprint.fused]
        # Each block of the vocabulary adds to the hidden states' gradient.
        blocks = logits / footprint.kind.logits_at_once
        sums = blocks * rows * footprint.model.hidden * (2 * FLOAT32 + footprint.size)
        return logits * (forward + back * backward) + sums * backward

    def fsdp_bytes(self, backward: bool) -> tuple[float, float]:
        """What a pack's collectives and their copies move in memory, and what they send to other ranks."""
        footprint = self.footprint
        count, size, foreign = (
            footprint.gathered_count * footprint.gathers,
            footprint.size,
            1 - 1 / footprint.shards,
        )
        own = count / footprint.shards
        # The shard is cast into the buffer, the buffer is read and filled, and the weights are copied out.
        copied, sent = own * (FLOAT32 + size) + 2 * count * size * (1 + foreign), count * size * foreign
        if not backward or footprint.frozen:
            return (1 + backward) * copied, (1 + backward) * sent
        gathers = 1 if self.resources.keep_gathered else 2
        # The gradients are cast into a buffer, which is read and filled, and its shard is added to the sum.
        reduced = count * (size + FLOAT32 * (1 + 2 * foreign)) + 3 * FLOAT32 * own
        return gathers * copied + reduced, gathers * sent + count * FLOAT32 * foreign

    def _exchanged(self) -> float:
        """Bytes that a token sends in one pass, between tensor, sequence and expert ranks."""
        footprint, model, parallel = self.footprint, self.footprint.model, self.footprint.parallel
        sums = 2 * (1 + model.splits_attention) * model.hidden * (1 - 1 / parallel.tensor)
        heads = (
            2
            * (1 - 1 / parallel.sequence)
            * sum(sum(footprint.attention_widths(b)) for b in footprint.blocks)
        )
        routed = 2 * model.experts_per_token * model.hidden * (1 - 1 / parallel.expert) / parallel.tensor
        return footprint.size * (
            heads + sum(sums + routed * bool(block.experts) for block in footprint.blocks)
        )


class Speed:
    def __init__(self, estimate: Estimate, resources: Resources, gpu: Gpu) -> None:
        self.estimate, self.config, self.resources, self.gpu = estimate, estimate.config, resources, gpu
        self.stages = {
            role: [PassSpeed(stage[role], resources, gpu) for stage in estimate.stages]
            for role in estimate.models
        }

    def phases(self, samples: list[TokenSequence]) -> dict[str, Time]:
        """Those in which the GPUs compute, for a step of these samples."""
        config = self.config
        skipped = {"actor": not config.needs_old_log_probs, "critic": config.updates_per_step == 1}
        phases = {"gen": self.sampling(samples)}
        for role, name in SCORING_PHASES.items():
            if role in self.stages and not skipped.get(role):
                phases[name] = self.passing(role, samples, False)
        if config.uses_critic:
            phases["update_critic"] = self.updating("critic", samples)
        return phases | {"update_actor": self.updating("actor", samples)}

    def updating(self, role: Role, samples: list[TokenSequence], cost: Cost | None = None) -> Time:
        train, total = self.config.train, Time()
        size = (train.prompts_per_update or train.prompts_per_step) * self.config.rollout.samples_per_prompt
        parameters = max(stage.footprint.gradients for stage in self.stages[role]) / FLOAT32
        for start in range(0, len(samples), size):
            total += self.passing(role, samples[start : start + size], True, cost)
            total += Time(ADAM_BYTES * parameters / self.gpu.memory_rate)
        return Time(self.config.algorithm.epochs * total.seconds, self.config.algorithm.epochs * total.flops)

    def passing(
        self, role: Role, samples: list[TokenSequence], backward: bool, cost: Cost | None = None
    ) -> Time:
        """On the trainer's own packs. Every round lasts as long as its slowest rank takes."""
        stages, parallel, resources = self.stages[role], self.config.parallel, self.resources
        work, ranks = stages[0].flop_counter, self.estimate.ranks
        budget = parallel.sequence * (resources.max_tokens if backward else resources.max_tokens_no_grad)
        data = ranks // (parallel.pipeline * parallel.tensor * parallel.sequence)
        rounds = micro_batches(samples, data, budget, 4 * (parallel.pipeline - 1), cost or work.forward_flops)
        seconds = []
        for index, packs in enumerate(rounds):
            loads, gathers = {pack.load for pack in packs}, index == 0 or not resources.keep_gathered
            longest = max(load.tokens for load in loads)
            seconds.append(
                max(stage.seconds(load, backward, longest, gathers) for stage in stages for load in loads)
            )
        bubble = (parallel.pipeline - 1) * sum(seconds) / len(seconds)
        flops = sum(work.pass_flops(pack.load, backward) for packs in rounds for pack in packs)
        return Time(sum(seconds) + bubble, flops / ranks)

    def sampling(self, samples: list[TokenSequence]) -> Time:
        """Every decoding step reads the weights, and the cached keys and values of each running response."""
        estimate, rollout, gpu, actor = self.estimate, self.config.rollout, self.gpu, self.stages["actor"][0]
        engines = estimate.ranks // rollout.tensor_parallel
        prompts = {id(sample.prompt): len(sample.prompt) for sample in samples}
        loads = [segment_load(length, length) for length in prompts.values()]
        loads += [segment_load(s.predictions, len(s.prompt) + s.predictions, s.predictions) for s in samples]
        flops = sum(map(actor.flop_counter.forward_flops, loads)) / estimate.ranks
        tokens, pairs = (sum(column) for column in list(zip(*loads[len(prompts) :], strict=True))[:2])

        token_bytes = estimate.least_kv_cache / (
            self.config.data.max_prompt_tokens + self.config.response_tokens
        )
        cache = self.resources.engine_fraction * estimate.device_bytes - estimate.engine_weights
        running = min(rollout.max_sequences, max(1, cache / (token_bytes * pairs / tokens)))
        steps = max(tokens / engines / running, max(sample.predictions for sample in samples))
        moved = steps * estimate.weights_read + token_bytes * pairs / engines
        return Time(flops / actor.matmul_rate + moved / gpu.memory_rate, flops)
