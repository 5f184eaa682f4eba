"""Estimates of KL(policy, reference) from sampled tokens, with d = log p - log p_ref."""

from collections.abc import Callable

from torch import Tensor

_MAX_DIFFERENCE = 20.0


def k1(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """d."""
    return logprobs - ref_logprobs


def k2(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """d² / 2."""
    return (logprobs - ref_logprobs).square() / 2


def k3(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """exp(-d) + d - 1."""
    difference = (logprobs - ref_logprobs).clamp(min=-_MAX_DIFFERENCE)
    return (-difference).expm1() + difference


KL_ESTIMATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"k1": k1, "k2": k2, "k3": k3}
