"""The memory settings of a run, after the plan has resolved every `auto`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    """How a run spends its memory. The defaults suit a model for which memory is ample.

    A pack is a micro-batch whose sequences are concatenated without padding. A pass runs a model over all the
    packs of a batch or a mini-batch.
    """

    # Tokens per rank in a pass with gradients. A pack holds `parallel.sequence` times as many.
    max_tokens: int = 4096
    max_tokens_no_grad: int = 4096  # the same for a pass without gradients
    recompute: bool = False  # activation checkpointing of every block, in every pack
    keep_gathered: bool = False  # Gather weights and reduce gradients once per pass, not once per pack.
    offload: bool = False  # Idle models wait in host memory.
    engine_fraction: float = 0.5  # of the device, for the engine's weights and KV cache
    # The most tokens per rank that fit when no block is recomputed, and when every block is.
    # None means that every pack fits as it is.
    fitting_tokens: tuple[int, int] | None = None

    def recomputed_share(self, tokens: int) -> float:
        """Returns the fraction of the blocks to recompute in a pack with `tokens` tokens on a rank."""
        if self.recompute:
            return 1.0
        if not self.fitting_tokens:
            return 0.0
        tokens_saving_all, tokens_recomputing_all = self.fitting_tokens
        if tokens <= tokens_saving_all:
            return 0.0
        if tokens >= tokens_recomputing_all:
            return 1.0
        # The memory per token falls linearly with the fraction, so this interpolates in 1 / tokens.
        return (1 - tokens_saving_all / tokens) / (1 - tokens_saving_all / tokens_recomputing_all)
