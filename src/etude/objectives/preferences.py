"""Losses on judged replies. A gap is the chosen reply's score less the rejected one's."""

import torch
from torch import Tensor
from torch.nn import functional

_BELOW_CERTAIN = -1e-7


def bradley_terry(gaps: Tensor, smoothing: float = 0.0) -> Tensor:
    """-(1 - e) log sigmoid(gap) - e log sigmoid(-gap)."""
    return -(1 - smoothing) * functional.logsigmoid(gaps) - smoothing * functional.logsigmoid(-gaps)


def ipo(gaps: Tensor, beta: float) -> Tensor:
    """(gap - 1 / (2 beta))²."""
    return (gaps - 1 / (2 * beta)).square()


def log_odds(logprobs: Tensor) -> Tensor:
    """log(p / (1 - p)), which stays finite at p = 1."""
    return logprobs - logprobs.clamp(max=_BELOW_CERTAIN).expm1().neg().log()


def kto(scores: Tensor, good: Tensor, baseline: float) -> Tensor:
    """1 - sigmoid(score - baseline) for a good reply, and 1 - sigmoid(baseline - score) for a bad one."""
    return torch.sigmoid(torch.where(good, baseline - scores, scores - baseline))
