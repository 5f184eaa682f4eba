"""The metrics that describe a batch of episodes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from etude.types import Episode, Group, Metrics


def training_metrics(groups: Sequence[Group]) -> Metrics:
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    sizes = size_metrics(groups)
    return ({"reward/mean": fmean(rewards)} if rewards else {}) | {
        "groups/informative": fmean(group.informative for group in groups),
        "entropy": sum(episode.entropy for episode in episodes) / sizes["tokens/completion"],
        **sizes,
        **({"reply/unscored": len(episodes) - len(rewards)} if len(rewards) < len(episodes) else {}),
        **_turn_metrics(episodes),
    }


def size_metrics(groups: Sequence[Group]) -> Metrics:
    episodes = [episode for group in groups for episode in group.episodes]
    tokens = sum(episode.action_count for episode in episodes)
    return {
        "reply/length": tokens / len(episodes),
        "reply/cut_off": fmean(episode.cut_off for episode in episodes),
        "tokens/prompt": sum(group.episodes[0].trajectories[0].actions[0] for group in groups),
        "tokens/completion": tokens,
    }


def solve_rates(groups: Sequence[Group], solved_at: float) -> Metrics:
    by_origin: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        if (rate := group.solve_rate(solved_at)) is not None:
            by_origin[group.task.origin].append(rate)
    return {f"solved/{origin}": fmean(rates) for origin, rates in sorted(by_origin.items())}


def validation_metrics(groups: Sequence[Group], by_part: Metrics) -> Metrics:
    """Returns the `val/` metrics. Episodes without a reward are left out of its means, and counted instead."""
    episodes = [episode for group in groups for episode in group.episodes]
    by_source: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        by_source[group.task.origin] += [episode.reward for episode in group.episodes if episode.reward is not None]
    rewards = [reward for source in by_source.values() for reward in source]
    metrics = {"val/reward": fmean(rewards)} if rewards else {}
    if len(by_source) > 1:
        metrics |= {
            f"val/source/{source}": fmean(source_rewards)
            for source, source_rewards in by_source.items()
            if source_rewards
        }
    return metrics | {
        **{f"val/{name}": value for name, value in by_part.items()},
        "val/unscored": len(episodes) - len(rewards),
        "val/length": fmean(episode.action_count for episode in episodes),
        "val/cut_off": fmean(episode.cut_off for episode in episodes),
        **{f"val/{name}": value for name, value in _turn_metrics(episodes).items()},
    }


def _turn_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Returns the mean counts of turns, tool calls and stop reasons per episode, with tools or an environment."""
    counts: Counter[str] = Counter()
    for episode in (episode for episode in episodes if episode.events):
        counts.update({**episode.events, f"stop/{episode.stop}": 1, "trajectories": len(episode.trajectories)})
    return {name: count / len(episodes) for name, count in sorted(counts.items())}
