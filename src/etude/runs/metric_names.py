"""Lists the names that metrics have, so that a setting which misspells one is refused and not just ignored."""

from collections.abc import Collection
from difflib import get_close_matches

from etude.config.algorithm import DistillConfig, PpoConfig
from etude.config.optim import PlateauConfig
from etude.config.tree import Config
from etude.errors import UserError, did_you_mean

_BY_FAMILY = {
    "": "step loss lr grad_norm entropy kl kl_coef accuracy turns trajectories reward_changed_after",
    "reward/": "mean errors",
    "reply/": "length cut_off unscored",
    "groups/": "informative played missing",
    "baseline/": "greedy",
    "teacher/": "kl",
    "value/": "loss mean explained_variance",
    "score/": "chosen rejected",
    "updates/": "clipped kl skipped",
    "sampler/": "logprob_gap fresh_logprob_gap lag",
    "tokens/": "prompt completion",
    "time/": "step rollout reward update eval tokens_per_second",
    "memory/": "peak_gb",
    "experts/": "rerouted max_load unused balance_loss",
    "tuner/": "orthogonality rank",
    "tasks/": "level new pool rows_skipped",
    "proposer/": "new reward valid",
    "val/": "reward loss accuracy length cut_off unscored baseline turns trajectories score/chosen score/rejected",
}
_FIXED = frozenset(family + name for family, names in _BY_FAMILY.items() for name in names.split())
# These count what happens in episodes, and are absent from a step in which it never did.
_COUNTS = tuple(f"{phase}{family}/" for phase in ("", "val/") for family in ("tools", "turns", "stop"))
# These end in the name of a reward's part, a source of tasks, or a reason.
_OPEN_ENDED = ("reward/", "val/reward/", "val/source/", "solved/", "tasks/dropped/", *_COUNTS)


def is_metric_name(name: str) -> bool:
    return name in _FIXED or name.startswith(_OPEN_ENDED)


def watched_metrics(config: Config) -> dict[str, str]:
    """Maps each setting that names a metric to that metric."""
    schedule = config.optim.schedule
    of_schedule = {"optim.schedule.metric": schedule.metric} if isinstance(schedule, PlateauConfig) else {}
    return {"run.best_metric": config.run.best_metric} | of_schedule


def check_metric_names(config: Config) -> None:
    for key, metric in watched_metrics(config).items():
        if not is_metric_name(metric):
            raise UserError(f"{key}: there is no metric {metric}. {did_you_mean(metric, _FIXED)}")
        if metric.startswith(_never_measured(config)):
            raise UserError(
                f"{key}: {config.algorithm.kind}, as it is set here, does not measure {metric}. Name another."
            )


def _never_measured(config: Config) -> tuple[str, ...]:
    """Returns the beginnings of the names of training metrics that only another kind of run has."""
    algorithm = config.algorithm
    names = [] if isinstance(algorithm, PpoConfig) else ["value/"]
    if not isinstance(algorithm, DistillConfig):
        names += ["teacher/"]
    if not config.steers_rate:
        names += ["updates/kl"]
    if not config.reward:
        names += ["reward/", "groups/", "solved/"]
    if algorithm.row_format:
        names += ["reward/", "groups/", "solved/", "sampler/", "entropy"]
    if not algorithm.row_format or algorithm.kind == "sft":
        names += ["accuracy", "score/"]
    return (*names, *([] if algorithm.has_reference else ["kl"]))


def check_metrics_are_measured(config: Config, measured: Collection[str]) -> None:
    """Refuses a watched metric that this run does not measure, given the names in the lines logged so far.

    An evaluation gives all its metrics every time. A training step may lack some, so one of those is refused only if
    it looks like a misspelling of another.
    """
    # A reward may have abstained on every task so far, or have been given a new name.
    own_rewards = {f"{phase}reward/{reward.label}" for phase in ("", "val/") for reward in config.reward}
    for key, metric in watched_metrics(config).items():
        held_out = metric.startswith("val/")
        alike = [name for name in measured if name.startswith("val/") == held_out and name != "step"]
        # An evaluation in which no reply got a reward has no `val/reward`, though later ones may.
        if metric in {*measured, *own_rewards} or not alike or (metric == "val/reward" and "val/unscored" in measured):
            continue
        misspelt = metric not in _FIXED and get_close_matches(metric, alike, cutoff=0.85)
        if misspelt or (held_out and not metric.startswith(_COUNTS)):
            raise UserError(f"{key}: this run does not measure {metric}. {did_you_mean(metric, alike)}")
