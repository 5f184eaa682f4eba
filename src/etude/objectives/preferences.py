"""Preference losses. A gap is the chosen reply's score minus the rejected reply's."""

import torch
from torch import Tensor
from torch.nn import functional

_BELOW_CERTAIN = -1e-7


def bradley_terry(gaps: Tensor, smoothing: float = 0.0) -> Tensor:
    """Returns -(1 - e) log sigmoid(gap) - e log sigmoid(-gap) for each pair, where e is `smoothing`."""
    return -(1 - smoothing) * functional.logsigmoid(gaps) - smoothing * functional.logsigmoid(-gaps)


def ipo(gaps: Tensor, beta: float) -> Tensor:
    """Returns the IPO loss, (gap - 1 / (2 beta))², for each pair."""
    return (gaps - 1 / (2 * beta)).square()


def log_odds(logprobs: Tensor) -> Tensor:
    """Returns log(p / (1 - p)), clamped so that it stays finite at p = 1."""
    return logprobs - logprobs.clamp(max=_BELOW_CERTAIN).expm1().neg().log()


def kto(scores: Tensor, good: Tensor, baseline: float) -> Tensor:
    """Returns 1 - sigmoid(score - baseline) for each good reply, and 1 - sigmoid(baseline - score) for a bad one."""
    return torch.sigmoid(torch.where(good, baseline - scores, scores - baseline))
