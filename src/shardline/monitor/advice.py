"""Suggests a setting when a run loses time to communication, uneven ranks or the GPU's allocator."""

import logging

from shardline.config.schema import ParallelConfig
from shardline.runtime.device import local_world_size

log = logging.getLogger(__name__)

# A cause is reported when it exceeds both limits.
MAX_SHARE_OF_STEP = 0.1
MAX_LOST_SECONDS = 60.0  # Summed over the run.


class Adviser:
    """Reviews each step's timings, and warns at most once about each cause of lost time."""

    def __init__(self, parallel: ParallelConfig, shards: int) -> None:
        self.parallel = parallel
        self.shards = shards  # The number of ranks over which FSDP shards the weights.
        self._is_first_step = True
        self._transfer_seconds = 0.0
        self._wait_seconds = 0.0
        self._reported_causes: set[str] = set()

    def review(
        self,
        step_seconds: float,
        seconds_by_collective: dict[str, float],
        waits_by_phase: dict[str, float],
        keep_gathered: bool,
    ) -> None:
        """Reviews one step. The time in collectives includes the time spent waiting for other ranks."""
        if self._is_first_step:  # It also opens connections and compiles kernels, so it is not typical.
            self._is_first_step = False
            return
        wait_share = sum(waits_by_phase.values()) / step_seconds
        transfer_share = sum(seconds_by_collective.values()) / step_seconds - wait_share
        self._transfer_seconds += transfer_share * step_seconds
        self._wait_seconds += wait_share * step_seconds

        if transfer_share > MAX_SHARE_OF_STEP and self._transfer_seconds > MAX_LOST_SECONDS:
            # Collectives of Python objects carry little data, so their time is waiting.
            transfers = seconds_by_collective | {"objects": 0.0}
            collective = max(transfers, key=lambda name: transfers[name])
            remedy = self._communication_remedy(collective, keep_gathered)
            self._warn_once(
                "communication",
                f"Communication takes {transfer_share:.0%} of a step, mostly in {collective}. {remedy}",
            )
        if wait_share > MAX_SHARE_OF_STEP and self._wait_seconds > MAX_LOST_SECONDS:
            phase = max(waits_by_phase, key=lambda name: waits_by_phase[name])
            self._warn_once(
                "waiting",
                f"Ranks wait {wait_share:.0%} of a step for the slowest rank, mostly in the phase {phase}. "
                + _waiting_remedy(phase),
            )

    def review_retries(self, retries: float) -> None:
        """Reviews the number of times that the allocator had to retry an allocation in one step."""
        if retries:
            self._warn_once(
                "allocator",
                f"A GPU's allocator had to free its cache {retries:.0f} times, which is slow. "
                "If perf/allocator_retries stays above 0, lower train.max_tokens_per_rank.",
            )

    def _warn_once(self, cause: str, message: str) -> None:
        if cause not in self._reported_causes:
            self._reported_causes.add(cause)
            log.warning(message)

    def _communication_remedy(self, collective: str, keep_gathered: bool) -> str:
        if collective == "reshard":  # This sends the actor's weights to the engine.
            return "Raise rollout.bucket_mb, or raise train.prompts_per_step to send the weights less often."

        if collective in ("all_gather", "reduce_scatter") and self.shards > 1:
            spans_nodes = self.shards > local_world_size()
            fewer_shards = local_world_size() if spans_nodes else 1
            if keep_gathered:
                return (
                    f"Set parallel.shard={fewer_shards} if memory allows, or raise train.prompts_per_update."
                )
            return f"If memory allows, set memory.keep_gathered=true or parallel.shard={fewer_shards}."

        dimensions = ("tensor", "expert", "sequence", "pipeline")
        settings = [f"parallel.{name}" for name in dimensions if getattr(self.parallel, name) > 1]
        if settings:
            return f"If memory allows, lower {' or '.join(settings)}."
        return "Raise train.prompts_per_update, so that gradients are summed less often."


def _waiting_remedy(phase: str) -> str:
    if phase in ("gen", "testing"):  # These are verl's names for rollout and validation.
        return (
            "Long responses delay the others. Raise train.prompts_per_step or lower rollout.max_new_tokens."
        )
    if phase == "reward":
        return "A few slow reward calls delay the others. Raise reward.workers or lower reward.timeout."
    return (
        "Raise train.prompts_per_update to give each rank more samples, or raise parallel.sequence to split "
        "long samples across ranks. If the waiting persists, look for a slow device."
    )
