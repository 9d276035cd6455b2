"""Drives SGLang's scheduler inside the rank's own process. Only this file and images.py use its internals.

SGLang normally runs its scheduler in a process of its own, which talks to a front end over sockets. Here
the scheduler's methods for receiving and sending are replaced with plain function calls. SGLang is
imported inside the functions, because it is optional and its environment variables must be set first.
"""

import itertools
import logging
import math
import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, ClassVar

import torch.distributed as dist

from shardline.config.engines import VERSIONS
from shardline.engine.serving.dispatch import STEPS_PER_DISPATCH, Commands, Dispatcher, Job, JobOutput
from shardline.engine.serving.engine import MemoryTag
from shardline.engine.serving.image_text_model import TOWER_WEIGHTS
from shardline.engine.serving.isolation import engine_context, patch_attribute, preserve_process_state
from shardline.engine.serving.quantization import require_unquantized
from shardline.engine.sglang.convert import (
    SGLANG_MEMORY_TAGS,
    all_memory_tags,
    parse_finish_reason,
    to_sampling_params,
)
from shardline.engine.sglang.images import to_mm_inputs
from shardline.engine.sglang.memory_saver import install_memory_saver
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard
from shardline.runtime.device import local_world_size
from shardline.weights.tracing import WeightLoader

UNUSED_SOCKET = "inproc://unused"


