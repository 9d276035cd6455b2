"""This rank's device: choosing it, and measuring its memory and time, alike for GPUs and CPUs."""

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

GPU_TYPES = {"cuda"}  # Tests add "cpu" to rehearse the GPU's code paths on a CPU.
DEVICE_FILES = Path("/dev")
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_PCI_VENDOR = "0x10de"
_DISPLAY_CONTROLLER_PCI_CLASS = "0x03"


def is_gpu(device: torch.device) -> bool:
    """Returns whether to take the GPU's code path.

    Code that cannot be rehearsed on a CPU compares `device.type` with "cuda" instead.
    """
    return device.type in GPU_TYPES


@dataclass(frozen=True)
class DeviceKind:
    """The defaults and sizes that differ between a GPU and a CPU."""

    name: str
    dtype: torch.dtype  # the default dtype to compute in
    fast_path: bool  # whether to use fused kernels, flash attention, CUDA graphs and SGLang
    has_own_memory: bool  # whether the memory is separate from the host's, so that offloading frees some
    logits_per_chunk: int  # the logits to compute in one chunk; on a CPU, few enough to stay in the cache
    max_kept_logits: int  # the logits of a pack that the backward pass reuses; it computes the others again
    pack_tokens: int  # the size above which packs train no faster
    pack_tokens_no_grad: int  # the same for passes without gradients
    burst: int  # the tokens that the torch engine samples before the host reads them
    # Up to this many rows, a decoding step costs little more than reading the weights. Speculative decoding
    # fills the unused ones with draft tokens, and 0 turns it off.
    max_speculative_rows: int

    def compute_dtype(self, name: str) -> torch.dtype:
        """Returns the dtype that a setting names, such as "bfloat16" or "auto"."""
        return self.dtype if name == "auto" else getattr(torch, name)


GPU = DeviceKind(
    name="GPU",
    dtype=torch.bfloat16,
    fast_path=True,
    has_own_memory=True,
    logits_per_chunk=1 << 26,
    max_kept_logits=0,
    pack_tokens=16384,
    pack_tokens_no_grad=32768,
    burst=16,
    max_speculative_rows=0,
)
CPU = DeviceKind(
    name="CPU",
    dtype=torch.float32,
    fast_path=False,
    has_own_memory=False,
    logits_per_chunk=1 << 20,
    max_kept_logits=1 << 26,
    pack_tokens=1024,
    pack_tokens_no_grad=1024,
    burst=1,
    max_speculative_rows=4,
)


def kind_of(device: torch.device) -> DeviceKind:
    return GPU if is_gpu(device) else CPU


def local_world_size() -> int:
    """Returns the number of ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def claim_device() -> torch.device:
    """Returns this rank's device, and makes it the current one.

    Raises:
        UserError: The node has fewer GPUs than ranks, or the job was given GPUs that do not work.
    """
    if torch.cuda.is_available():
        num_gpus = torch.cuda.device_count()
        if local_world_size() > num_gpus:
            raise UserError(
                f"This node has {local_world_size()} ranks and {num_gpus} GPUs. "
                f"Use --nproc_per_node={num_gpus}."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
        return device
    if torch.version.cuda and _was_given_gpus():
        raise UserError(
            f"{socket.gethostname()} has GPUs that torch cannot use: {_why_cuda_fails()}\n"
            "Check the driver with nvidia-smi. To train on the CPUs, set CUDA_VISIBLE_DEVICES to an empty "
            "string."
        )
    return torch.device("cpu")


def _gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # Slurm sets the last one.


def _was_given_gpus() -> bool:
    if _gpus_are_hidden():
        return False
    # Slurm leaves the device files of other jobs' GPUs visible, but forbids access to them.
    if any(os.access(file, os.R_OK | os.W_OK) for file in DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    return "CUDA_VISIBLE_DEVICES" in os.environ and _node_has_gpus()


def _node_has_gpus() -> bool:
    """Looks at the PCI bus, where a GPU shows up whatever the state of its driver."""
    for card in PCI_DEVICES.glob("*"):
        is_nvidia = (card / "vendor").read_text().startswith(_NVIDIA_PCI_VENDOR)
        if is_nvidia and (card / "class").read_text().startswith(_DISPLAY_CONTROLLER_PCI_CLASS):
            return True
    return False


def _why_cuda_fails() -> str:
    if not torch.version.cuda:
        return "this build of torch has no CUDA."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error)
    return "CUDA finds no device."


def why_gpus_idle(device: torch.device) -> str | None:
    """Explains why this rank is on a CPU although its node has GPUs that nobody has hidden, if that is so."""
    if device.type == "cpu" and not _gpus_are_hidden() and _node_has_gpus():
        return _why_cuda_fails()
    return None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if is_gpu(device) else "CPU"


def backend(device: torch.device) -> str:
    """Returns the `backend` argument for a process group."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def capacity(device: torch.device) -> int:
    """Returns the bytes of memory that one rank can use. CPU ranks get equal shares of the node's memory."""
    if is_gpu(device):
        return torch.cuda.get_device_properties(device).total_memory
    node_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return node_bytes // local_world_size()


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
            Path("/proc/self/clear_refs").write_text("5")  # Linux resets the peak resident set size.


def peak_memory(device: torch.device) -> int:
    """Returns the peak bytes of all tensors on a GPU, or of the whole process on a CPU."""
    if is_gpu(device):
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        match = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        if match:
            return 1024 * int(match[1])
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def allocator_retries(device: torch.device) -> int | None:
    """Returns how often the GPU's allocator has had to wait for the device and free its cache.

    On a CPU, returns None.
    """
    if not is_gpu(device):
        return None
    return torch.cuda.memory_stats(device).get("num_alloc_retries", 0)


def moment(device: torch.device) -> Any:
    """Returns a timestamp for `seconds_between`.

    On a GPU, it is an event on the current stream, so taking it never waits for the device.
    """
    if not is_gpu(device):
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(start: Any, end: Any) -> float:
    """Returns the time between two results of `moment`. A GPU must have reached both."""
    if isinstance(start, float):
        return end - start
    return start.elapsed_time(end) / 1e3
