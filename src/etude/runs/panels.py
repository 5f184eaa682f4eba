"""Decides which metrics share a chart, on the web page and in curves.png."""

from collections.abc import Collection
from fnmatch import fnmatchcase

# Maps a title to metrics' names or patterns. A metric is drawn once, in the first panel that matches it.
_PANELS = {
    "Reward": ("reward/mean", "val/reward", "val/baseline"),
    "Replies that got no reward": ("reward/errors", "reply/unscored"),
    "Loss": ("loss", "val/loss"),
    "Pair accuracy": ("accuracy", "val/accuracy"),
    "Scores": ("score/*",),
    "Parts of the reward": ("reward/*",),
    "Held-out reward by source": ("val/source/*",),
    "Groups that teach, and replies cut off": ("groups/informative", "reply/cut_off"),
    "Reply length, in tokens": ("reply/length", "val/length"),
    "Entropy, in nats": ("entropy",),
    "KL from the reference": ("kl",),
    "KL from the teacher": ("teacher/kl",),
    "Curriculum level": ("tasks/level",),
    "Proposals": ("proposer/*",),
    "Turns and tool calls": ("turns", "tool*"),
    "Critic": ("value/explained_variance", "value/loss"),
    "Learning rate": ("lr",),
    "KL of an update": ("updates/kl",),
    "Gradient norm": ("grad_norm",),
    "Sampler's gap to the trainer": ("sampler/logprob_gap",),
    "Experts: rerouted tokens, and experts unused": ("experts/rerouted", "experts/unused"),
    "Load of the busiest expert, over the mean": ("experts/max_load",),
    "Where a step's time goes, in seconds": ("time/rollout", "time/reward", "time/update"),
    "Reply tokens a second": ("time/tokens_per_second",),
    "Peak GPU memory, in GB": ("memory/peak_gb",),
}


def panels(measured: Collection[str]) -> dict[str, list[str]]:
    """Maps each panel's title to its metrics, for the panels that match any of `measured`."""
    left = set(measured)
    if "reply/unscored" not in left:  # then there was never an error
        left.discard("reward/errors")
    # A policy gradient's loss says nothing of progress, and an offline algorithm samples no groups.
    left.discard("loss" if "entropy" in left else "reply/cut_off")
    found = {}
    for title, patterns in _PANELS.items():
        names = [name for pattern in patterns for name in sorted(left) if fnmatchcase(name, pattern)]
        left -= set(names)
        if names and not (patterns == ("reward/*",) and len(names) == 1):  # a single part would only repeat the reward
            found[title] = names
    return found
