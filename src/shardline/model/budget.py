"""The number of tokens in a micro-batch, which shrinks when the device runs out of memory.

After each failure the budget is halved. If a budget that holds only the longest sequence still fails, every
block's activations are recomputed. Neither step changes the results. The lowered budget is written to the run
folder, so that a restarted job does not run out of memory again.
"""

import gc
import json
import logging
import math
import uuid
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from shardline.config.layout import SIZES
from shardline.config.resources import Resources
from shardline.config.schema import MemoryConfig
from shardline.errors import UserError
from shardline.model.retry_vote import all_ranks_can_retry
from shardline.parallel.mesh import Mesh
from shardline.runtime.device import capacity, empty_cache

T = TypeVar("T")

RECORD = "token_budget.json"
# These texts mark the failed allocations that torch raises as a plain RuntimeError.
ALLOCATION_FAILURES = ("DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED")

log = logging.getLogger(__name__)


class RecordedBudget(NamedTuple):
    """The budget that the run folder records. `tokens` is empty if no record applies."""

    tokens: dict[str, int]  # By the name of the setting in the `train` section.
    recompute: bool = False


class TokenBudget:
    """One model's limits on the tokens per rank, for passes with and without gradients.

    The sequence-parallel ranks share a pack, so a pack may hold `parallel.sequence` times as many tokens.
    """

    def __init__(self, mesh: Mesh, resources: Resources, memory: MemoryConfig, run_folder: str) -> None:
        self.mesh = mesh
        self.resources = resources
        self.tokens = {
            "max_tokens_per_rank": resources.max_tokens,
            "max_tokens_no_grad": resources.max_tokens_no_grad,
        }
        self.recompute = resources.recompute
        self.may_recompute = memory.recompute == "auto"
        self.path = Path(run_folder) / RECORD
        # A recorded budget applies only to the layout and the device on which it was found.
        self.setup = {
            "ranks": mesh.size,
            "device_gb": round(capacity(mesh.device) / 2**30),
            "offload_layers": list(memory.offload_layers),
            **{key: getattr(mesh.config, key) for key in SIZES},
            **{key: value for key, value in asdict(resources).items() if key != "fitting_tokens"},
        }
        # The prefix of the store keys for `all_ranks_can_retry`. It is empty until the first pass has called
        # `_load_recorded`, and then random, because the job's store can outlive a restart.
        self.vote_prefix = ""

    def recomputed_share(self, tokens: int) -> float:
        """Returns the share of the blocks whose activations a pack of this many tokens must recompute."""
        return 1.0 if self.recompute else self.resources.recomputed_share(tokens)

    def run(
        self, attempt: Callable[[int], T], *, gradients: bool, longest: int, reset: Callable[[], None] | None
    ) -> T:
        """Calls `attempt(tokens per pack)` until it fits, with `reset()` after each failure. Collective.

        `longest` is the length of the longest sequence. If there is no `reset`, or not all ranks can retry,
        this raises, and a restarted job uses the lowered budget.
        """
        if not self.vote_prefix:
            self._load_recorded()
        key = "max_tokens_per_rank" if gradients else "max_tokens_no_grad"
        while True:
            try:
                return attempt(self.tokens[key] * self.mesh.sequence.size)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                new_setting = self._shrink(key, longest, gradients)
                if new_setting is None:
                    raise UserError(self._sequence_too_long(longest)) from error
                self._record()
                if reset is None or not all_ranks_can_retry(self.mesh, f"{self.vote_prefix}/{new_setting}"):
                    raise torch.OutOfMemoryError(
                        f"Rank {self.mesh.rank} ran out of memory, and not all ranks can redo the pass."
                        f" Started again, the run resumes with {new_setting}."
                    ) from error
            # Inside the `except` block, the traceback would still hold the failed attempt's activations.
            reset()
            gc.collect()
            empty_cache(self.mesh.device)
            log.warning("Out of memory: redoing the pass with %s.", new_setting)

    def _shrink(self, key: str, longest: int, gradients: bool) -> str | None:
        """Takes the next step that saves memory. Returns it as "key=value", or None if no step is left."""
        min_tokens = math.ceil(longest / self.mesh.sequence.size)
        if self.tokens[key] > min_tokens:
            self.tokens[key] = max(self.tokens[key] // 2, min_tokens)
            return f"train.{key}={self.tokens[key]}"
        if gradients and self.may_recompute and not self.recompute:
            self.recompute = True
            return "memory.recompute=true"
        return None

    def _load_recorded(self) -> None:
        """Takes the smallest budget that any rank finds recorded, and sets `vote_prefix`. Collective."""
        ids_and_records = self.mesh.all_gather_object((uuid.uuid4().hex, self._read_record()))
        rank0_id, _ = ids_and_records[0]
        self.vote_prefix = f"out-of-memory/{rank0_id}"
        records = [record for _, record in ids_and_records]
        for key, planned in self.tokens.items():
            self.tokens[key] = min(record.tokens.get(key, planned) for record in records)
            if self.tokens[key] < planned:
                log.warning("Using train.%s=%d, as recorded in %s.", key, self.tokens[key], self.path)
        if self.may_recompute and not self.recompute and any(record.recompute for record in records):
            self.recompute = True
            log.warning("Using memory.recompute=true, as recorded in %s.", self.path)

    def _read_record(self) -> RecordedBudget:
        try:
            record = json.loads(self.path.read_text())
            if record["setup"] != self.setup:
                return RecordedBudget({})
            tokens = {key: max(1, int(record["tokens"][key])) for key in self.tokens}
            return RecordedBudget(tokens, bool(record.get("recompute")))
        except FileNotFoundError:
            return RecordedBudget({})
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.path} is damaged ({error!r}). Delete it; nothing is lost.") from error

    def _record(self) -> None:
        earlier = self._read_record()  # Another model may have gone lower.
        record = {
            "tokens": {
                key: min(tokens, earlier.tokens.get(key, tokens)) for key, tokens in self.tokens.items()
            },
            "recompute": earlier.recompute or self.recompute,
            "setup": self.setup,
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        temporary = self.path.with_suffix(f".{self.mesh.rank}.tmp")
        temporary.write_text(json.dumps(record, indent=2))
        temporary.replace(self.path)

    def _sequence_too_long(self, longest: int) -> str:
        remedies = []
        if not self.recompute and not self.may_recompute:
            remedies.append("memory.recompute=true")
        if not self.resources.offload:
            remedies.append("memory.offload=true")
        if self.resources.keep_gathered:
            remedies.append("memory.keep_gathered=false")
        remedies.append("a smaller rollout.max_new_tokens")
        return (
            f"Out of memory on one sequence of {longest} tokens, so a smaller token budget cannot help."
            f" It needs parallel.sequence={2 * self.mesh.sequence.size} or more, to spread it over more"
            f" ranks. Or try {' or '.join(remedies)}. --plan shows what fits."
        )


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if any(text in str(error) for text in ALLOCATION_FAILURES):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
