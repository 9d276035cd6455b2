"""SGLang's scheduler inside the rank's own process. Every use of SGLang's internals is in this file."""

import logging
import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from itertools import count, repeat
from typing import Any

import torch.distributed as dist

from shardline.config.engines import VERSIONS
from shardline.engine.serving.dispatch import TURNS_PER_POLL, Dispatch, Job, Output
from shardline.engine.serving.engine import CACHE, WEIGHTS
from shardline.engine.serving.guest import engines_turn, replaced, trainer_state_kept
from shardline.engine.serving.quantization import require_unquantized
from shardline.engine.sglang.jobs import TAGS, ending, parameters
from shardline.engine.sglang.memory_saver import install_memory_saver
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard
from shardline.runtime.device import local_ranks
from shardline.weights.tracing import WeightLoader

KNOWN_VERSION = VERSIONS["sglang"]


class InProcess:
    """At most one in a process: SGLang keeps its settings and groups in globals."""

    def __init__(self, arguments: dict[str, Any], mesh: Mesh, bucket_bytes: int) -> None:
        if (found := version("sglang")).partition("+")[0] != KNOWN_VERSION:
            raise UserError(
                f"SGLang runs inside the ranks only at version {KNOWN_VERSION}, and {found} is installed. "
                f"Install sglang=={KNOWN_VERSION}, or set rollout.sglang_process=child."
            )
        if arguments.get("enable_memory_saver"):
            install_memory_saver()
        self.device, self.heartbeat = mesh.device, mesh.heartbeat
        self.reads_text = not arguments["skip_tokenizer_init"]
        with trainer_state_kept(mesh.device), engines_turn(self.device):
            self.scheduler = _start_scheduler(arguments, mesh)
        from sglang.srt.managers import io_struct

        self.io, self.outbox = io_struct, list[Any]()
        channels = self.scheduler.ipc_channels
        for sender in (channels.send_to_tokenizer, channels.send_to_detokenizer):
            sender.send_output = lambda output, request=None: self.outbox.append(output)
        self.cache_tokens = self.scheduler.max_total_num_tokens
        self.model = self.scheduler.tp_worker.model_runner.model
        require_unquantized("SGLang", self.model, self.scheduler.model_config.quantization)
        self.weights = WeightLoader(
            "SGLang", self.model, mesh, self.scheduler.model_config.dtype, bucket_bytes
        )

    def serve(self, dispatch: Dispatch) -> None:
        scheduler, turns = self.scheduler, count()

        def ingest() -> None:
            """In place of the socket."""
            if scheduler.last_batch:  # a loop that only waits is no progress
                self.heartbeat.beat()
            idle = scheduler.is_fully_idle()
            if idle or next(turns) % TURNS_PER_POLL == 0:
                messages, self.outbox = self.outbox, []
                outputs = [output for message in messages for output in self._outputs(message)]
                jobs, aborts = dispatch.together(
                    outputs, scheduler.tp_cpu_group, self.heartbeat.shutdown_requested
                )
                aborting = [self.io.AbortReq(rid=name) for name in aborts]
                scheduler.process_input_requests([*aborting, *map(self._request, jobs)])
                scheduler.gracefully_exit = idle and not jobs

        # SGLang's own loop, so on a GPU with overlapped scheduling, its streams and CUDA graphs.
        scheduler.gracefully_exit = False
        with engines_turn(self.device), replaced(scheduler, "ingest_requests", ingest):
            scheduler.run_event_loop()

    def _outputs(self, message: Any) -> Iterator[Output]:
        if not isinstance(message, self.io.BatchTokenIDOutput):
            yield Output(message.rid, (), (), refusal=str(message))
            return
        columns = (
            "output_token_logprobs_idx output_token_logprobs_val output_token_sampling_mask routed_experts"
        )
        rows = zip(*(getattr(message, name) or repeat(None) for name in columns.split()), strict=False)
        for name, reason, row in zip(message.rids, message.finished_reasons, rows, strict=False):
            ids, log_probs, masks, routes = row
            kept, log_probs = masks.to_lists(support_logprobs=False) if masks else ((), log_probs)
            yield Output(name, ids or (), log_probs or (), *ending(reason), kept, routes)

    def _request(self, job: Job) -> Any:
        from sglang.srt.sampling.sampling_params import SamplingParams

        sampling = SamplingParams(**parameters(job, self.reads_text))
        sampling.normalize(self.scheduler.tokenizer)
        sampling.verify(self.scheduler.model_config.vocab_size)
        unused = ("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
        return self.io.TokenizedGenerateReqInput(
            rid=job.name,
            input_ids=array("q", job.ids.tolist()),
            sampling_params=sampling,
            return_logprob=True,
            return_sampling_mask=job.sampling.return_sampling_mask,
            return_routed_experts=job.sampling.return_routed_experts,
            logprob_start_len=-1,
            top_logprobs_num=0,
            stream=False,
            **dict.fromkeys(unused),
        )

    def load(self, shards: list[Shard]) -> int:
        self._control(self.io.BeginWeightUpdateReqInput())
        received = self.weights.load(shards)
        self._control(self.io.EndWeightUpdateReqInput())
        return received

    def forget_prefixes(self) -> None:
        with engines_turn(self.device):
            if not self.scheduler.flush_cache():
                raise RuntimeError("SGLang's prefix cache still holds the old weights' keys and values")

    def release(self) -> None:
        self._control(self.io.ReleaseMemoryOccupationReqInput(tags=TAGS[WEIGHTS] + TAGS[CACHE]))

    def resume(self, part: str) -> None:
        self._control(self.io.ResumeMemoryOccupationReqInput(tags=TAGS[part]))

    def close(self) -> None:
        """No process was started, and the memory goes with the rank."""

    def _control(self, request: Any) -> None:
        with engines_turn(self.device):
            self.scheduler.process_input_requests([request])
        reply = self.outbox.pop()
        if not getattr(reply, "success", True):  # a refusal is returned, not raised
            raise RuntimeError(f"SGLang refused {type(request).__name__}: {reply.message}")


def _start_scheduler(arguments: dict[str, Any], mesh: Mesh) -> Any:
    os.environ["SGLANG_USE_MESSAGE_QUEUE_BROADCASTER"] = "0"  # it would only carry requests
    logging.getLogger("sglang").setLevel(arguments["log_level"].upper())
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.managers import scheduler
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import PortArgs, ServerArgs

    size = arguments["tp_size"]
    nodes = -(-size // local_ranks())
    placement = {
        "nnodes": nodes,
        "node_rank": mesh.rank % size * nodes // size,
        "watchdog_timeout": 1e9,  # it would signal torchrun; parallel.timeout catches a stall
    }
    try:
        args = ServerArgs(**placement | arguments)
        args.resolve_once()
        args.check_server_args()
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(f"SGLang refused its arguments (see rollout.sglang): {error}") from error
    publish(
        args, role="scheduler", ranks=SpawnRanks(world_rank=mesh.rank % size, gpu_id=mesh.device.index or 0)
    )
    sockets = ("tokenizer", "scheduler_input", "detokenizer", "metrics", "tokenizer_worker")
    ports = PortArgs(
        **{f"{name}_ipc_name": "inproc://unused" for name in sockets},
        nccl_port=0,
        decoupled_spec_ipc_config=None,
        instance_id="",
    )
    with (
        _world_cut_into_engines(size),
        replaced(scheduler, "create_load_snapshot_writer", lambda *_, **__: None),
    ):
        return scheduler.Scheduler(args, ports)


@contextmanager
def _world_cut_into_engines(size: int) -> Iterator[None]:
    """SGLang takes the whole process group for one engine: show it `size` ranks.

    Each group that it then asks for is created once per engine, in the same order on every rank.
    """
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.managers import tp_worker

    world_size, build = dist.get_world_size, GroupCoordinator.__init__
    firsts = range(0, world_size(), size)

    def build_for_each_engine(self: Any, group_ranks: list[list[int]], *args: Any, **kwargs: Any) -> None:
        tiled = [[first + rank for rank in ranks] for first in firsts for ranks in group_ranks]
        build(self, tiled, *args, **kwargs)

    with (
        replaced(dist, "get_world_size", lambda group=None: size if group is None else world_size(group)),
        replaced(GroupCoordinator, "__init__", build_for_each_engine),
        # This broadcast takes a rank in the engine for a global one. All ranks pass the same seed anyway.
        replaced(tp_worker, "broadcast_pyobj", lambda seed, *_, **__: seed),
    ):
        yield
