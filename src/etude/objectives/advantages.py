"""How much better than its siblings each reply was."""

import statistics
from collections.abc import Sequence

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
