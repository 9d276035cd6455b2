"""Makes one side of a job the default process group, for the length of a run.

FSDP2's device meshes, the checkpoints, SGLang and vLLM all take the default group for the whole job, and
need all of its ranks to create a group. With the side as the default, none of them has to know of the other
side. With 2 training ranks and 2 sampling ranks:

    RANK               0   1   2   3
    dist.get_rank()    0   1   0   1
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from shardline.compat import private_api
from shardline.runtime.device import backend, local_world_size
from shardline.runtime.supervisor import COLLECTIVE_TIMEOUT

# torch names groups by a counter, which must agree on all ranks that create one together. During a run, the
# sides may reuse each other's names, because each has its own store prefix. They create different numbers of
# groups, so after the run all ranks set the counter this far beyond its value at the start.
GROUP_NAMES_PER_SIDE = 1_000_000


@contextmanager
def as_default_group(side: range, store: dist.Store, device: torch.device) -> Iterator[None]:
    """Joins the ranks of `side`. The job's own default group stays usable, and is restored at the end."""
    job_group = dist.group.WORLD
    job_rank = dist.get_rank()
    next_group_name = private_api.next_group_name()
    exception_hook = sys.excepthook
    try:
        dist.group.WORLD = None  # torch refuses to initialize while it has a default group.
        dist.init_process_group(
            backend(device),
            store=store,
            rank=side.index(job_rank),
            world_size=len(side),
            timeout=COLLECTIVE_TIMEOUT,
        )
        # Tracebacks and warnings must keep naming the rank in the job.
        sys.excepthook = exception_hook
        private_api.label_log_lines(job_rank)
        private_api.forget_device_meshes()
        yield
    finally:
        dist.group.WORLD = job_group
        private_api.set_next_group_name(next_group_name + GROUP_NAMES_PER_SIDE)
        private_api.forget_device_meshes()


@contextmanager
def launcher_variables(side: range) -> Iterator[None]:
    """Sets torchrun's variables as if `side` were the whole job. SGLang and vLLM read them as they start.

    `LOCAL_RANK` is left as it is, because it names the rank's GPU.
    """
    job_rank = side.start + dist.get_rank()
    node_start = job_rank - int(os.environ.get("LOCAL_RANK", "0"))
    ranks_on_node = [rank for rank in range(node_start, node_start + local_world_size()) if rank in side]
    variables = {
        "RANK": dist.get_rank(),
        "WORLD_SIZE": len(side),
        "LOCAL_WORLD_SIZE": max(1, len(ranks_on_node)),  # Another launcher than torchrun may not set it.
    }
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
