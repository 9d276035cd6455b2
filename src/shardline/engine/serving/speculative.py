"""Refuses the speculative decoding of SGLang and vLLM.

Both libraries verify draft tokens with a sampler of their own, whatever proposed the tokens. That sampler
breaks the rules that all engines share (see "What a sample is" in docs/rollout.md):

- A token's random number must depend only on the seed and the token's position. In SGLang it would depend on
  where the draft starts, and on the token's place in it. SGLang builds its n-gram drafts from all of an
  engine's requests, so a sample would depend on its batch.
- Log-probs must be taken before top-k and top-p. vLLM's rejection sampler bypasses `patch_sampler` (in
  engine/vllm/sampler.py), and so takes them afterward.

A draft model would also keep random weights: engines load none at the start, and receive only the actor's.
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
    "vllm": "With it, vLLM would report log-probs after top-k and top-p, unlike the trainer.",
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
