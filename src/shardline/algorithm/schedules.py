"""Settings that change over a run. Steps are counted from 1, and `steps` is the length of the run."""

import math


def lr_factor(step: int, steps: int, schedule: str, warmup: int, floor: float) -> float:
    """Returns the factor on the peak learning rate.

    It rises to 1 over `warmup` steps, and then decays so that it would reach `floor` after the last step.
    `schedule` is the shape of the decay: "constant", "linear" or "cosine".
    """
    if step <= warmup:
        return step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return floor + (1 - floor) * decay[schedule]


def clip_range(step: int, steps: int, low: float, high: float, final: float | None) -> tuple[float, float]:
    """Returns PPO's clip range. `low` moves linearly to `final`, and `high` stays in proportion to it."""
    if final is None:
        return low, high
    current_low = low + (final - low) * (step - 1) / max(steps - 1, 1)
    current_high = high * current_low / low if low else high
    return current_low, current_high
