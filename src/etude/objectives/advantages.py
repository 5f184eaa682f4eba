"""How much better than expected each reply, or each action, was."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

_EPSILON = 1e-6


def centred(rewards: Sequence[float | None]) -> list[float]:
    """R - mean. A missing reward gets 0 and stays out of the mean, which is exact: equal rewards give exactly 0."""
    known = [reward for reward in rewards if reward is not None]
    mean = statistics.mean(known) if known else 0.0
    return [0.0 if reward is None else reward - mean for reward in rewards]


def normalised(rewards: Sequence[float | None]) -> list[float]:
    """(R - mean) / (sample standard deviation + 1e-6)."""
    known = [reward for reward in rewards if reward is not None]
    spread = statistics.stdev(known) if len(known) > 1 else 0.0
    return [difference / (spread + _EPSILON) for difference in centred(rewards)]


def leave_one_out(rewards: Sequence[float | None]) -> list[float]:
    """R - the mean of the others."""
    known = sum(reward is not None for reward in rewards)
    return [difference * known / max(1, known - 1) for difference in centred(rewards)]


def whitened(values: Tensor) -> Tensor:
    """With mean 0 and sample deviation 1. Equal values give exactly 0."""
    shifted = values - values.flatten()[0]
    spread = shifted.std() if values.numel() > 1 else 0.0
    return (shifted - shifted.mean()) / (spread + _EPSILON)


def gae(
    rewards: Tensor,
    values: Tensor,
    gamma: float,
    lam: float,
    *,
    ends: Tensor | None = None,
    next_value: Tensor | float = 0.0,
) -> Tensor:
    """Generalised advantage estimates, with time along the first axis. Adding `values` gives the critic's targets.

    `values[t]` is of the state before action t, and `next_value` of the state after the last action. `ends[t]` marks
    an action that ended its episode. Zeros that pad both `rewards` and `values` change nothing.
    """
    advantages = torch.empty_like(values)
    ahead: Tensor | float = 0.0
    for time in reversed(range(len(values))):
        discount = gamma if ends is None else gamma * ends[time].logical_not()
        ahead = rewards[time] + discount * (next_value + lam * ahead) - values[time]
        advantages[time], next_value = ahead, values[time]
    return advantages


def explained_variance(values: Tensor, returns: Tensor) -> float | None:
    """1 for a perfect critic, and 0 for a constant one. None where the returns do not vary."""
    variance = (returns - returns.flatten()[0]).var(correction=0).item()
    return 1 - (returns - values).var(correction=0).item() / variance if variance else None
