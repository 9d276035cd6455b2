"""This rank's device: which it is, what it holds, and its clock."""

import os
import re
import resource
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardline.errors import UserError

GPU_TYPES = {"cuda"}  # a rehearsal adds "cpu"
DEVICE_FILES, PCI_DEVICES = Path("/dev"), Path("/sys/bus/pci/devices")


def is_gpu(device: torch.device) -> bool:
    """Whether to take the GPU's branch. Code that a CPU cannot rehearse compares with "cuda" itself."""
    return device.type in GPU_TYPES


@dataclass(frozen=True)
class DeviceKind:
    """The defaults and sizes in which a GPU and a CPU differ."""

    name: str
    dtype: torch.dtype
    fast_path: bool  # fused kernels, flash attention, CUDA graphs and SGLang
    own_memory: bool  # so that offloading frees some
    logits_at_once: int  # on a CPU, few enough to stay in the cache
    pack_tokens: int  # larger packs are no faster
    pack_tokens_no_grad: int
    burst: int  # tokens that the torch engine draws between the host's looks at them
    spare_rows: int  # a decoding step with up to so many rows costs little more than reading the weights

    def compute_dtype(self, name: str) -> torch.dtype:
        return self.dtype if name == "auto" else getattr(torch, name)


GPU = DeviceKind("GPU", torch.bfloat16, True, True, 1 << 26, 16384, 32768, burst=16, spare_rows=0)
CPU = DeviceKind("CPU", torch.float32, False, False, 1 << 20, 1024, 1024, burst=1, spare_rows=4)


def kind_of(device: torch.device) -> DeviceKind:
    return GPU if is_gpu(device) else CPU


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def claim_device() -> torch.device:
    """This rank's device, made current."""
    if torch.cuda.is_available():
        if local_ranks() > (gpus := torch.cuda.device_count()):
            raise UserError(
                f"This node has {local_ranks()} ranks and {gpus} GPUs. Use --nproc_per_node={gpus}."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
        return device
    if torch.version.cuda and _was_given_gpus():
        raise UserError(
            f"{socket.gethostname()} has GPUs that torch cannot use: {_cuda_failure()}\n"
            "Check the driver with nvidia-smi. To train on the CPUs, set CUDA_VISIBLE_DEVICES to nothing."
        )
    return torch.device("cpu")


def _hides_gpus() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # the last is Slurm's


def _was_given_gpus() -> bool:
    """Slurm leaves the files of other jobs' GPUs in sight, and forbids access to them."""
    usable = any(os.access(file, os.R_OK | os.W_OK) for file in DEVICE_FILES.glob("nvidia[0-9]*"))
    return not _hides_gpus() and (usable or ("CUDA_VISIBLE_DEVICES" in os.environ and _has_gpus()))


def _has_gpus() -> bool:
    """NVIDIA's display controllers show on the PCI bus whatever the state of the driver."""
    return any(
        (card / "vendor").read_text().startswith("0x10de") and (card / "class").read_text().startswith("0x03")
        for card in PCI_DEVICES.glob("*")
    )


def _cuda_failure() -> str:
    if not torch.version.cuda:
        return "this build of torch has no CUDA."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error)
    return "CUDA finds no device."


def why_gpus_idle(device: torch.device) -> str | None:
    """For a CPU rank on a node with GPUs that nobody has hidden."""
    return _cuda_failure() if device.type == "cpu" and not _hides_gpus() and _has_gpus() else None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if is_gpu(device) else "CPU"


def backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def capacity(device: torch.device) -> int:
    """The bytes of memory that one rank may count on."""
    if is_gpu(device):
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // local_ranks()


def synchronize(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.synchronize(device)


def empty_cache(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.empty_cache()


def reset_peak_memory(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int:
    """In bytes: of tensors on a GPU, of the whole process on a CPU."""
    if is_gpu(device):
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return 1024 * int(found[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def allocator_retries(device: torch.device) -> int | None:
    """How often, so far, a GPU's allocator had to wait for the device and free its cache to find room."""
    return torch.cuda.memory_stats(device).get("num_alloc_retries", 0) if is_gpu(device) else None


def moment(device: torch.device) -> Any:
    """On a GPU an event on the current stream, so that measuring never waits for the device."""
    if not is_gpu(device):
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1e3
