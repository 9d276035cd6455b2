"""Refuses the speculative decoding of SGLang and vLLM.

Both libraries verify draft tokens with a sampler of their own, whatever proposed the tokens. That sampler
breaks the rules that all engines share (see "What a sample is" in docs/rollout.md):

- SGLang draws its random numbers by where a step starts and by a token's place in the draft, not by the
  token's position. Its n-gram drafts come from all of an engine's requests, so a sample depends on its batch.
- vLLM's rejection sampler bypasses `patch_sampler`, and so reports log-probs after top-k and top-p.

A draft model would also stay random: the engines start without weights, and an update fills only the actor.
"""

from collections.abc import Mapping
from typing import Any

from shardline.errors import UserError

# The engine arguments that turn speculative decoding on. The other arguments for it only tune it.
SPECULATIVE_ARGUMENTS = {
    "sglang": ("speculative_algorithm",),
    "vllm": ("speculative_config", "spec_method", "spec_model", "spec_tokens"),
}
WHY_REFUSED = {
    "sglang": "With it, a sample would depend on the rest of its batch, and not only on its seed.",
    "vllm": "With it, vLLM would report log-probs after top-k and top-p, which the trainer's are not.",
}


def refuse_speculative_arguments(engine: str, arguments: Mapping[str, Any]) -> None:
    """Raise if `arguments`, which are `rollout.sglang` or `rollout.vllm`, turn speculative decoding on."""
    for name in SPECULATIVE_ARGUMENTS[engine]:
        if arguments.get(name) is not None:
            raise UserError(
                f"rollout.{engine}.{name}={arguments[name]} would turn on the engine's speculative decoding, "
                f"which is not supported. {WHY_REFUSED[engine]} Weight updates also leave out a draft "
                "model. Remove the setting."
            )
