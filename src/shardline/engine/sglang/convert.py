"""Conversions between shardline's types and SGLang's, shared by both SGLang backends."""

from typing import Any

from shardline.engine.serving.dispatch import Job
from shardline.engine.serving.engine import MemoryTag

SGLANG_MEMORY_TAGS = {MemoryTag.WEIGHTS: ["weights"], MemoryTag.KV_CACHE: ["kv_cache", "cuda_graph"]}
# The logit bias that keeps a token from being sampled. SGLang accepts no infinite one.
BANNED_BIAS = -1e30


def all_memory_tags() -> list[str]:
    return SGLANG_MEMORY_TAGS[MemoryTag.WEIGHTS] + SGLANG_MEMORY_TAGS[MemoryTag.KV_CACHE]


def to_sampling_params(job: Job, has_tokenizer: bool) -> dict[str, Any]:
    """Return the arguments for SGLang's `SamplingParams`. SGLang needs a tokenizer to find stop strings."""
    sampling = job.sampling
    top_k = sampling.top_k or -1
    top_p = sampling.top_p
    if top_k == 1:
        # SGLang would treat this as greedy sampling, and leave the temperature out of the log-probs.
        # A tiny top-p selects the same token.
        top_k = 2
        top_p = 1e-9
    arguments: dict[str, Any] = {
        "sampling_seed": job.seed,
        "max_new_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_k": top_k,
        "top_p": top_p,
        "stop_token_ids": list(sampling.stop_ids),
        # This flag would turn off `stop_token_ids` too. If SGLang stops at an EOS token that is not among
        # them, the dispatcher continues the request in a new job.
        "ignore_eos": not sampling.stop_ids,
        "stop": list(sampling.stop) if sampling.stop and has_tokenizer else None,
    }
    if job.vision:
        arguments["logit_bias"] = {str(token): BANNED_BIAS for token in job.vision.banned_ids}
    return arguments


def parse_finish_reason(reason: dict[str, Any] | None) -> tuple[str | None, str | None]:
    """Split SGLang's finish reason into the `finish_reason` and the `error` of a `JobOutput`."""
    if not reason:
        return None, None
    if reason["type"] == "abort":
        return None, str(reason["message"])
    return reason["type"], None
