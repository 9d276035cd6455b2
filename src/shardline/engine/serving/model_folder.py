"""The folder that an engine is given as its model path.

The folder holds a `config.json` and sometimes a tokenizer or a processor, but no weights. vLLM's compile
cache and SGLang's autotuning cache are both keyed by the model path, so the same files must have the same
path at every start and on every rank. The folder is therefore named after a hash of its files:

    ~/.cache/shardline/engine-configs/5f1d0c9a7be24e31/config.json
"""

import hashlib
import json
import logging
import os
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin

log = logging.getLogger(__name__)


class ModelFolder:
    """Writes a model config, and optionally a tokenizer or a processor, to the folder at `path`."""

    def __init__(
        self, config: dict[str, Any], tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None
    ) -> None:
        self._staging = TemporaryDirectory(prefix="engine-model-")
        self.path = Path(self._staging.name)
        (self.path / "config.json").write_text(json.dumps(config))
        if tokenizer is not None:
            tokenizer.save_pretrained(self.path)
        try:
            self.path = _copy_to_cache(self.path)
        except (OSError, RuntimeError) as error:  # `Path.home` raises the latter
            log.warning(
                f"The engine cannot reuse its compiled kernels in later runs, because the cache folder is "
                f"not writable ({error}). Set XDG_CACHE_HOME to a writable folder."
            )
        else:
            self._staging.cleanup()

    def close(self) -> None:
        """Remove the folder if it is a temporary one. A folder in the cache stays for the next run."""
        self._staging.cleanup()


def _copy_to_cache(source: Path) -> Path:
    """Copy the files of `source` to the cache folder that is named after them, and return that folder."""
    paths = sorted(path for path in source.rglob("*") if path.is_file())
    files = {path.relative_to(source): path.read_bytes() for path in paths}
    digest = hashlib.sha256()
    for name, content in files.items():
        digest.update(f"{name}\0{len(content)}\0".encode())
        digest.update(content)

    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache_home.absolute() / "shardline" / "engine-configs" / digest.hexdigest()[:16]
    for name, content in files.items():
        _write_unless_present(folder / name, content)
    return folder


def _write_unless_present(path: Path, content: bytes) -> None:
    """Write a file atomically, since other ranks and jobs may be writing or reading the same one."""
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
