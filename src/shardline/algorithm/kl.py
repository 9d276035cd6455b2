"""Estimators of the KL divergence from sampled tokens, and the adaptive KL coefficient."""

from torch import Tensor


def estimate_kl(log_probs: Tensor, other_log_probs: Tensor, estimator: str) -> Tensor:
    """Estimates KL(p || q) per token, for tokens sampled from p. `log_probs` are those of p.

    With r = q / p, the estimators are: "k1" = -log r, "abs" = |log r|, "k2" = (log r)^2 / 2, and
    "k3" = r - 1 - log r. "k3+" has the value of k3 and the gradient of k2.
    """
    difference = log_probs - other_log_probs
    if estimator == "k1":
        return difference
    if estimator == "abs":
        return difference.abs()
    if estimator == "k2":
        return difference.square() / 2
    # The clamps are verl's. They keep one unlikely token from overflowing or dominating the estimate.
    log_ratio = (-difference).clamp(-20, 20)
    k3 = (log_ratio.expm1() - log_ratio).clamp(-10, 10)
    if estimator == "k3":
        return k3
    if estimator == "k3+":
        k2 = difference.square() / 2
        return k3.detach() + (k2 - k2.detach())
    raise ValueError(f"unknown KL estimator {estimator!r}")


def adapt_coefficient(coef: float, kl: float, target: float, samples: int, horizon: int) -> float:
    """Returns the coefficient for the next step, given that a step of `samples` responses had this `kl`.

    This is the controller of Ziegler et al. (2019). It changes the coefficient by up to about 20% for every
    `horizon` responses.
    """
    relative_error = min(max(kl / target - 1, -0.2), 0.2)
    # A very short horizon would make the coefficient negative, so a step changes it by at most 0.2 * 2.5.
    rate = min(samples / horizon, 2.5)
    return coef * (1 + relative_error * rate)
