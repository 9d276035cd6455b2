"""Drives vLLM's scheduler and worker inside the rank's own process.

This uses vLLM's `EngineCore` directly, without the front end that tokenizes and detokenizes. vLLM is
imported inside the functions, because it is optional and its environment variables must be set first.
"""

import gc
import itertools
import logging
import math
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from shardline.compat import private_api
from shardline.engine.serving.dispatch import STEPS_PER_DISPATCH, Commands, Dispatcher, Job, JobOutput
from shardline.engine.serving.engine import MemoryTag
from shardline.engine.serving.image_text_model import TOWER_WEIGHTS
from shardline.engine.serving.isolation import engine_context, keep_alive_forever, preserve_process_state
from shardline.engine.serving.quantization import require_unquantized
from shardline.engine.serving.settings import KV_CACHE_ADVICE
from shardline.engine.vllm.images import allow_any_image_size, bypass_tower, to_mm_features
from shardline.engine.vllm.sampler import patch_sampler
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard
from shardline.weights.tracing import WeightLoader


class VllmBackend:
    """The `Backend` for vLLM.

    vLLM divides the run's ranks into engines by itself. It keeps their process groups in global variables,
    so a process can use only one backend at a time.
    """

    def __init__(self, arguments: dict[str, Any], mesh: Mesh, bucket_bytes: int, with_images: bool) -> None:
        self._device = mesh.device
        self._heartbeat = mesh.heartbeat
        # vLLM expects torchrun's variables, but a single rank may have been started without torchrun.
        os.environ.setdefault("RANK", str(mesh.rank))
        os.environ.setdefault("LOCAL_RANK", str(mesh.device.index or 0))
        with preserve_process_state(mesh.device), engine_context(mesh.device):
            self.core = _start_engine_core(arguments, with_images)
        from vllm.distributed import get_tp_group

        self.config = self.core.vllm_config
        self._tp_group = get_tp_group()
        model_runner = self.core.model_executor.driver_worker.worker.model_runner
        patch_sampler(model_runner.sampler)
        self.model = model_runner.get_model()
        model_config = self.config.model_config
        require_unquantized("vLLM", self.model, model_config.quantization)
        if with_images:
            bypass_tower(self.model)
        unused = TOWER_WEIGHTS if with_images else None
        self.weight_loader = WeightLoader("vLLM", self.model, mesh, model_config.dtype, bucket_bytes, unused)

    def generate(self, dispatcher: Dispatcher) -> None:
        undispatched: dict[str, list[Any]] = defaultdict(list)  # vLLM's outputs, by job id
        with engine_context(self._device):
            for step in itertools.count():
                # With asynchronous scheduling, `batch_queue` holds the steps that are still running.
                idle = not (self.core.scheduler.has_requests() or self.core.batch_queue)
                if idle or step % STEPS_PER_DISPATCH == 0:
                    outputs = [_merge_outputs(job_id, parts) for job_id, parts in undispatched.items()]
                    undispatched.clear()
                    shutdown_requested = self._heartbeat.shutdown_requested
                    commands = dispatcher.step_on_all_ranks(
                        outputs, self._tp_group.cpu_group, shutdown_requested
                    )
                    if idle and not commands.new_jobs:
                        return
                    self._apply(commands)
                for output in self._step():
                    undispatched[output.request_id].append(output)

    def _apply(self, commands: Commands) -> None:
        self.core.abort_requests(commands.aborted_job_ids)
        for job in commands.new_jobs:
            self.core.add_request(*self.core.preprocess_add_request(_to_vllm_request(job)))

    def _step(self) -> list[Any]:
        """Run one step of vLLM's scheduler, and return its `EngineCoreOutput`s."""
        outputs_by_client, model_executed = self.core.step_fn()
        self.core.post_step(model_executed)
        if model_executed:  # a loop that only waits must not count as progress
            self._heartbeat.beat()
        outputs = []
        for message in (outputs_by_client or {}).values():
            outputs += message.outputs
        return outputs

    def load_weights(self, shards: list[Shard]) -> int:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import direct, finish_reload, start_reload

        with engine_context(self._device), set_current_vllm_config(self.config):
            start_reload(self.model)  # gives the parameters the layout of a checkpoint
            received_bytes = self.weight_loader.load(shards)
            # vLLM does not notice direct writes. `WeightLoader` has checked that no parameter was missed.
            for name, _ in self.model.named_parameters():
                direct.mark_loaded(self.model, name)
            finish_reload(self.model, self.config.model_config, self._device)  # restores the kernels' layout
        return received_bytes

    def reset_prefix_cache(self) -> None:
        if not self.core.reset_prefix_cache():
            raise RuntimeError("vLLM's prefix cache still holds keys and values from the old weights.")
        self.core.reset_encoder_cache()

    def sleep(self) -> None:
        with engine_context(self._device):
            # vLLM can go to sleep only when it is fully awake.
            if self.core.model_executor.sleeping_tags == {MemoryTag.KV_CACHE.value}:
                self.core.wake_up()
            self.core.sleep(level=2)  # level 1 would copy the old weights to the host

    def wake_up(self, tag: MemoryTag) -> None:
        with engine_context(self._device):
            self.core.wake_up([tag.value])

    def close(self) -> None:
        """Leave vLLM in place until the process ends. Its shutdown would destroy the run's process group."""
        # If a sleeping engine were destroyed, vLLM's allocator would unmap its memory a second time.
        keep_alive_forever(self.core)
        # As it starts, vLLM hides all objects from the garbage collector, including the trainer's models.
        # Their memory would otherwise never return to a script that goes on after the run.
        gc.unfreeze()
        _close_message_queue(self._tp_group)


