"""Says, once each, which setting would cut communication, even out the ranks or relieve the allocator."""

import logging

from shardline.config.schema import Config
from shardline.runtime.device import local_ranks

log = logging.getLogger(__name__)
TOO_MUCH = 0.1  # of a step
WORTH_SAYING = 60.0  # seconds that the run has lost so


class Adviser:
    def __init__(self, config: Config, shards: int) -> None:
        self.config, self.shards = config, shards
        self.warm, self.said = False, set[str]()
        self.moved = self.waited = 0.0

    def review(
        self, step: float, kinds: dict[str, float], waits: dict[str, float], gathered_once: bool
    ) -> None:
        """Takes the seconds of a step, of its collectives by kind, and of the waiting in them by phase."""
        if not self.warm:  # the first step also opens connections and compiles
            self.warm = True
            return
        waiting = sum(waits.values()) / step
        moving = sum(kinds.values()) / step - waiting
        self.moved, self.waited = self.moved + moving * step, self.waited + waiting * step
        if moving > TOO_MUCH and self.moved > WORTH_SAYING:
            kind = max(kinds, key=lambda kind: kinds[kind] * (kind != "objects"))  # those are spent waiting
            remedy = self._lighten(kind, gathered_once)
            self._say("Communication takes", f"{moving:.0%} of a step, led by {kind}. {remedy}")
        if waiting > TOO_MUCH and self.waited > WORTH_SAYING:
            phase = max(waits, key=waits.__getitem__)
            self._say(
                "Ranks wait", f"{waiting:.0%} of a step for the slowest, most in {phase}. {_even(phase)}"
            )

    def review_retries(self, retries: float) -> None:
        if retries:
            remedy = "If perf/allocator_retries stays above 0, lower train.max_tokens_per_rank."
            self._say(
                "A GPU's allocator had to free its cache", f"{retries:.0f} times, which is slow. {remedy}"
            )

    def _say(self, topic: str, rest: str) -> None:
        if topic not in self.said:
            self.said.add(topic)
            log.warning(f"{topic} {rest}")

    def _lighten(self, kind: str, gathered_once: bool) -> str:
        parallel = self.config.parallel
        if kind == "reshard":
            return "Raise rollout.bucket_mb, or train.prompts_per_step so that weights are sent less often."
        if kind in ("all_gather", "reduce_scatter") and self.shards > 1:
            fewer = f"parallel.shard={local_ranks() if self.shards > local_ranks() else 1}"
            if gathered_once:
                return f"If memory allows, set {fewer}; or raise train.prompts_per_update."
            return f"If memory allows, set memory.keep_gathered=true or {fewer}."
        split = [name for name in ("tensor", "expert", "sequence", "pipeline") if getattr(parallel, name) > 1]
        if split:
            return f"If memory allows, lower {' or '.join(f'parallel.{name}' for name in split)}."
        return "Raise train.prompts_per_update, so that gradients are summed less often."


def _even(phase: str) -> str:
    if phase in ("gen", "testing"):
        return "Long responses hold up the rest: raise train.prompts_per_step or cut rollout.max_new_tokens."
    if phase == "reward":
        return "A few slow calls hold up the rest: raise reward.workers or lower reward.timeout."
    return (
        "Raise train.prompts_per_update to give each rank more samples, or parallel.sequence to share out "
        "long ones. If it persists, look for a slow device."
    )
