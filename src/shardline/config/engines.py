"""Which serving libraries can sample here, told without importing them."""

from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from shardline.config.fields import FIELDS
from shardline.config.schema import Config
from shardline.config.syntax import read_file
from shardline.text import warn_rank0

NAMES = {"sglang": "SGLang", "vllm": "vLLM"}  # in the order in which rollout.engine=auto tries them
VERSIONS = {"sglang": "1.0.1", "vllm": "0.35.0"}  # we rely on their internals


def why_missing(engine: str, gpu: bool) -> str | None:
    name, wanted = NAMES[engine], VERSIONS[engine]
    how = f"pip install {engine}=={wanted}" if gpu else f"tools/{engine}-cpu/setup.sh in a checkout"
    if not find_spec(engine):
        return f"{name} is not installed (run {how})"
    # Another SGLang can still run in a child process.
    if engine == "vllm" and (found := version(engine)).partition("+")[0] != wanted:
        return f"{name} runs inside the ranks only at version {wanted}, and {found} is installed (run {how})"
    if not (gpu or find_spec(f"{engine}_plain_cpu")):
        return f"without a GPU, {name} needs a plugin (run {how})"
    return None


def beyond_vllm(config: Config) -> str | None:
    rollout = config.rollout
    if config.algorithm.routing_replay:
        return "algorithm.routing_replay needs routes, which only SGLang and the torch engine return"
    if rollout.expert_parallel not in (1, rollout.tensor_parallel):
        return "vLLM needs rollout.expert_parallel to be 1 or to equal rollout.tensor_parallel"
    return None


def on_vllm_or_sglang(config: Config) -> Config:
    """A verl command that asks for vLLM also runs where vLLM cannot."""
    rollout = config.rollout
    why = why_missing("vllm", gpu=True) or why_missing("vllm", _has_gpu()) or beyond_vllm(config)
    if not why and (rollout.sglang or rollout.sglang_process != "same"):
        why = "there are settings for SGLang"
    if not why and _resumes_on_sglang(Path(config.output.dir)):
        why = "the run has used it so far (to change that, add rollout.engine=vllm)"
    if not why:
        return config
    warn_rank0(f"vLLM was asked for; the rollout runs on SGLang, because {why}.")
    return replace(config, rollout=replace(rollout, engine="sglang", vllm={}))


def _has_gpu() -> bool:
    import torch  # only here, as reading a config is quick without it

    return torch.cuda.is_available()


def _resumes_on_sglang(run: Path) -> bool:
    if not (any(run.glob("checkpoints/step-*")) and (run / "config.yaml").is_file()):
        return False
    return ("rollout.engine", "sglang") in (setting[:2] for setting in read_file(run / "config.yaml", FIELDS))
