"""The GPUs whose speed the plan can predict, with the figures of NVIDIA's data sheets. Imports no torch."""

import re
from typing import NamedTuple

from shardline.errors import UserError

# The plan assumes that a GPU reaches these fractions of its data sheet's rates.
MATMUL_EFFICIENCY = 650 / 989  # 650 TFLOP/s on an H100
TRANSFER_EFFICIENCY = 2.5 / 3.35  # 2.5 TB/s on an H100


class Gpu(NamedTuple):
    """The data sheet of one kind of GPU. The properties give the rates that the plan assumes."""

    name: str
    memory_gb: int
    peak_flops: float  # FLOP/s of dense bfloat16 matrix products
    bandwidth: float  # bytes/s of its memory
    link: float  # bytes/s to other GPUs, in each direction
    has_fp8: bool = True

    @property
    def matmul_rate(self) -> float:
        return MATMUL_EFFICIENCY * self.peak_flops

    @property
    def quantized_matmul_rate(self) -> float:
        """On all of these GPUs, int8 and fp8 products have twice the peak of bfloat16."""
        return 2 * self.matmul_rate

    @property
    def memory_rate(self) -> float:
        return TRANSFER_EFFICIENCY * self.bandwidth

    @property
    def link_rate(self) -> float:
        return TRANSFER_EFFICIENCY * self.link


# `identify` takes the first match, so longer names come first. Plug-in cards are listed with the speed of
# PCIe, because their NVLink bridges join only some of the cards in a node.
GPUS = (
    Gpu("H100-PCIe", memory_gb=80, peak_flops=756e12, bandwidth=2.0e12, link=64e9),
    Gpu("H100-NVL", memory_gb=93, peak_flops=835e12, bandwidth=3.9e12, link=64e9),
    Gpu("H200-NVL", memory_gb=140, peak_flops=835e12, bandwidth=4.8e12, link=64e9),
    Gpu("H100", memory_gb=80, peak_flops=989e12, bandwidth=3.35e12, link=450e9),
    Gpu("H200", memory_gb=140, peak_flops=989e12, bandwidth=4.8e12, link=450e9),
    Gpu("A100-40GB", memory_gb=40, peak_flops=312e12, bandwidth=1.555e12, link=300e9, has_fp8=False),
    Gpu("A100", memory_gb=80, peak_flops=312e12, bandwidth=2.039e12, link=300e9, has_fp8=False),
)
NAMES = sorted(gpu.name for gpu in GPUS)


def identify(name: str) -> Gpu | None:
    """Returns the GPU for a name such as the driver's "NVIDIA H100 80GB HBM3", or None if it is unknown."""
    words = set(re.findall(r"[a-z0-9]+", name.lower().replace("gh200", "h200")))
    for gpu in GPUS:
        if words.issuperset(gpu.name.lower().split("-")):
            return gpu
    return None


def named(name: str) -> Gpu:
    """Returns the GPU that `--gpu` names, and refuses an unknown name."""
    gpu = identify(name)
    if gpu is None:
        raise UserError(
            f"--gpu knows {', '.join(NAMES)}, not {name!r}. "
            "To plan the memory of any other GPU, use --device-gb."
        )
    return gpu
