"""Per-token losses, and the weights that sum them into one."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0


def ratio(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """p / p_other, bounded so that it stays finite."""
    return (logprobs - other_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def clipped_surrogate(ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """-min(r A, clamp(r, 1 - low, 1 + high) A)."""
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages)


def mismatch_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Corrects for tokens having been drawn from the sampler's rounding of the policy."""
    return ratio(old_logprobs, sampler_logprobs).clamp(max=cap).detach()


def token_mean_weights(lengths: Sequence[int]) -> list[float]:
    """The weight of each token of each reply, when every token counts the same."""
    return [1 / sum(lengths)] * len(lengths)


def reply_mean_weights(lengths: Sequence[int]) -> list[float]:
    """The same, when every reply counts the same."""
    return [1 / (len(lengths) * length) for length in lengths]


WEIGHTINGS = {"token": token_mean_weights, "reply": reply_mean_weights}
