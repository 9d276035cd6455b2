"""The process that holds SGLang's public `Engine` for a rank, and answers the calls of in_child.py."""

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

from shardline.engine.serving.dispatch import Job, Output
from shardline.engine.serving.quantization import require_unquantized
from shardline.engine.sglang.jobs import ending, parameters
from shardline.errors import UserError
from shardline.weights.tracing import mark_unwritten, require_written

# Engine calls these in its workers, with the model.
MARK, PROVE = (f"shardline.engine.sglang.host.{name}" for name in ("mark", "prove"))


def mark(model: torch.nn.Module, _: object) -> None:
    mark_unwritten(model)


def prove(model: torch.nn.Module, named: list[tuple[str, object]]) -> None:
    """An exception would end the worker and a result is dropped, so the one name is a file to answer in."""
    try:
        require_unquantized("SGLang", model)
        require_written("SGLang", model)
    except UserError as error:
        Path(named[0][0]).write_text(str(error))


class Host:
    def start(self, arguments: dict[str, Any]) -> int:
        """Returns the size of the KV cache, in tokens."""
        import sglang

        self.reads_text = not arguments["skip_tokenizer_init"]
        self.engine = sglang.Engine(custom_weight_loader=[MARK, PROVE], **arguments)
        return self.engine.get_server_info()["max_total_num_tokens"]

    def generate(self, jobs: list[Job]) -> list[Output]:
        results = self.engine.generate(
            input_ids=[job.ids.tolist() for job in jobs],
            sampling_params=[parameters(job, self.reads_text) for job in jobs],
            return_logprob=True,
            return_routed_experts=any(job.sampling.return_routed_experts for job in jobs),
        )
        outputs = []
        for job, result in zip(jobs, results, strict=True):
            reason, tokens = (result["meta_info"][key] for key in ("finish_reason", "output_token_logprobs"))
            ids, log_probs = array("i", (x[1] for x in tokens)), array("f", (x[0] for x in tokens))
            encoded = (
                result["meta_info"].get("routed_experts") if job.sampling.return_routed_experts else None
            )
            routes = np.frombuffer(b64decode(encoded), np.int32) if encoded else None
            outputs.append(Output(job.name, ids, log_probs, *ending(reason), routes=routes))
        return outputs

    def begin(self, prove: bool) -> None:
        if hasattr(self.engine, "begin_weight_update"):
            _must(self.engine.begin_weight_update())
        if prove:
            self.load([], MARK)

    def load(self, weights: list[tuple[str, Any]], loader: str | None = None) -> None:
        if weights and weights[0][1].is_cuda:  # torch does not pass on one that came from another process
            torch.cuda.set_device(weights[0][1].device)
            weights = [(name, tensor.clone()) for name, tensor in weights]
            torch.cuda.synchronize()
        _must(self.engine.update_weights_from_tensor(weights, load_format=loader, flush_cache=False))

    def end(self, prove: bool) -> None:
        if prove:
            answer = Path(tempfile.gettempdir(), "unwritten")
            self.load([(str(answer), torch.zeros(1))], PROVE)
            if answer.exists():
                raise UserError(answer.read_text())
        if hasattr(self.engine, "end_weight_update"):
            _must(self.engine.end_weight_update())
        if torch.cuda.is_initialized():
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def flush(self) -> None:
        _once_idle(self.engine.flush_cache)

    def release(self, tags: list[str]) -> None:
        _once_idle(lambda: self.engine.release_memory_occupation(tags))

    def resume(self, tags: list[str]) -> None:
        _must(self.engine.resume_memory_occupation(tags))


def _must(reply: Any) -> None:
    """A refusal is returned, not raised."""
    if not (reply[0] if isinstance(reply, tuple) else getattr(reply, "success", True)):
        raise RuntimeError(f"SGLang refused: {reply}")


def _once_idle(call: Callable[[], Any]) -> None:
    """The last response arrives a moment before the scheduler counts as idle, and until then it refuses."""
    for pause in (0.01, 0.1, 1.0, 5.0):
        with suppress(RuntimeError):
            return _must(call())
        time.sleep(pause)
    _must(call())


def _serve(pipe: Connection) -> None:
    host = Host()
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            return
        try:
            result = getattr(host, method)(*args)
        except UserError as error:
            result = error
        except Exception:
            result = RuntimeError(f"SGLang's engine failed in '{method}':\n{traceback.format_exc()}")
        del args  # the rank gets its memory back
        pipe.send(result)


def main(descriptor: int, rank_pid: int, folder: str) -> None:
    def end_all(*_: object) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    # A warning to the whole job must leave the engine running, so that the ranks can finish the step.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGQUIT, end_all)  # how SGLang reports a dead worker
    # Off the main thread, Engine leaves these handlers alone.
    server = threading.Thread(target=_serve, args=(Connection(descriptor),), daemon=True)
    server.start()
    while server.is_alive() and os.getppid() == rank_pid:
        time.sleep(0.2)
    end_all()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
