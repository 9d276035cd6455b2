"""Tells whether SGLang and vLLM can run here, without importing them, which would take many seconds.

A reason is returned as a clause without a full stop, so that callers can put it into their own messages.
"""

from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from shardline.config.fields import FIELDS
from shardline.config.schema import Config
from shardline.config.syntax import read_file
from shardline.text import warn_rank0

# The libraries' display names, in the order in which `rollout.engine=auto` tries them.
NAMES = {"sglang": "SGLang", "vllm": "vLLM"}
# The versions whose internals the in-process engines rely on.
VERSIONS = {"sglang": "1.0.1", "vllm": "0.35.0"}


def why_missing(engine: str, gpu: bool) -> str | None:
    """Return why the installation of `engine` is unusable on a GPU or on a CPU, or None if it is usable."""
    name = NAMES[engine]
    required_version = VERSIONS[engine]
    if gpu:
        remedy = f"run pip install {engine}=={required_version}"
    else:
        remedy = f"run tools/{engine}-cpu/setup.sh in a checkout"

    if not find_spec(engine):
        return f"{name} is not installed ({remedy})"
    if engine == "vllm":  # other versions of SGLang can still run in a child process
        installed_version = version(engine)
        if installed_version.partition("+")[0] != required_version:
            return (
                f"{name} runs inside the ranks only at version {required_version}, "
                f"and {installed_version} is installed ({remedy})"
            )
    if not gpu and not find_spec(f"{engine}_plain_cpu"):
        return f"without a GPU, {name} needs a plugin ({remedy})"
    return None


def why_vllm_cannot_run(config: Config) -> str | None:
    """Return why vLLM cannot do what `config` asks for, or None if it can."""
    rollout = config.rollout
    if config.algorithm.routing_replay:
        return "algorithm.routing_replay needs routed experts, which only SGLang and the torch engine return"
    if rollout.expert_parallel not in (1, rollout.tensor_parallel):
        return "vLLM needs rollout.expert_parallel to be 1 or to equal rollout.tensor_parallel"
    return None


def fall_back_to_sglang(config: Config) -> Config:
    """Switch a verl command that asks for vLLM over to SGLang, with a warning, where vLLM cannot run it."""
    reason = _why_prefer_sglang(config)
    if reason is None:
        return config
    warn_rank0(f"vLLM was asked for; the rollout runs on SGLang, because {reason}.")
    return replace(config, rollout=replace(config.rollout, engine="sglang", vllm={}))


def _why_prefer_sglang(config: Config) -> str | None:
    # The first check avoids importing torch where vLLM is not installed at all.
    reason = (
        why_missing("vllm", gpu=True) or why_missing("vllm", gpu=_has_gpu()) or why_vllm_cannot_run(config)
    )
    if reason:
        return reason
    if config.rollout.sglang or config.rollout.sglang_process != "same":
        return "there are settings for SGLang"
    if _resumes_a_run_on_sglang(Path(config.output.dir)):
        return "the run has used it so far (to change that, add rollout.engine=vllm)"
    return None


def _has_gpu() -> bool:
    import torch  # imported here, because reading a config is much faster without it

    return torch.cuda.is_available()


def _resumes_a_run_on_sglang(run_folder: Path) -> bool:
    saved_config = run_folder / "config.yaml"
    has_checkpoint = any(run_folder.glob("checkpoints/step-*"))
    if not (has_checkpoint and saved_config.is_file()):
        return False
    return any(
        key == "rollout.engine" and value == "sglang" for key, value, *_ in read_file(saved_config, FIELDS)
    )
