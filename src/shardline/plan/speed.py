"""Predicts the time of each phase of a step on a GPU. Nothing here is measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardline.config.resources import Resources
from shardline.config.schema import Role
from shardline.data.balance import Cost, MicroBatch, micro_batches, segment_workload
from shardline.data.sequences import TokenSequence
from shardline.errors import UserError
from shardline.model.passes import ROUNDS_PER_PIPELINE_STAGE
from shardline.plan.activations import FLOAT32_BYTES, GroupShape
from shardline.plan.carry_over import mean_longest_response
from shardline.plan.estimate import SCORING_PHASES, MemoryEstimate
from shardline.plan.gpus import Gpu
from shardline.plan.pass_speed import FLOAT32_SLOWDOWN, PassSpeed

ADAM_BYTES = 40  # moved per parameter by the update, and by the gradient's norm and clipping


@dataclass(frozen=True)
class Time:
    """The predicted duration of some work, and the size of that work."""

    seconds: float = 0.0
    flops: float = 0.0  # on one rank, counted as for the metric perf/mfu

    def __add__(self, other: "Time") -> "Time":
        return Time(self.seconds + other.seconds, self.flops + other.flops)

    def mfu(self, gpu: Gpu) -> float:
        return self.flops / self.seconds / gpu.peak_flops if self.seconds else 0.0


def synthetic_samples(prompt_tokens: int, groups: Sequence[Sequence[int]]) -> list[TokenSequence]:
    """Returns sequences of the given lengths. Each entry of `groups` lists the responses to one prompt."""
    response_ids = np.zeros(max(map(max, groups)), np.int32)
    samples = []
    for index, response_lengths in enumerate(groups):
        # Each prompt gets its own ids, because equal prompts would be packed as one group.
        prompt = np.full(prompt_tokens, index, np.int32)
        for length in response_lengths:
            samples.append(TokenSequence(prompt, response_ids[: length - 1]))  # The last token is no input.
    return samples


def full_length_samples(group: GroupShape, num_prompts: int) -> list[TokenSequence]:
    response_lengths = [group.response_tokens] * group.samples_per_prompt
    return synthetic_samples(group.prompt_tokens, [response_lengths] * num_prompts)


class Speed:
    """The speed of a run, or of one side of a split.

    A `cost` argument replaces the FLOP count by which packs are balanced.
    """

    def __init__(self, estimate: MemoryEstimate, resources: Resources, gpu: Gpu) -> None:
        self.estimate = estimate
        self.config = estimate.config
        self.resources = resources
        self.gpu = gpu
        self.stages: dict[str, list[PassSpeed]] = {}
        for role in estimate.stages[0]:
            self.stages[role] = [PassSpeed(stage[role], resources, gpu) for stage in estimate.stages]

    def phases(
        self, samples: list[TokenSequence], sampled: list[TokenSequence] | None = None
    ) -> dict[str, Time]:
        """Returns the phases in which the GPUs compute, for a step that trains on `samples`.

        `sampled` also has the samples that dynamic sampling drops.
        """
        sampled = sampled or samples
        phases = {}
        if self.estimate.has_engine:
            phases["gen"] = self.sampling(sampled, self.config.rollout.carry_over)
            if self.config.algorithm.advantage == "remax":
                phases["gen"] += self.sampling(samples[:: self.config.rollout.samples_per_prompt])
        for role, phase in SCORING_PHASES.items():
            if self._has_scoring_pass(role):
                # Several teachers divide the samples. The plan assumes that the slowest gets them all.
                names = [name for name, model in self.estimate.models.items() if model.spec.role == role]
                scored = sampled if role == "reward" else samples
                times = [self.model_pass(name, scored, backward=False) for name in names]
                phases[phase] = max(times, key=lambda time: time.seconds)
        if not self.estimate.trains:
            return phases
        if self.config.uses_critic:
            phases["update_critic"] = self.updating("critic", samples)
        phases["update_actor"] = self.updating("actor", samples)
        return phases

    def _has_scoring_pass(self, role: Role) -> bool:
        """Whether the model runs a pass without gradients.

        If a step has only one update, that update can also supply the old log-probs and the values.
        """
        if role not in self.stages:
            return False
        if role == "actor":
            return self.config.needs_old_log_probs
        return role != "critic" or self.config.updates_per_step > 1

    def updating(self, role: Role, samples: list[TokenSequence], cost: Cost | None = None) -> Time:
        """Returns the time of all of a step's updates of one model."""
        train = self.config.train
        prompts_per_update = train.prompts_per_update or train.prompts_per_step
        samples_per_update = prompts_per_update * self.config.rollout.samples_per_prompt
        trained_parameters = (
            max(stage.footprint.gradient_bytes for stage in self.stages[role]) / FLOAT32_BYTES
        )
        optimizer_step = Time(seconds=ADAM_BYTES * trained_parameters / self.gpu.memory_rate)

        epoch = Time()
        for start in range(0, len(samples), samples_per_update):
            mini_batch = samples[start : start + samples_per_update]
            epoch += self.model_pass(role, mini_batch, backward=True, cost=cost)
            epoch += optimizer_step
        epochs = self.config.algorithm.epochs
        return Time(epochs * epoch.seconds, epochs * epoch.flops)

    def model_pass(
        self, role: str, samples: list[TokenSequence], backward: bool, cost: Cost | None = None
    ) -> Time:
        """Returns the time of one pass over the samples, in the packs that the trainer would form."""
        parallel = self.config.parallel
        flop_counter = self.stages[role][0].flop_counter
        tokens_per_rank = self.resources.max_tokens if backward else self.resources.max_tokens_no_grad
        bubble_rounds = parallel.pipeline - 1
        rounds = micro_batches(
            samples,
            ranks=self.estimate.ranks // (parallel.pipeline * parallel.tensor * parallel.sequence),
            budget=parallel.sequence * tokens_per_rank,
            min_rounds=ROUNDS_PER_PIPELINE_STAGE * bubble_rounds,
            cost=cost or flop_counter.forward_flops,
        )

        seconds = 0.0
        flops = 0.0
        for index, packs in enumerate(rounds):
            gathers = index == 0 or not self.resources.keep_gathered
            seconds += self._round_seconds(role, packs, backward, gathers)
            flops += sum(flop_counter.pass_flops(pack.load, backward) for pack in packs)
        bubble_seconds = bubble_rounds * seconds / len(rounds)
        return Time(seconds + bubble_seconds, flops / self.estimate.ranks)

    def _round_seconds(self, role: str, packs: list[MicroBatch], backward: bool, gathers: bool) -> float:
        """A round lasts as long as its slowest pack takes on the slowest stage."""
        loads = {pack.load for pack in packs}
        longest_pack = max(load.tokens for load in loads)
        return max(
            stage.seconds(load, backward, longest_pack, gathers)
            for stage in self.stages[role]
            for load in loads
        )

    def sampling(self, samples: list[TokenSequence], carry_over: float = 0) -> Time:
        """Returns the time to generate the samples.

        Every decoding step reads the weights once, and the cached keys and values of each running response.
        """
        if self.config.rollout.quantization == "fp8" and not self.gpu.has_fp8:
            raise UserError(f"The {self.gpu.name} has no fp8 products. Set rollout.quantization=int8.")
        estimate = self.estimate
        actor = estimate.models["actor"]
        matmul_rate = self.gpu.matmul_rate
        if estimate.engine.element_bytes == FLOAT32_BYTES:
            matmul_rate /= FLOAT32_SLOWDOWN
        num_engines = estimate.ranks // self.config.rollout.tensor_parallel

        prompt_lengths = {id(sample.prompt): len(sample.prompt) for sample in samples}
        prefill_loads = [segment_workload(length, length) for length in prompt_lengths.values()]
        decode_loads = [
            segment_workload(sample.predictions, len(sample.prompt) + sample.predictions, sample.predictions)
            for sample in samples
        ]
        flops = sum(map(actor.flop_counter.forward_flops, prefill_loads + decode_loads)) / estimate.ranks
        decoded_tokens = sum(load.tokens for load in decode_loads)
        cached_tokens_read = sum(load.pairs for load in decode_loads)

        cache_bytes_per_token = estimate.engine.sequence_cache_bytes / estimate.group.sequence_tokens
        # the KV cache of a running sequence, averaged over all decoding steps
        mean_sequence_bytes = cache_bytes_per_token * cached_tokens_read / decoded_tokens
        sequences_in_cache = estimate.cache_pool_bytes(self.resources) / mean_sequence_bytes
        batch_size = min(self.config.rollout.max_sequences, max(1, sequences_in_cache))
        longest_response = mean_longest_response(_longest_in_each_group(samples), carry_over)
        decoding_steps = max(decoded_tokens / num_engines / batch_size, longest_response)

        weight_bytes_read = decoding_steps * estimate.engine.read_weight_bytes
        cache_bytes_read = cache_bytes_per_token * cached_tokens_read / num_engines
        memory_seconds = (weight_bytes_read + cache_bytes_read) / self.gpu.memory_rate

        tokens_per_rank = (decoded_tokens + sum(prompt_lengths.values())) / estimate.ranks
        quantized_flops = min(flops, 2 * estimate.engine.quantized_parameters * tokens_per_rank)
        matmul_seconds = (flops - quantized_flops) / matmul_rate
        matmul_seconds += quantized_flops / self.gpu.quantized_matmul_rate
        return Time(matmul_seconds + memory_seconds, flops)


def _longest_in_each_group(samples: list[TokenSequence]) -> list[int]:
    longest: dict[int, int] = {}
    for sample in samples:
        longest[id(sample.prompt)] = max(longest.get(id(sample.prompt), 0), sample.predictions)
    return list(longest.values())
