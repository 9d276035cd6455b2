"""Times a weight update of SGLang from FSDP2 shards, against a full state dict and a bare all-gather.

torchrun --nproc_per_node=2 benchmarks/reshard.py [--tensor-parallel 1] [--bucket-mb 32]

On a GPU, the peak memory is the allocator's. On a CPU it is the growth of the resident memory, which needs
Linux. It is shown relative to the weights of the actor's shards and the engine, not to the whole process.
"""

import argparse
import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from shardline.config.resources import Resources
from shardline.config.schema import Config, ModelConfig, RolloutConfig
from shardline.engine.start import start_engine
from shardline.parallel.mesh import Mesh
from shardline.rendering.tokenizer import load_tokenizer
from shardline.runtime.device import synchronize
from support.models import sharded


class Method(NamedTuple):
    run: Callable[[], object]
    received_bytes: int  # by this rank, in one run


def resident(field):
    """Reads a size in bytes from this process's status file."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def extra_memory(action, device):
    """Returns by how many bytes the memory in use grows at its peak while `action` runs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would hide the growth
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    action()
    return resident("VmHWM") - before


def seconds(action, mesh):
    """Returns the time of the slowest rank."""
    synchronize(mesh.device)
    mesh.all_gather_object(None)
    start = time.perf_counter()
    action()
    synchronize(mesh.device)
    return max(mesh.all_gather_object(time.perf_counter() - start))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--bucket-mb", type=float, default=RolloutConfig().bucket_mb)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    rollout = RolloutConfig(
        engine="sglang", tensor_parallel=args.tensor_parallel, bucket_mb=args.bucket_mb, max_sequences=1
    )
    config = Config(model=ModelConfig(args.model), rollout=rollout)
    mesh = Mesh(config.parallel)
    if mesh.size == 1:
        parser.error("start it with torchrun on two ranks or more")
    actor = sharded("actor", args.model, config, mesh, Resources())
    engine = start_engine(config, mesh, load_tokenizer(args.model), Resources())
    received = engine.update_weights(actor.shards())  # the first one also plans
    engine_bytes = sum(weight.nbytes for weight in engine.backend.model.parameters())
    shard_bytes = sum(shard.tensor.nbytes for shard in actor.shards())
    weight_bytes = shard_bytes + engine_bytes

    def full_state_dict():
        state = get_model_state_dict(actor.module, options=StateDictOptions(full_state_dict=True))
        engine.backend.model.load_weights((name.removeprefix("model."), x) for name, x in state.items())

    # The all-gather receives as many bytes as the reshard does.
    part_bytes = max(mesh.all_gather_object(received)) // (mesh.size - 1)
    part = torch.ones(part_bytes, dtype=torch.uint8, device=mesh.device)
    whole = part.repeat(mesh.size)
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch renamed it
    methods = {
        "reshard": Method(lambda: engine.update_weights(actor.shards()), received),
        "full state dict": Method(full_state_dict, sum(mesh.all_gather_object(shard_bytes)) - shard_bytes),
        "one all-gather": Method(lambda: all_gather(whole, part), whole.nbytes - part.nbytes),
    }
    rounds = []
    for _ in range(args.repeats):
        rounds.append({name: seconds(method.run, mesh) for name, method in methods.items()})

    lines = [
        f"{args.model}, {mesh.size} ranks on {mesh.device.type}, engines of {args.tensor_parallel}, "
        f"{weight_bytes / 1e6:.0f} MB of weights a rank, medians of {args.repeats} alternating runs",
        f"{'':16}{'seconds':>9}{'x all-gather':>14}{'peak / before':>15}{'MB received':>13}",
    ]
    for name, method in methods.items():
        peak = max(mesh.all_gather_object(1 + extra_memory(method.run, mesh.device) / weight_bytes))
        ratio = median(times[name] / times["one all-gather"] for times in rounds)
        duration = median(times[name] for times in rounds)
        size = max(mesh.all_gather_object(method.received_bytes))
        lines.append(f"{name:16}{duration:9.3f}{ratio:14.2f}{peak:15.2f}{size / 1e6:13.0f}")
    if mesh.is_rank0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
