"""What a bug report needs to say about the machine: versions, devices and settings."""

import os
import platform
import shlex
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import psutil
import torch

import shardline

GIB = 2**30
PACKAGE_PREFIXES = (
    "torch",
    "triton",
    "transformers",
    "peft",
    "numpy",
    "sglang",
    "sgl",
    "vllm",
    "flash",
    "causal",
    "nvidia-nccl",
    "nvidia-cudnn",
)
# Only these variables are listed, because any other may hold a secret.
VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_LAUNCH_BLOCKING",
    "NCCL_CUMEM_ENABLE",
    "NCCL_DEBUG",
    "NCCL_IB_DISABLE",
    "NCCL_NVLS_ENABLE",
    "NCCL_P2P_DISABLE",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)


def describe_system() -> str:
    """Returns a Markdown list."""
    commit = _first_line("git", "describe", "--always", "--dirty")
    driver = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    host_memory = psutil.virtual_memory().total / GIB
    variables = [f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ]
    lines = [
        f"Arguments: {shlex.join(sys.argv[1:]) or 'none'}",
        f"shardline {shardline.__version__}, commit {commit}",
        f"Python {platform.python_version()} on {platform.platform()}",
        f"Host: {os.cpu_count()} CPUs, {host_memory:.0f} GiB",
        *(_describe_gpus() or ["No GPU"]),
        f"NVIDIA driver: {driver}. torch is built for CUDA {torch.version.cuda or 'none'}.",
        f"Packages: {', '.join(_package_versions())}",
        f"Environment: {' '.join(variables) or 'nothing relevant is set'}",
    ]
    return "\n".join(f"- {line}" for line in lines)


def _describe_gpus() -> list[str]:
    lines = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        lines.append(f"GPU {index}: {gpu.name}, {gpu.total_memory / GIB:.0f} GiB, sm_{gpu.major}{gpu.minor}")
    return lines


def _package_versions() -> list[str]:
    versions = {f"{package.name} {package.version}" for package in distributions()}
    return sorted(version for version in versions if version.lower().startswith(PACKAGE_PREFIXES))


def _first_line(*command: str) -> str:
    try:
        output = subprocess.check_output(
            command, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL, text=True, timeout=20
        )
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return output.strip().partition("\n")[0]
