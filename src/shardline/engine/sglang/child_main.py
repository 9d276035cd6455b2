"""The child process that holds SGLang's public `Engine` and answers the calls of in_child.py.

Only SGLang's public interface is used here, so that other versions of SGLang work too.
"""

import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from array import array
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardline.engine.serving.dispatch import Job, JobOutput
from shardline.engine.sglang.convert import parse_finish_reason, to_sampling_params
from shardline.engine.sglang.shared_memory import unlink_shared_memory
from shardline.errors import UserError
from shardline.weights.tracing import mark_unwritten, require_written

# The public way to run code on the model, which lives in SGLang's scheduler processes, is to register a
# custom weight loader. These are the import paths of the two functions below.
MARK_LOADER = "shardline.engine.sglang.child_main.mark_weights"
VERIFY_LOADER = "shardline.engine.sglang.child_main.verify_weights"

RETRY_SECONDS = (0.01, 0.1, 1.0, 5.0)
PARENT_CHECK_SECONDS = 0.2


def mark_weights(model: torch.nn.Module, named_tensors: object) -> None:
    """Fill the weights with NaN, so that `verify_weights` can find those that an update has missed."""
    mark_unwritten(model)


def verify_weights(model: torch.nn.Module, named_tensors: list[tuple[str, object]]) -> None:
    """Check the weights after an update, and write any error to a file.

    An exception would end the scheduler, and SGLang drops a loader's result. The caller therefore passes the
    file's path as the name of the only tensor.
    """
    error_path, _ = named_tensors[0]
    try:
        require_written("SGLang", model)
    except UserError as error:
        Path(error_path).write_text(str(error))


class EngineServer:
    """The methods that the rank can call. `start` must be the first."""

    def start(self, arguments: dict[str, Any]) -> int:
        """Start SGLang, and return the size of its KV cache in tokens."""
        import sglang

        self._has_tokenizer = not arguments["skip_tokenizer_init"]
        self._engine = sglang.Engine(custom_weight_loader=[MARK_LOADER, VERIFY_LOADER], **arguments)
        return self._engine.get_server_info()["max_total_num_tokens"]

    def generate(self, jobs: list[Job]) -> list[JobOutput]:
        """Run all jobs to their end."""
        results = self._engine.generate(
            input_ids=[job.input_ids.tolist() for job in jobs],
            sampling_params=[to_sampling_params(job, self._has_tokenizer) for job in jobs],
            return_logprob=True,
            return_routed_experts=any(job.sampling.return_routed_experts for job in jobs),
        )
        return [_job_output(job, result["meta_info"]) for job, result in zip(jobs, results, strict=True)]

    def begin_weight_update(self, verify: bool) -> None:
        if hasattr(self._engine, "begin_weight_update"):  # not every version of SGLang has it
            _require_success(self._engine.begin_weight_update())
        if verify:
            self.load_weights([], MARK_LOADER)

    def load_weights(self, weights: list[tuple[str, Any]], loader: str | None = None) -> None:
        """Pass named tensors to the model's own loader, or to the custom `loader`."""
        if weights and weights[0][1].is_cuda:
            # torch refuses to pass on a GPU tensor that it has received from another process.
            torch.cuda.set_device(weights[0][1].device)
            weights = [(name, tensor.clone()) for name, tensor in weights]
            torch.cuda.synchronize()
        reply = self._engine.update_weights_from_tensor(weights, load_format=loader, flush_cache=False)
        _require_success(reply)

    def end_weight_update(self, verify: bool) -> None:
        if verify:
            error_path = Path(tempfile.gettempdir(), "weight-error")
            self.load_weights([(str(error_path), torch.zeros(1))], VERIFY_LOADER)
            if error_path.exists():
                raise UserError(error_path.read_text())
        if hasattr(self._engine, "end_weight_update"):
            _require_success(self._engine.end_weight_update())
        if torch.cuda.is_initialized():
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def reset_prefix_cache(self) -> None:
        _retry_until_idle(self._engine.flush_cache)

    def sleep(self, tags: list[str]) -> None:
        _retry_until_idle(lambda: self._engine.release_memory_occupation(tags))

    def wake_up(self, tags: list[str]) -> None:
        _require_success(self._engine.resume_memory_occupation(tags))


def _job_output(job: Job, meta_info: dict[str, Any]) -> JobOutput:
    tokens = meta_info["output_token_logprobs"]  # (log-prob, id, text) for each token
    routed_experts = None
    if job.sampling.return_routed_experts and meta_info.get("routed_experts"):
        routed_experts = np.frombuffer(b64decode(meta_info["routed_experts"]), np.int32)
    finish_reason, error = parse_finish_reason(meta_info["finish_reason"])
    return JobOutput(
        job_id=job.id,
        token_ids=array("i", (token[1] for token in tokens)),
        log_probs=array("f", (token[0] for token in tokens)),
        finish_reason=finish_reason,
        error=error,
        routed_experts=routed_experts,
    )


def _require_success(reply: Any) -> None:
    """Raise if `reply` reports a failure. SGLang returns either a tuple or an object with `success`."""
    succeeded = reply[0] if isinstance(reply, tuple) else getattr(reply, "success", True)
    if not succeeded:
        raise RuntimeError(f"SGLang refused: {reply}")


def _retry_until_idle(call: Callable[[], Any]) -> None:
    """Repeat a call that SGLang accepts only when idle, which is a moment after its last response."""
    for seconds in RETRY_SECONDS:
        with suppress(RuntimeError):
            _require_success(call())
            return
        time.sleep(seconds)
    _require_success(call())


def _answer_calls(connection: Connection) -> None:
    """Answer the rank's calls until it closes the connection."""
    server = EngineServer()
    while True:
        try:
            method, args = connection.recv()
        except EOFError:
            return
        try:
            result = getattr(server, method)(*args)
        except UserError as error:
            result = error
        except Exception:
            result = RuntimeError(f"SGLang's engine failed in '{method}':\n{traceback.format_exc()}")
        del args  # lets the rank free the tensors that it has shared
        connection.send(result)


def main(descriptor: int, rank_pid: int, temp_dir: str) -> None:
    """Answer calls on the socket `descriptor`, and kill this process group once the rank has gone."""

    def kill_process_group(*_: object) -> None:
        shutil.rmtree(temp_dir, ignore_errors=True)
        unlink_shared_memory(os.getpid())
        os.killpg(0, signal.SIGKILL)

    # Slurm and the like signal every process before they end a run. The ranks need us to finish their step.
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(signal_number, signal.SIG_IGN)
    signal.signal(signal.SIGQUIT, kill_process_group)  # SGLang sends this when one of its processes dies

    # `sglang.Engine` would replace these handlers if it were started on the main thread.
    thread = threading.Thread(target=_answer_calls, args=(Connection(descriptor),), daemon=True)
    thread.start()
    while thread.is_alive() and os.getppid() == rank_pid:
        time.sleep(PARENT_CHECK_SECONDS)
    kill_process_group()


if __name__ == "__main__":
    main(descriptor=int(sys.argv[1]), rank_pid=int(sys.argv[2]), temp_dir=sys.argv[3])
