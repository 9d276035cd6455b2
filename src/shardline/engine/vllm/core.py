"""vLLM's scheduler and worker inside the rank's own process. No other file imports vLLM."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline.compat import private_api
from shardline.engine.serving.dispatch import MORE_CACHE, TURNS_PER_POLL, Dispatch, Job, Output
from shardline.engine.serving.guest import engines_turn, trainer_state_kept
from shardline.engine.serving.quantization import require_unquantized
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard
from shardline.weights.tracing import WeightLoader


class Core:
    """At most one in a process: vLLM keeps its groups in globals. It cuts the world into engines itself."""

    def __init__(self, arguments: dict[str, Any], mesh: Mesh, bucket_bytes: int) -> None:
        self.device, self.heartbeat = mesh.device, mesh.heartbeat
        os.environ.setdefault("RANK", str(mesh.rank))  # a lone rank needs no launcher
        os.environ.setdefault("LOCAL_RANK", str(mesh.device.index or 0))
        with trainer_state_kept(mesh.device), engines_turn(mesh.device):
            self.core = _start_core(arguments)
        from vllm.distributed import get_tp_group

        self.config, self.group = self.core.vllm_config, get_tp_group().cpu_group
        self.context = self.config.model_config.max_model_len
        runner = self.core.model_executor.driver_worker.worker.model_runner
        _sample_by_our_definition(runner.sampler)
        self.model = runner.get_model()
        require_unquantized("vLLM", self.model, self.config.model_config.quantization)
        self.weights = WeightLoader("vLLM", self.model, mesh, self.config.model_config.dtype, bucket_bytes)

    def serve(self, dispatch: Dispatch) -> None:
        core, pieces = self.core, defaultdict[str, list[Any]](list)
        with engines_turn(self.device):
            for turn in count():
                idle = not (core.scheduler.has_requests() or core.batch_queue)
                if idle or turn % TURNS_PER_POLL == 0:
                    outputs = [_joined(name, pieces.pop(name)) for name in list(pieces)]
                    jobs, aborts = dispatch.together(outputs, self.group, self.heartbeat.shutdown_requested)
                    if idle and not jobs:
                        return
                    core.abort_requests(aborts)
                    for job in jobs:
                        core.add_request(*core.preprocess_add_request(_request(job)))
                by_client, executed = core.step_fn()
                core.post_step(executed)
                if executed:  # a loop that only waits is no progress
                    self.heartbeat.beat()
                for message in (by_client or {}).values():
                    for piece in message.outputs:
                        pieces[piece.request_id].append(piece)

    def load(self, shards: list[Shard]) -> int:
        """In between, the parameters have the checkpoint's layout. After, that of the kernels."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import direct, finish_reload, start_reload

        with engines_turn(self.device), set_current_vllm_config(self.config):
            start_reload(self.model)
            received = self.weights.load(shards)
            for name, _ in self.model.named_parameters():  # the loader has its own proof of that
                direct.mark_loaded(self.model, name)
            finish_reload(self.model, self.config.model_config, self.device)
        return received

    def forget_prefixes(self) -> None:
        if not self.core.reset_prefix_cache():
            raise RuntimeError("vLLM's prefix cache still holds the old weights' keys and values")

    def release(self) -> None:
        with engines_turn(self.device):
            if self.core.model_executor.sleeping_tags == {"kv_cache"}:  # it sleeps only from fully awake
                self.core.wake_up()
            self.core.sleep(level=2)  # level 1 would copy the old weights to the host

    def resume(self, part: str) -> None:
        with engines_turn(self.device):
            self.core.wake_up([part])

    def close(self) -> None:
        """vLLM's shutdown would destroy the trainer's process group. The memory goes with the rank."""


def _start_core(arguments: dict[str, Any]) -> Any:
    logging.getLogger("vllm").setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())  # also while it is imported
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor import Executor

    try:
        # The usage context selects the default batch sizes. This is the one that `vllm.LLM` passes.
        config = EngineArgs(**arguments).create_engine_config(UsageContext.LLM_CLASS)
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(f"vLLM refused the model or its arguments (see rollout.vllm): {error}") from error
    try:
        return EngineCore(config, Executor.get_class(config), collect_stats=False)
    except ValueError as error:
        advice = MORE_CACHE if "cache" in str(error) else "Set rollout.engine=torch"
        raise UserError(f"vLLM could not start: {error}\n{advice}.") from error


def _request(job: Job) -> Any:
    """vLLM's own front end is left out, so no EOS is set, and stop strings are for `RequestState` to find."""
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreRequest

    sampling = job.sampling
    parameters = SamplingParams(
        seed=job.seed,
        max_tokens=sampling.max_new_tokens,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        stop_token_ids=list(sampling.stop_ids),
        logprobs=sampling.top_k if sampling.return_sampling_mask else 0,
        detokenize=False,
    )
    parameters.temperature = sampling.temperature  # the constructor would raise a low one to 0.01
    unused = ("mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank")
    return EngineCoreRequest(
        request_id=job.name,
        prompt_token_ids=job.ids.tolist(),
        sampling_params=parameters,
        arrival_time=time.time(),
        **dict.fromkeys(unused),
    )


def _joined(name: str, pieces: list[Any]) -> Output:
    """The first log-prob of a row is the drawn token's. Any others are those of the top k."""
    end = str(reason) if (reason := pieces[-1].finish_reason) is not None else None
    if end not in (None, "stop", "length"):
        return Output(name, (), (), refusal=str(pieces[-1].error or end))
    ids = [token for piece in pieces for token in piece.new_token_ids]
    rows = [piece.new_logprobs for piece in pieces if piece.new_token_ids]
    log_probs = [value for row in rows for value in row.logprobs[:, 0].tolist()]
    return Output(name, ids, log_probs, end, kept=list(_kept(rows)))


def _kept(rows: list[Any]) -> Iterator[list[int]]:
    for row in rows:
        if row.logprobs.shape[1] > 1:  # some request in the batch has asked for its mask
            for ids, log_probs in zip(row.logprob_token_ids, row.logprobs, strict=True):
                yield ids[np.isfinite(log_probs)].tolist()


def _sample_by_our_definition(sampler: Any) -> None:
    """vLLM has log-probs before the temperature, or after top-k and top-p. Ours lie in between.

    Only a request that asks for its mask gets them after. Also, vLLM's top-p looks at what top-k has left.
    """
    draw = private_api.vllm_draw(sampler)

    def sample(logits: Tensor, *state: Any, **_: bool) -> tuple[Tensor, Tensor]:
        slots, host_slots, positions, top_k, top_p = state[:5]

        def draw_from(logits: Tensor, k: Any, p: Any) -> tuple[Tensor, Tensor]:
            return draw(logits, slots, host_slots, positions, k, p, p is not None, use_fused_sampler=False)

        if top_k is None and top_p is None:
            return draw_from(logits, None, None)
        cut = logits.clone()
        if top_p is not None:
            tokens, cut = draw_from(cut, None, top_p)
        if top_k is not None:
            tokens, cut = draw_from(cut, top_k, None)
        masks = sampler.sampling_states.num_logprobs[host_slots] > 0
        if masks.all() or not masks.any():
            return tokens, cut if masks.all() else logits
        return tokens, cut.where(torch.from_numpy(masks).to(cut.device)[:, None], logits)

    setattr(sampler, draw.__name__, sample)
