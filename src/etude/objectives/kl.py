"""Per-token estimators of KL(policy || reference), from the log-probs of sampled tokens."""

from collections.abc import Callable

from torch import Tensor

_MAX_DIFFERENCE = 20.0


def k1(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Returns d = log p - log p_ref for each token."""
    return logprobs - ref_logprobs


def k2(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Returns d² / 2 for each token, where d = log p - log p_ref."""
    return (logprobs - ref_logprobs).square() / 2


def k3(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Returns exp(-d) + d - 1 for each token, where d = log p - log p_ref."""
    difference = (logprobs - ref_logprobs).clamp(min=-_MAX_DIFFERENCE)
    return (-difference).expm1() + difference


KL_ESTIMATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"k1": k1, "k2": k2, "k3": k3}