class InProcessBackend:
    """The `Backend` for `rollout.sglang_process=same`."""

    # SGLang keeps its settings and process groups in global variables, and can start only once in a process.
    has_started: ClassVar[bool] = False

    def __init__(self, arguments: dict[str, Any], mesh: Mesh, bucket_bytes: int, with_images: bool) -> None:
        _check_version()
        if arguments.get("enable_memory_saver"):
            install_memory_saver()
        self._device = mesh.device
        self._heartbeat = mesh.heartbeat
        self._has_tokenizer = not arguments["skip_tokenizer_init"]
        with preserve_process_state(mesh.device), engine_context(mesh.device):
            server_args = _resolve_server_args(arguments, mesh.rank)
            InProcessBackend.has_started = True
            self.scheduler = _start_scheduler(server_args, arguments["tp_size"], mesh)
        from sglang.srt.managers import io_struct

        self._io_struct = io_struct  # the module with SGLang's message classes
        self._outbox: list[Any] = []  # the messages that the scheduler has sent and we have not yet read
        channels = self.scheduler.ipc_channels
        channels.send_to_tokenizer.send_output = self._receive
        channels.send_to_detokenizer.send_output = self._receive

        self.kv_cache_tokens: int = self.scheduler.max_total_num_tokens
        self.model = self.scheduler.tp_worker.model_runner.model
        model_config = self.scheduler.model_config
        require_unquantized("SGLang", self.model, model_config.quantization)
        unused = TOWER_WEIGHTS if with_images else None
        self.weight_loader = WeightLoader(
            "SGLang", self.model, mesh, model_config.dtype, bucket_bytes, unused
        )

    def generate(self, dispatcher: Dispatcher) -> None:
        """Run SGLang's own event loop, which on a GPU brings overlapped scheduling and CUDA graphs."""
        scheduler = self.scheduler
        busy_steps = itertools.count()

        def ingest_requests() -> None:
            """The event loop calls this before each step, where it would otherwise read its socket."""
            if scheduler.last_batch:  # a loop that only waits must not count as progress
                self._heartbeat.beat()
            idle = scheduler.is_fully_idle()
            if idle or next(busy_steps) % STEPS_PER_DISPATCH == 0:
                commands = dispatcher.step_on_all_ranks(
                    self._take_outputs(), scheduler.tp_cpu_group, self._heartbeat.shutdown_requested
                )
                self._apply(commands)
                scheduler.gracefully_exit = idle and not commands.new_jobs  # ends the event loop

        scheduler.gracefully_exit = False
        with engine_context(self._device), patch_attribute(scheduler, "ingest_requests", ingest_requests):
            scheduler.run_event_loop()

    def load_weights(self, shards: list[Shard]) -> int:
        self._send_control_request(self._io_struct.BeginWeightUpdateReqInput())
        received_bytes = self.weight_loader.load(shards)
        self._send_control_request(self._io_struct.EndWeightUpdateReqInput())
        return received_bytes

    def reset_prefix_cache(self) -> None:
        with engine_context(self._device):
            if not self.scheduler.flush_cache():
                raise RuntimeError("SGLang's prefix cache still holds keys and values from the old weights.")

    def sleep(self) -> None:
        self._send_control_request(self._io_struct.ReleaseMemoryOccupationReqInput(tags=all_memory_tags()))

    def wake_up(self, tag: MemoryTag) -> None:
        request = self._io_struct.ResumeMemoryOccupationReqInput(tags=SGLANG_MEMORY_TAGS[tag])
        self._send_control_request(request)

    def close(self) -> None:
        """Do nothing. No process was started, and the memory is freed when the rank exits."""

    def _receive(self, output: Any, request: Any = None) -> None:
        """The scheduler calls this where it would otherwise write to a socket."""
        self._outbox.append(output)

    def _take_outputs(self) -> list[JobOutput]:
        outputs = []
        for message in self._outbox:
            if isinstance(message, self._io_struct.BatchTokenIDOutput):
                outputs += [_job_output(message, index) for index in range(len(message.rids))]
            else:  # the only other message during generation says that a job was aborted
                outputs.append(JobOutput(message.rid, error=str(message)))
        self._outbox.clear()
        return outputs

    def _apply(self, commands: Commands) -> None:
        requests = [self._io_struct.AbortReq(rid=job_id) for job_id in commands.aborted_job_ids]
        requests += [self._to_sglang_request(job) for job in commands.new_jobs]
        self.scheduler.process_input_requests(requests)

    def _to_sglang_request(self, job: Job) -> Any:
        from sglang.srt.sampling.sampling_params import SamplingParams

        sampling_params = SamplingParams(**to_sampling_params(job, self._has_tokenizer))
        sampling_params.normalize(self.scheduler.tokenizer)
        sampling_params.verify(self.scheduler.model_config.vocab_size)
        return self._io_struct.TokenizedGenerateReqInput(
            rid=job.id,
            input_ids=array("q", job.input_ids.tolist()),
            sampling_params=sampling_params,
            return_logprob=True,
            return_sampling_mask=job.sampling.return_sampling_mask,
            return_routed_experts=job.sampling.return_routed_experts,
            logprob_start_len=-1,  # no log-probs for the prompt
            top_logprobs_num=0,
            stream=False,
            input_text=None,
            input_embeds=None,
            mm_inputs=to_mm_inputs(job),
            token_type_ids=None,
            token_ids_logprob=None,
        )

    def _send_control_request(self, request: Any) -> None:
        with engine_context(self._device):
            self.scheduler.process_input_requests([request])
        reply = self._outbox.pop()
        if not getattr(reply, "success", True):  # SGLang returns a failure instead of raising it
            raise RuntimeError(f"SGLang refused {type(request).__name__}: {reply.message}")


def _job_output(batch: Any, index: int) -> JobOutput:
    """Extract one job's output from a `BatchTokenIDOutput`, which has a list for each field."""

    def entry(column: list[Any] | None) -> Any:
        return column[index] if column else None  # a column that no job has asked for is absent

    log_probs = entry(batch.output_token_logprobs_val)
    sampling_masks = ()
    packed_masks = entry(batch.output_token_sampling_mask)
    if packed_masks:  # the log-probs are then those among the tokens of the mask
        sampling_masks, log_probs = packed_masks.to_lists(support_logprobs=False)
    finish_reason, error = parse_finish_reason(batch.finished_reasons[index])
    return JobOutput(
        job_id=batch.rids[index],
        token_ids=entry(batch.output_token_logprobs_idx) or (),
        log_probs=log_probs or (),
        finish_reason=finish_reason,
        error=error,
        sampling_masks=sampling_masks,
        routed_experts=entry(batch.routed_experts),
    )


