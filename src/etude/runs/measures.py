"""The metrics that describe a batch of episodes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from etude.types import Episode, Group, Metrics


def rewards_of(episodes: Sequence[Episode], floor: float) -> list[float]:
    """Returns the episodes' rewards, with `floor` for each that has none. Leaving those out could raise a mean."""
    return [floor if episode.reward is None else episode.reward for episode in episodes]


def training_metrics(groups: Sequence[Group], floor: float) -> Metrics:
    episodes = [episode for group in groups for episode in group.episodes]
    unscored = sum(episode.reward is None for episode in episodes)
    sizes = size_metrics(groups)
    return ({"reward/mean": fmean(rewards_of(episodes, floor))} if unscored < len(episodes) else {}) | {
        "groups/informative": fmean(group.informative for group in groups),
        "entropy": sum(episode.entropy for episode in episodes) / max(sizes["tokens/completion"], 1),
        **sizes,
        **({"reply/unscored": unscored} if unscored else {}),
        **_turn_metrics(episodes),
    }


def size_metrics(groups: Sequence[Group]) -> Metrics:
    episodes = [episode for group in groups for episode in group.episodes]
    tokens = sum(episode.action_count for episode in episodes)
    return {
        "reply/length": tokens / len(episodes),
        "reply/cut_off": fmean(episode.cut_off for episode in episodes),
        "tokens/prompt": sum(path.actions[0] for group in groups for path in group.episodes[0].trajectories[:1]),
        "tokens/completion": tokens,
    }


def solve_rates(groups: Sequence[Group], solved_at: float) -> Metrics:
    by_origin: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        if (rate := group.solve_rate(solved_at)) is not None:
            by_origin[group.task.origin].append(rate)
    return {f"solved/{origin}": fmean(rates) for origin, rates in sorted(by_origin.items())}


def validation_metrics(groups: Sequence[Group], by_part: Metrics, floor: float) -> Metrics:
    """Returns the `val/` metrics. An episode without a reward counts as `floor`. If none has one, there is no mean."""
    episodes = [episode for group in groups for episode in group.episodes]
    unscored = sum(episode.reward is None for episode in episodes)
    by_source: dict[str, list[Episode]] = defaultdict(list)
    for group in groups:
        by_source[group.task.origin] += group.episodes
    subsets = {"val/reward": [episode for own in by_source.values() for episode in own]}
    subsets |= {f"val/source/{source}": own for source, own in by_source.items() if len(by_source) > 1}
    metrics = {
        name: fmean(rewards_of(own, floor))
        for name, own in subsets.items()
        if any(episode.reward is not None for episode in own)
    }
    return metrics | {
        **{f"val/{name}": value for name, value in by_part.items()},
        "val/unscored": unscored,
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
