"""Advantage estimators: how much better than expected each reply, or each action, was."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

_EPSILON = 1e-6


def centred(rewards: Sequence[float | None]) -> list[float]:
    """Returns each reward minus the mean.

    A missing reward gets 0 and stays out of the mean. The mean is exact, so equal rewards give exactly 0.
    """
    known = [reward for reward in rewards if reward is not None]
    mean = statistics.mean(known) if known else 0.0
    return [0.0 if reward is None else reward - mean for reward in rewards]


def normalised(rewards: Sequence[float | None]) -> list[float]:
    """Returns (reward - mean) / (sample standard deviation + 1e-6) for each reward."""
    known = [reward for reward in rewards if reward is not None]
    spread = statistics.stdev(known) if len(known) > 1 else 0.0
    return [difference / (spread + _EPSILON) for difference in centred(rewards)]


def leave_one_out(rewards: Sequence[float | None]) -> list[float]:
    """Returns each reward minus the mean of the others."""
    known = sum(reward is not None for reward in rewards)
    return [difference * known / max(1, known - 1) for difference in centred(rewards)]


def whitened(values: Tensor) -> Tensor:
    """Returns `values` shifted and scaled to mean 0 and sample standard deviation 1. Equal values give exactly 0."""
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
    """Returns generalised advantage estimates. Adding `values` to them gives the critic's targets.

    `rewards`, `values`, `ends` and the result are [time, ...]. `values[t]` is the value of the state before action t,
    and `next_value` that of the state after the last action. `ends[t]` marks an action that ended its episode. Zeros
    that pad both `rewards` and `values` change nothing.
    """
    advantages = torch.empty_like(values)
    ahead: Tensor | float = 0.0
    for time in reversed(range(len(values))):
        discount = gamma if ends is None else gamma * ends[time].logical_not()
        ahead = rewards[time] + discount * (next_value + lam * ahead) - values[time]
        advantages[time], next_value = ahead, values[time]
    return advantages


def explained_variance(values: Tensor, returns: Tensor) -> float | None:
    """Returns the share of the returns' variance that `values` explains, or None if the returns do not vary.

    It is 1 for a perfect critic, and 0 for a constant one.
    """
    variance = (returns - returns.flatten()[0]).var(correction=0).item()
    return 1 - (returns - values).var(correction=0).item() / variance if variance else None
