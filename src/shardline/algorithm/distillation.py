"""The distillation loss of `teacher.top_k`.

Without that setting, the teacher acts through the advantages instead: see `advantages.with_teacher`.
"""

from torch import Tensor


def top_k_forward_kl(
    log_probs: Tensor,
    teacher_log_probs: Tensor,
    min_log_prob: float | None = None,
    clamp: float | None = None,
) -> Tensor:
    """Returns KL(teacher || actor) at each token, summed over the teacher's k most likely ids only.

    Both tensors are [tokens, k], and hold the log-probs of those ids. They are not renormalized, so the
    sum can be negative, and then counts as 0. `min_log_prob` bounds all log-probs from below, and `clamp`
    bounds the result from above.
    """
    if min_log_prob is not None:
        log_probs = log_probs.clamp(min=min_log_prob)
        teacher_log_probs = teacher_log_probs.clamp(min=min_log_prob)
    kl = (teacher_log_probs.exp() * (teacher_log_probs - log_probs)).sum(-1)
    return kl.clamp(min=0, max=clamp)
