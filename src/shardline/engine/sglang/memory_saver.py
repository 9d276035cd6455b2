"""Sets up torch_memory_saver, with which SGLang frees its weights and KV cache while it sleeps."""

import os

from shardline.engine.serving.isolation import keep_alive_forever
from shardline.errors import UserError

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def install_memory_saver() -> None:
    """Hook the memory saver into this process. This must happen before SGLang allocates anything.

    SGLang's launcher hooks it into a new process with `LD_PRELOAD`. The rank is already running, so here
    the saver is registered as a torch allocator instead.
    """
    for variable in ALLOCATOR_VARIABLES:
        if "expandable_segments:True" in os.environ.get(variable, "").replace(" ", ""):
            raise UserError(
                "SGLang cannot free its memory while torch uses expandable_segments. "
                f"Remove that option from {variable}, or set rollout.sglang_process=child."
            )
    from torch_memory_saver import torch_memory_saver

    if "torch_memory_saver" not in os.environ.get("LD_PRELOAD", ""):
        torch_memory_saver.hook_mode = "torch"
    # The saver's allocator calls exit(1) if a block is freed outside one of its regions. Python's shutdown
    # would do just that by destroying the saver's memory pools, and a successful run would report failure.
    keep_alive_forever(torch_memory_saver)
