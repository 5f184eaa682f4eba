"""Mean reward and pass@k, with 95% intervals. The task is the unit, since one task's samples are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any, TypedDict

from etude.runs.measures import rewards_of
from etude.types import Group, reaches

_Z = NormalDist().inv_cdf(0.975)
_T_BY_FREEDOM = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571}  # where the series in `_student_t` is too rough


class Interval(TypedDict):
    mean: float
    low: float | None
    high: float | None


def summarise(groups: Sequence[Group], start: Sequence[Group] | None, passing: float) -> dict[str, Any]:
    """Returns the scores overall and by source. `start` holds the starting model's groups for the same tasks.

    A reply without a reward does not pass, and counts as the lowest reward that either model got, or as 0 if that is
    lower.
    """
    episodes = (episode for group in (*groups, *(start or ())) for episode in group.episodes)
    floor = min([0.0, *(one.counted_reward for one in episodes if one.counted_reward is not None)])

    def of(places: Sequence[int]) -> dict[str, Any]:
        return _summary([groups[at] for at in places], start and [start[at] for at in places], passing, floor)

    sources: dict[str, list[int]] = {}
    for place, group in enumerate(groups):
        sources.setdefault(group.task.origin, []).append(place)
    return of(range(len(groups))) | {"sources": {name: of(places) for name, places in sources.items()}}


def pass_at(k: int, passed: int, samples: int) -> float:
    """Returns the chance that at least one of k samples, drawn without replacement, passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean_interval(values: Sequence[float]) -> Interval:
    """Returns the mean with Student's t interval. A single value gives no interval."""
    mean = fmean(values)
    if len(values) < 2:
        return Interval(mean=mean, low=None, high=None)
    half = _student_t(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return Interval(mean=mean, low=mean - half, high=mean + half)


def share_interval(values: Sequence[float]) -> Interval:
    """Returns a proportion with Wilson's interval, which has width even when all tasks pass or none does.

    For values between 0 and 1 it errs on the wide side.
    """
    share, pull = fmean(values), _Z**2 / len(values)
    centre, half = share + pull / 2, math.sqrt(pull * (share * (1 - share) + pull / 4))
    low, high = (centre - half) / (1 + pull), (centre + half) / (1 + pull)
    return Interval(mean=share, low=0.0 if share == 0 else low, high=1.0 if share == 1 else high)


def _summary(groups: Sequence[Group], start: Sequence[Group] | None, passing: float, floor: float) -> dict[str, Any]:
    episodes = [episode for group in groups for episode in group.episodes]
    summary: dict[str, Any] = {
        "tasks": len(groups),
        "unscored": sum(episode.reward is None for episode in episodes),
        "cut_off": fmean(episode.cut_off for episode in episodes),
    }
    now = _by_task(groups, passing, floor)
    summary |= {name: _interval(name, values) for name, values in now.items()}
    if start:
        before = _by_task(start, passing, floor)
        summary["start"] = {name: _interval(name, values) for name, values in before.items()}
        gains = {name: [new - old for new, old in zip(now[name], before[name], strict=False)] for name in now}
        summary["difference"] = {name: _gain_interval(values) if values else None for name, values in gains.items()}
    return summary


def _by_task(groups: Sequence[Group], passing: float, floor: float) -> dict[str, list[float]]:
    """Maps each measure to its value for each task. The lists are empty if no reply at all has a reward."""
    samples = len(groups[0].episodes)
    scored = [[episode.reward for episode in group.episodes if episode.reward is not None] for group in groups]
    measures = {"reward": [fmean(rewards_of(group.episodes, floor)) for group in groups]}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        measures[f"pass@{k}"] = [pass_at(k, sum(reaches(one, passing) for one in own), samples) for own in scored]
    return measures if any(scored) else {name: [] for name in measures}


def _interval(name: str, values: Sequence[float]) -> Interval | None:
    if not values:
        return None
    return share_interval(values) if name != "reward" or set(values) <= {0, 1} else mean_interval(values)


def _gain_interval(gains: Sequence[float]) -> Interval:
    """Returns the mean gain with its interval.

    Equal gains get no interval, as there is no spread to estimate. For gains in a pass rate, it is clipped to [-1, 1].
    """
    interval = mean_interval(gains)
    if interval["low"] is None or interval["high"] is None or len(set(gains)) == 1:
        return Interval(mean=interval["mean"], low=None, high=None)
    if set(gains) <= {-1, 0, 1}:
        return Interval(mean=interval["mean"], low=max(-1.0, interval["low"]), high=min(1.0, interval["high"]))
    return interval


def _student_t(freedom: int) -> float:
    """Returns the 97.5% quantile of Student's t distribution, by the Cornish-Fisher expansion."""
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _T_BY_FREEDOM.get(freedom) or _Z + sum(term / freedom**power for power, term in enumerate(terms, start=1))
