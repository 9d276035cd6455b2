"""Drives SGLang's public `Engine` in a child process of the engine's first rank.

`sglang.Engine` replaces signal handlers, reseeds the random generators, imports the main script again and
kills every child of its process. It therefore cannot run in a rank, and gets a process of its own:

    first rank  --socket pair-->  child_main.py with sglang.Engine  -->  one SGLang scheduler for each GPU

The rank sends `(method name, arguments)`, and receives either the result or an exception. The engine's
other ranks wait until the first rank broadcasts that result.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.reduction import ForkingPickler
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.engine.serving.dispatch import Dispatcher
from shardline.engine.serving.engine import MemoryTag
from shardline.engine.sglang.convert import SGLANG_MEMORY_TAGS, all_memory_tags
from shardline.engine.sglang.shared_memory import unlink_shared_memory
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard
from shardline.runtime.device import local_world_size, synchronize
from shardline.weights.tracing import whole_weights

# If the child inherited these variables, SGLang's process group would look for torchrun's store.
TORCHRUN_VARIABLE_PREFIXES = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


class ChildProcessBackend:
    """The `Backend` for `rollout.sglang_process=child`."""

    def __init__(self, arguments: dict[str, Any], mesh: Mesh, bucket_bytes: int) -> None:
        tp_size = arguments["tp_size"]
        if local_world_size() % tp_size != 0:
            raise UserError(
                "With rollout.sglang_process=child an engine cannot span nodes, so rollout.tensor_parallel "
                f"({tp_size}) must divide the number of ranks on a node ({local_world_size()})."
            )
        self._mesh = mesh
        self._bucket_bytes = bucket_bytes
        self._dtype = getattr(torch, arguments["dtype"])
        self._group, _ = dist.new_subgroups(tp_size, backend="gloo")
        self.verify_next_update = True  # whether to check that the update writes every parameter
        self._child = ChildProcess(mesh.device) if mesh.rank % tp_size == 0 else None
        arguments = {"base_gpu_id": mesh.device.index or 0} | arguments
        self.kv_cache_tokens: int = self._call_and_broadcast("start", arguments)

    def generate(self, dispatcher: Dispatcher) -> None:
        self._run_and_broadcast(lambda: self._generate_batches(dispatcher))

    def _generate_batches(self, dispatcher: Dispatcher) -> None:
        """Each batch of jobs runs to its end before the next dispatch, so no job is ever aborted."""
        if self._child is None:
            return
        jobs = dispatcher.step([]).new_jobs
        while jobs:
            outputs = self._child.call("generate", jobs)
            self._mesh.heartbeat.beat()
            jobs = dispatcher.step(outputs).new_jobs

    def load_weights(self, shards: list[Shard]) -> int:
        """Gather the weights as whole tensors, and pass them to the child one bucket at a time."""
        traffic = self._mesh.traffic
        bytes_before = traffic.bytes.get("reshard", 0)
        self._call("begin_weight_update", self.verify_next_update)
        bucket: list[tuple[str, Tensor]] = []
        bytes_in_bucket = 0
        for name, tensor in whole_weights(shards, self._mesh, self._dtype, self._bucket_bytes):
            bucket.append((name, tensor))
            bytes_in_bucket += tensor.nbytes
            if bytes_in_bucket >= self._bucket_bytes:
                self._call("load_weights", bucket)
                bucket = []
                bytes_in_bucket = 0
        self._call("load_weights", bucket)
        self._call_and_broadcast("end_weight_update", self.verify_next_update)
        self.verify_next_update = False
        return traffic.bytes.get("reshard", 0) - bytes_before

    def reset_prefix_cache(self) -> None:
        self._call_and_broadcast("reset_prefix_cache")

    def sleep(self) -> None:
        self._call_and_broadcast("sleep", all_memory_tags())

    def wake_up(self, tag: MemoryTag) -> None:
        dist.barrier(self._group)  # every rank must first have freed the memory on its GPU
        self._call_and_broadcast("wake_up", SGLANG_MEMORY_TAGS[tag])

    def close(self) -> None:
        if self._child is not None:
            self._child.close()

    def _call(self, method: str, *args: Any) -> Any:
        """Call the child on the engine's first rank, and do nothing on the others."""
        if self._child is None:
            return None
        return self._child.call(method, *args)

    def _call_and_broadcast(self, method: str, *args: Any) -> Any:
        return self._run_and_broadcast(lambda: self._call(method, *args))

    def _run_and_broadcast(self, action: Callable[[], Any]) -> Any:
        """Run `action`, and return the first rank's result or raise its error on all ranks of the engine.

        The other ranks must wait for the result, because SGLang is using their GPUs until then.
        """
        try:
            message = [action()]
        except (UserError, RuntimeError) as error:
            message = [error]
        dist.broadcast_object_list(message, group=self._group, group_src=0)
        result = message[0]
        if isinstance(result, Exception):
            raise result
        return result


class ChildProcess:
    """Starts child_main.py, and calls the methods of its `EngineServer`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._temp_dir = TemporaryDirectory(prefix="sglang-", ignore_cleanup_errors=True)
        self._connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            command = [sys.executable, "-m", "shardline.engine.sglang.child_main"]
            command += [str(descriptor), str(os.getpid()), self._temp_dir.name]
            self._process = subprocess.Popen(
                command,
                env=_child_environment(self._temp_dir.name, device),
                pass_fds=[descriptor],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # gives us one process group to kill, which Ctrl-C does not reach
            )

    def call(self, method: str, *args: Any) -> Any:
        """Return the method's result. If it fails, end the child and raise the error."""
        synchronize(self._device)
        # `ForkingPickler` passes GPU tensors as CUDA IPC handles instead of copying them.
        dumps = ForkingPickler.dumps if self._device.type == "cuda" else pickle.dumps
        try:
            self._connection.send_bytes(dumps((method, args)))
            result = self._connection.recv()
        except (EOFError, OSError):
            result = RuntimeError(f"SGLang's engine died during '{method}'. Its own messages are above.")
        if isinstance(result, Exception):
            self.close()
            raise result
        return result

    def close(self) -> None:
        """Kill the child and the schedulers that it has started. A second call does nothing."""
        if self._connection.closed:
            return
        unlink_shared_memory(self._process.pid)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._temp_dir.cleanup()


def _child_environment(temp_dir: str, device: torch.device) -> dict[str, str]:
    environment = {}
    for name, value in os.environ.items():
        from_torchrun = name.startswith(TORCHRUN_VARIABLE_PREFIXES)
        breaks_memory_saver = "expandable_segments" in value
        if not (from_torchrun or breaks_memory_saver):
            environment[name] = value
    if device.type == "cpu":
        environment["TORCH_COMPILE_DISABLE"] = "1"
        environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    return environment | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TMPDIR": temp_dir,
        "SGLANG_HOST_IP": "127.0.0.1",
        # The schedulers find each other through a file, so two engines cannot pick the same port.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{temp_dir}/store",
    }