def _close_message_queue(tp_group: Any) -> None:
    """Remove the files of the message queue that vLLM creates between the ranks of an engine."""
    queue = tp_group.mq_broadcaster
    if queue is None:
        return
    tp_group.mq_broadcaster = None  # the queue's destructor removes its file from /dev/shm
    if tp_group.is_first_rank:  # this rank has bound two sockets in the temporary folder
        handle = queue.export_handle()
        for address in (handle.local_subscribe_addr, handle.local_notify_addr):
            if address is not None:
                Path(address.removeprefix("ipc://")).unlink(missing_ok=True)


def _start_engine_core(arguments: dict[str, Any], with_images: bool) -> Any:
    # Setting the level first also quiets what vLLM logs while it is being imported.
    logging.getLogger("vllm").setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor import Executor

    private_api.vllm_inspect_models_in_process()
    try:
        # The usage context selects the default batch sizes. This is the one that `vllm.LLM` passes.
        config = EngineArgs(**arguments).create_engine_config(UsageContext.LLM_CLASS)
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(f"vLLM refused the model or its arguments (see rollout.vllm): {error}") from error
    if with_images:
        allow_any_image_size(config)
    try:
        return EngineCore(config, Executor.get_class(config), collect_stats=False)
    except ValueError as error:
        advice = KV_CACHE_ADVICE if "cache" in str(error) else "Set rollout.engine=torch"
        raise UserError(f"vLLM could not start: {error}\n{advice}.") from error


def _to_vllm_request(job: Job) -> Any:
    """Build an `EngineCoreRequest`. It has no EOS token and no stop strings: `RequestState` finds those."""
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreRequest

    sampling = job.sampling
    sampling_params = SamplingParams(
        seed=job.seed,
        max_tokens=sampling.max_new_tokens,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        stop_token_ids=list(sampling.stop_ids),
        # The mask is the ids whose top-k log-probs are finite. 0 gives only the sampled token's.
        logprobs=sampling.top_k if sampling.return_sampling_mask else 0,
        detokenize=False,
    )
    sampling_params.temperature = sampling.temperature  # the constructor would raise a low one to 0.01
    mm_features = None
    if job.vision:
        sampling_params.logit_bias = dict.fromkeys(job.vision.banned_ids, -math.inf)
        mm_features = to_mm_features(job.vision.images)
    return EngineCoreRequest(
        request_id=job.id,
        prompt_token_ids=job.input_ids.tolist(),
        sampling_params=sampling_params,
        arrival_time=time.time(),
        mm_features=mm_features,
        pooling_params=None,
        lora_request=None,
        cache_salt=None,
        data_parallel_rank=None,
    )


def _merge_outputs(job_id: str, outputs: list[Any]) -> JobOutput:
    """Merge the `EngineCoreOutput`s that one job has produced over several steps."""
    last = outputs[-1]
    finish_reason = None if last.finish_reason is None else str(last.finish_reason)
    if finish_reason not in (None, "stop", "length"):
        return JobOutput(job_id, error=str(last.error or finish_reason))

    token_ids: list[int] = []
    log_probs: list[float] = []
    sampling_masks: list[list[int]] = []
    for output in outputs:
        if not output.new_token_ids:
            continue
        token_ids += output.new_token_ids
        # Both have the shape [new tokens, 1 + k]: the sampled token, and then the top k tokens.
        top_ids = output.new_logprobs.logprob_token_ids
        top_log_probs = output.new_logprobs.logprobs
        log_probs += top_log_probs[:, 0].tolist()
        if top_log_probs.shape[1] > 1:  # some request in the batch has asked for its sampling mask
            for row_ids, row_log_probs in zip(top_ids, top_log_probs, strict=True):
                sampling_masks.append(row_ids[np.isfinite(row_log_probs)].tolist())
    return JobOutput(job_id, token_ids, log_probs, finish_reason, sampling_masks=sampling_masks)
