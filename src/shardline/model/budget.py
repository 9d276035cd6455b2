"""The token budget of a pass. When memory runs out it halves, and at last every block is recomputed.

Results depend on neither.
"""

import gc
import json
import logging
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardline.compat import private_api
from shardline.config.checks import SIZES
from shardline.config.resources import Resources
from shardline.config.schema import Config
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.runtime.device import capacity, empty_cache

T = TypeVar("T")

RECORD = "token_budget.json"
VOTE_SECONDS = 5.0  # how long a rank that ran out of memory waits for the others to do so too
ALLOCATION_FAILURES = ("DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED")

log = logging.getLogger(__name__)


class TokenBudget:
    def __init__(self, config: Config, mesh: Mesh, resources: Resources) -> None:
        self.mesh, self.resources, self.parallel = mesh, resources, config.parallel
        self.tokens = {
            "max_tokens_per_rank": resources.max_tokens,
            "max_tokens_no_grad": resources.max_tokens_no_grad,
        }
        self.path = Path(config.output.dir) / RECORD
        # A recorded budget says nothing about another layout or device.
        self.setup = {
            "ranks": mesh.size,
            "device_gb": round(capacity(mesh.device) / 2**30),
            "offload_layers": list(config.memory.offload_layers),
            **{key: getattr(config.parallel, key) for key in SIZES},
            **{key: value for key, value in asdict(resources).items() if key != "fitting_tokens"},
        }
        self.recompute = resources.recompute
        self.may_recompute = config.memory.recompute == "auto"
        self.ballot = ""  # names this budget's keys in the store, which may outlive a restart

    def recomputed_share(self, tokens: int) -> float:
        return 1.0 if self.recompute else self.resources.recomputed_share(tokens)

    def run(
        self, attempt: Callable[[int], T], *, gradients: bool, longest: int, reset: Callable[[], None] | None
    ) -> T:
        """Calls `attempt(tokens per pack)` until it fits, with `reset()` after each failure. Collective.

        Where there is no `reset`, or the ranks cannot agree, this raises and a restart takes the new budget.
        """
        if not self.ballot:
            self._resume()
        key = "max_tokens_per_rank" if gradients else "max_tokens_no_grad"
        least = -(-longest // self.parallel.sequence)
        while True:
            try:
                return attempt(self.tokens[key] * self.parallel.sequence)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.tokens[key] > least:
                    self.tokens[key] = max(self.tokens[key] // 2, least)
                    remedy = f"train.{key}={self.tokens[key]}"
                elif gradients and self.may_recompute and not self.recompute:
                    self.recompute, remedy = True, "memory.recompute=true"
                else:
                    raise UserError(self._too_long(longest)) from error
                self._record()
                if reset is None or not self._all_can_redo(f"{self.ballot}/{remedy}"):
                    raise torch.OutOfMemoryError(
                        f"Rank {self.mesh.rank} ran out of memory, and not all ranks can redo the pass."
                        f" Started again, the run resumes with {remedy}."
                    ) from error
            # Only out here has the traceback let go of the failed attempt's activations.
            reset()
            gc.collect()
            empty_cache(self.mesh.device)
            log.warning("Out of memory: redoing the pass with %s.", remedy)

    def _resume(self) -> None:
        """Takes the thriftiest settings that any rank finds on record."""
        found = self.mesh.all_gather_object((uuid.uuid4().hex, *self._recorded()))
        self.ballot = f"out-of-memory/{found[0][0]}"
        for key, planned in self.tokens.items():
            self.tokens[key] = min(recorded.get(key, planned) for _, recorded, _ in found)
            if self.tokens[key] < planned:
                log.warning("Using train.%s=%d, as recorded in %s.", key, self.tokens[key], self.path)
        if self.may_recompute and not self.recompute and any(recompute for *_, recompute in found):
            self.recompute = True
            log.warning("Using memory.recompute=true, as recorded in %s.", self.path)

    def _recorded(self) -> tuple[dict[str, int], bool]:
        """The budgets, and whether every block must be recomputed."""
        try:
            record = json.loads(self.path.read_text())
            if record["setup"] != self.setup:
                return {}, False
            tokens = {key: max(1, int(record["tokens"][key])) for key in self.tokens}
            return tokens, bool(record.get("recompute"))
        except FileNotFoundError:
            return {}, False
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.path} is damaged ({error!r}). Delete it; nothing is lost.") from error

    def _record(self) -> None:
        recorded, recompute = self._recorded()  # another model may have gone lower
        tokens = {key: min(value, recorded.get(key, value)) for key, value in self.tokens.items()}
        record = {"tokens": tokens, "recompute": recompute or self.recompute, "setup": self.setup}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(f".{self.mesh.rank}.tmp")
        draft.write_text(json.dumps(record, indent=2))
        draft.replace(self.path)

    def _all_can_redo(self, ballot: str) -> bool:
        """Whether every rank failed between the same two collectives, so that none is left half joined.

        The vote goes through the store, since the other ranks may be waiting inside any collective.
        """
        if self.mesh.size == 1:
            return True
        if self.parallel.pipeline > 1:  # sends and receives are not counted, and some are always under way
            return False
        store = private_api.default_store()
        keys = [f"{ballot}/{rank}" for rank in range(self.mesh.size)]
        store.set(keys[self.mesh.rank], json.dumps(_collectives_started(self.mesh)))
        verdict, deadline = "restart", time.monotonic() + VOTE_SECONDS
        while not (complete := store.check(keys)) and time.monotonic() < deadline:
            time.sleep(0.02)
        if complete:
            counts = {tuple(count) for key in keys for count in json.loads(store.get(key))}
            if len(counts) == len({group for group, count in counts if count is not None}):
                verdict = "redo"
        # The first verdict binds all: one rank's wait may end just as the last vote arrives.
        return store.compare_set(ballot, "", verdict) == b"redo"

    def _too_long(self, longest: int) -> str:
        others = {
            "memory.recompute=true": not (self.recompute or self.may_recompute),
            "memory.offload=true": not self.resources.offload,
            "memory.keep_gathered=false": self.resources.keep_gathered,
            "a smaller rollout.max_new_tokens": True,
        }
        return (
            f"Out of memory on one sequence of {longest} tokens, so a smaller token budget cannot help."
            f" It needs parallel.sequence={2 * self.parallel.sequence} or more, to spread it over more ranks."
            f" Or try {' or '.join(remedy for remedy, applies in others.items() if applies)}."
            " --plan shows what fits."
        )


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if any(text in str(error) for text in ALLOCATION_FAILURES):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def _collectives_started(mesh: Mesh) -> list[tuple[str, int | None]]:
    """For each group that a pass may use, a name that its members share and its count of collectives."""
    layouts = mesh.compute, mesh.weights, mesh.experts
    groups: list[Any] = [
        dist.group.WORLD,
        *(group for layout in layouts for group in layout.get_all_groups()),
    ]
    return [
        (f"{index} {dist.get_process_group_ranks(group)}", private_api.collectives_started(group))
        for index, group in enumerate(groups)
    ]
