"""Computes the fingerprints by which a checkpoint recognises the models that its run started from.

Checkpoints store these texts, so changing how they are computed would stop older runs from resuming.
"""

import hashlib

from shardline.checkpoint import archive
from shardline.config.models import ModelSpec
from shardline.model.lora.peft_format import WEIGHTS_FILE, adapter_folder
from shardline.weights.building import model_config
from shardline.weights.loading import model_folder

SAMPLES_PER_FILE = 64
SAMPLE_BYTES = 4096


def model_fingerprint(path: str) -> str:
    """Hashes a model's config and evenly spaced samples of its weight files. The path plays no part."""
    model_config(path)  # reports a wrong path clearly, and downloads a hub model's config
    folder = model_folder(path)
    checksum = hashlib.sha256((folder / "config.json").read_bytes())
    for file in sorted(folder.glob("*.safetensors")):
        size = file.stat().st_size
        stride = max(size // SAMPLES_PER_FILE, SAMPLE_BYTES)
        with file.open("rb") as stream:
            for start in range(0, size, stride):
                stream.seek(start)
                checksum.update(stream.read(SAMPLE_BYTES))
    return checksum.hexdigest()


def role_fingerprint(spec: ModelSpec) -> str:
    """Returns the model's fingerprint, followed by whatever must stay the same about its adapter."""
    fingerprint = model_fingerprint(spec.path)
    lora = spec.adapter
    if not lora:
        return fingerprint
    if lora.path:
        return f"{fingerprint} with the adapter {archive.digest(adapter_folder(lora.path) / WEIGHTS_FILE)}"
    alpha = lora.alpha or 2.0 * lora.rank
    return f"{fingerprint} with LoRA {lora.rank} {alpha} {lora.targets} {lora.exclude}"
