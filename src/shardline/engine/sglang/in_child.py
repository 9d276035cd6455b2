"""SGLang's public `Engine`, owned by an engine's first rank.

`Engine` replaces signal handlers, reseeds generators, imports the main script again and kills every
child of its process. So it lives in a host process of its own (host.py), behind a socket pair.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.engine.serving.dispatch import Dispatch
from shardline.engine.serving.engine import CACHE, WEIGHTS
from shardline.engine.sglang.jobs import TAGS
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard
from shardline.runtime.device import local_ranks, synchronize
from shardline.weights.tracing import whole_weights

# With these, the engine's own process group would look for torchrun's store.
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


class InChild:
    def __init__(self, arguments: dict[str, Any], mesh: Mesh, bucket_bytes: int) -> None:
        size = arguments["tp_size"]
        if local_ranks() % size:
            raise UserError(
                f"With rollout.sglang_process=child an engine stays in a node, so rollout.tensor_parallel "
                f"({size}) must divide the ranks of a node ({local_ranks()})."
            )
        self.mesh, self.bucket_bytes, self.dtype = mesh, bucket_bytes, getattr(torch, arguments["dtype"])
        self.group, _ = dist.new_subgroups(size, backend="gloo")
        self.host: subprocess.Popen[bytes] | None = None
        self.proven = False
        if mesh.rank % size == 0:
            self.folder = tempfile.TemporaryDirectory(prefix="sglang-", ignore_cleanup_errors=True)
            self.pipe, theirs = Pipe()
            module = [sys.executable, "-m", "shardline.engine.sglang.host"]
            with theirs:
                self.host = subprocess.Popen(
                    [*module, str(theirs.fileno()), str(os.getpid()), self.folder.name],
                    env=host_environment(self.folder.name, mesh.device),
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # one process group to end, and out of the reach of Ctrl-C
                )
        self.cache_tokens = self._together("start", {"base_gpu_id": mesh.device.index or 0} | arguments)

    def serve(self, dispatch: Dispatch) -> None:
        """The feed is polled only between batches of jobs, so there is never one to abort."""

        def lead() -> None:
            outputs: list[Any] = []
            while self.host and (jobs := dispatch(outputs)[0]):
                outputs = self._call("generate", jobs)
                self.mesh.heartbeat.beat()

        self._shared(lead)

    def load(self, shards: list[Shard]) -> int:
        before = self.mesh.traffic.bytes.get("reshard", 0)
        self._call("begin", not self.proven)
        bucket: list[tuple[str, Tensor]] = []
        size = 0
        for name, tensor in whole_weights(shards, self.mesh, self.dtype, self.bucket_bytes):
            bucket.append((name, tensor))
            size += tensor.nbytes
            if size >= self.bucket_bytes:
                self._call("load", bucket)
                bucket, size = [], 0
        self._call("load", bucket)
        self._together("end", not self.proven)
        self.proven = True
        return self.mesh.traffic.bytes.get("reshard", 0) - before

    def forget_prefixes(self) -> None:
        self._together("flush")

    def release(self) -> None:
        self._together("release", TAGS[WEIGHTS] + TAGS[CACHE])

    def resume(self, part: str) -> None:
        dist.barrier(self.group)  # every rank has made room on its GPU
        self._together("resume", TAGS[part])

    def close(self) -> None:
        if self.host:
            with suppress(ProcessLookupError):
                os.killpg(self.host.pid, signal.SIGKILL)
            self.host.wait()
            self.host = None
            self.pipe.close()
            self.folder.cleanup()

    def _together(self, method: str, *args: Any) -> Any:
        return self._shared(lambda: self._call(method, *args))

    def _shared(self, action: Callable[[], Any]) -> Any:
        """The other ranks wait for the result: until then the engine is using their GPUs."""
        try:
            result = [action()]
        except (UserError, RuntimeError) as error:
            result = [error]
        dist.broadcast_object_list(result, group=self.group, group_src=0)
        if isinstance(result[0], Exception):
            raise result[0]
        return result[0]

    def _call(self, method: str, *args: Any) -> Any:
        if not self.host:
            return None
        synchronize(self.mesh.device)
        dumps = ForkingPickler.dumps if self.mesh.device.type == "cuda" else pickle.dumps  # by CUDA IPC
        try:
            self.pipe.send_bytes(dumps((method, args)))
            result = self.pipe.recv()
        except (EOFError, OSError):
            result = RuntimeError(
                f"SGLang's engine died (noticed in '{method}'). Any message of its own is above."
            )
        if isinstance(result, Exception):
            self.close()
            raise result
        return result


def host_environment(folder: str, device: torch.device) -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(LAUNCHER_VARIABLES) and "expandable_segments" not in value
    }
    if device.type == "cpu":
        environment |= {"TORCH_COMPILE_DISABLE": "1", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    return environment | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TMPDIR": folder,
        "SGLANG_HOST_IP": "127.0.0.1",
        # The workers meet in a file, so no two engines can pick the same port.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
    }
