"""Decides what an episode counts as when its reward or its environment failed, so that failing never pays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from etude.rewards.calls import Verdict
from etude.types import Episode, Group, Metrics


def with_failure_rewards(
    episodes: Sequence[Episode], verdicts: Sequence[Mapping[str, Verdict]], weights: Mapping[str, float]
) -> list[Episode]:
    """Gives each failed episode the batch's worst reward, or less if its other rewards gave it a larger penalty."""
    totals = [episode.reward for episode in episodes if episode.reward is not None]
    if not totals:  # There is nothing to compare a failure with.
        return list(episodes)
    parts = [
        {name: weights[name] * one.score for name, one in row.items() if one.score is not None} for row in verdicts
    ]
    worst_parts = {name: _worst([own[name] for own in parts if name in own]) for name in weights}
    worst_total = _worst(totals)

    def charged(episode: Episode, row: Mapping[str, Verdict], own: Mapping[str, float]) -> Episode:
        total = sum(own.values()) + sum(worst_parts[name] for name, one in row.items() if one.error is not None)
        return (
            replace(episode, failure_reward=min(worst_total, total))
            if episode.failed and episode.trajectories
            else episode
        )

    return [charged(*each) for each in zip(episodes, verdicts, parts, strict=True)]


def part_metrics(groups: Sequence[Group], weights: Mapping[str, float]) -> Metrics:
    """Returns the mean of each reward and of each detail. A failed episode that lacks one counts as the worst."""
    episodes = [episode for group in groups for episode in group.episodes]
    metrics = {}
    for part in dict.fromkeys(part for episode in episodes for part in episode.scores):
        scores = [episode.scores[part] for episode in episodes if part in episode.scores]
        sign = -1 if weights.get(part, 1) < 0 else 1
        failures = sum(episode.failed and part not in episode.scores for episode in episodes)
        metrics[f"reward/{part}"] = fmean(scores + [sign * _worst([sign * score for score in scores])] * failures)
    return metrics


def _worst(scores: Sequence[float]) -> float:
    """Returns the lowest score. If all are equal it is at most 0, since they may all be full marks."""
    return min(scores) if len(set(scores)) > 1 else min([0.0, *scores])