def _check_version() -> None:
    required = VERSIONS["sglang"]
    installed = version("sglang")
    if installed.partition("+")[0] != required:
        raise UserError(
            f"SGLang runs inside the ranks only at version {required}, and {installed} is installed. "
            f"Install sglang=={required}, or set rollout.sglang_process=child."
        )


def _resolve_server_args(arguments: dict[str, Any], rank: int) -> Any:
    """Import SGLang, and return its validated `ServerArgs` for this rank."""
    os.environ["SGLANG_USE_MESSAGE_QUEUE_BROADCASTER"] = "0"  # the dispatcher broadcasts the requests
    logging.getLogger("sglang").setLevel(arguments["log_level"].upper())
    from sglang.srt.plugins import load_plugins

    load_plugins()  # before the rest of SGLang is imported, since a plugin may patch it
    from sglang.srt.managers import scheduler  # noqa: F401  (SGLang's launcher also imports it first)
    from sglang.srt.server_args import ServerArgs

    tp_size = arguments["tp_size"]
    tp_rank = rank % tp_size
    num_nodes = math.ceil(tp_size / local_world_size())
    defaults = {
        "nnodes": num_nodes,
        "node_rank": tp_rank * num_nodes // tp_size,
        "watchdog_timeout": 1e9,  # SGLang's watchdog would signal torchrun; parallel.timeout catches a stall
    }
    try:
        server_args = ServerArgs(**(defaults | arguments))
        server_args.resolve_once()
        server_args.check_server_args()
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(f"SGLang refused its arguments (see rollout.sglang): {error}") from error
    return server_args


def _start_scheduler(server_args: Any, tp_size: int, mesh: Mesh) -> Any:
    from sglang.srt.managers import scheduler
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import PortArgs

    ranks = SpawnRanks(world_rank=mesh.rank % tp_size, gpu_id=mesh.device.index or 0)
    publish(server_args, role="scheduler", ranks=ranks)
    port_args = PortArgs(
        tokenizer_ipc_name=UNUSED_SOCKET,
        scheduler_input_ipc_name=UNUSED_SOCKET,
        detokenizer_ipc_name=UNUSED_SOCKET,
        metrics_ipc_name=UNUSED_SOCKET,
        tokenizer_worker_ipc_name=UNUSED_SOCKET,
        nccl_port=0,
        decoupled_spec_ipc_config=None,
        instance_id="",
    )
    with (
        _split_world_into_engines(tp_size),
        # Load snapshots are meant for the front end, and there is none.
        patch_attribute(scheduler, "create_load_snapshot_writer", lambda *_, **__: None),
    ):
        return scheduler.Scheduler(server_args, port_args)


@contextmanager
def _split_world_into_engines(tp_size: int) -> Iterator[None]:
    """Make SGLang see a world of `tp_size` ranks, because it takes the whole world for one engine.

    Each process group that SGLang asks for is then created once for each engine, in the same order on every
    rank. With 4 ranks and `tp_size=2`, a request for the groups [[0, 1]] creates [[0, 1], [2, 3]].
    """
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.managers import tp_worker

    real_get_world_size = dist.get_world_size
    real_init = GroupCoordinator.__init__
    first_ranks = range(0, real_get_world_size(), tp_size)

    def get_world_size(group: dist.ProcessGroup | None = None) -> int:
        return tp_size if group is None else real_get_world_size(group)

    def init_for_every_engine(self: Any, group_ranks: list[list[int]], *args: Any, **kwargs: Any) -> None:
        all_groups = []
        for first_rank in first_ranks:
            for ranks in group_ranks:
                all_groups.append([first_rank + rank for rank in ranks])
        real_init(self, all_groups, *args, **kwargs)

    with (
        patch_attribute(dist, "get_world_size", get_world_size),
        patch_attribute(GroupCoordinator, "__init__", init_for_every_engine),
        # This broadcast mistakes a rank within the engine for a global rank. All ranks have the same seed.
        patch_attribute(tp_worker, "broadcast_pyobj", lambda seed, *_, **__: seed),
    ):
        yield
