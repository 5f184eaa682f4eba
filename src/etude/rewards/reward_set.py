"""Runs all of a run's rewards on a batch of samples, and adds up their scores."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from etude.config.built_in import BUILT_IN
from etude.config.reward import RewardConfig
from etude.errors import UserError
from etude.rewards.calls import Call, Failure, Outcome, Progress, RewardSpec, Runner, Sample, Style, Verdict
from etude.rewards.loading import declared_type
from etude.rewards.local import LocalRunner
from etude.rewards.pool import WorkerPool
from etude.system.secrets import scrubbed
from etude.system.seeds import derive_seed

log = logging.getLogger("etude")

RESERVED_NAMES = ("mean", "errors")
"""A reward cannot have one of these names, because `reward/mean` and `reward/errors` are metrics already."""
_ANSWER_CHECKERS = ("math", "exact", "choice")
_TIMEOUT, _TIMEOUT_PER_FURTHER_REPLY, _ASYNC_TIMEOUT = 30.0, 1.0, 300.0


class RewardSet:
    def __init__(self, rewards: Sequence[RewardConfig], seed: int) -> None:
        self.configs = _by_unique_name(rewards)
        self.weights = {name: config.weight for name, config in self.configs.items()}
        here = [_spec(name, config) for name, config in self.configs.items() if config.in_process]
        apart = [_spec(name, config) for name, config in self.configs.items() if not config.in_process]
        self._runners: list[Runner] = [LocalRunner(here)] if here else []
        if apart:
            self._runners.append(WorkerPool(apart, seed))
        self.styles: dict[str, Style] = {name: one for runner in self._runners for name, one in runner.styles.items()}
        self._warned_of_splitting: set[str] = set()

    def judge(self, samples: Sequence[Sample], progress: Progress) -> list[dict[str, Verdict]]:
        """Returns, for each sample, a mapping from each reward's name to its verdict."""
        calls = []
        for name, config in self.configs.items():
            reward_samples = [_sample_for(name, config, sample) for sample in samples]
            batches = [reward_samples] if self.styles[name].batched else [[sample] for sample in reward_samples]
            calls += [self._call(name, batch, progress) for batch in batches if batch]
        verdicts: dict[str, list[Verdict]] = {name: [] for name in self.configs}
        for call, outcome in zip(calls, self._run(calls), strict=True):
            verdicts[call.reward] += self._salvage(call, outcome) if isinstance(outcome, Failure) else outcome
        return [{name: own[index] for name, own in verdicts.items()} for index in range(len(samples))]

    def total(self, verdicts: Mapping[str, Verdict]) -> float | None:
        """Returns the weighted sum of the scores, or None if any reward failed: a partial sum would look like a low
        score.
        """
        if any(verdict.error is not None for verdict in verdicts.values()):
            return None
        parts = [self.configs[name].weight * one.score for name, one in verdicts.items() if one.score is not None]
        return sum(parts) if parts else None

    def close(self) -> None:
        for runner in self._runners:
            runner.close()

    def _call(self, name: str, samples: Sequence[Sample], progress: Progress) -> Call:
        default = _ASYNC_TIMEOUT if self.styles[name].is_async else _TIMEOUT
        default += _TIMEOUT_PER_FURTHER_REPLY * (len(samples) - 1)
        return Call(name, samples, progress, self.configs[name].timeout or default)

    def _run(self, calls: Sequence[Call]) -> list[Outcome]:
        outcomes: dict[Call, Outcome] = {}
        for runner in self._runners:
            runner_calls = [call for call in calls if call.reward in runner.styles]
            outcomes.update(zip(runner_calls, runner.run(runner_calls), strict=True))
        return [_without_secrets(outcomes[call]) for call in calls]

    def _salvage(self, call: Call, failure: Failure) -> list[Verdict]:
        """Finds the replies that made a batch fail, and scores the others.

        A batched reward may rank a group's replies against each other. So groups are tried whole, and a group that
        fails is scored by a last call on all its replies that pass alone.
        """
        if len(call.samples) == 1:
            return [failure.verdict]

        def attempt(batches: Sequence[Sequence[Sample]]) -> list[Outcome]:
            return self._run([self._call(call.reward, batch, call.progress) for batch in batches])

        # Searching a reward that always hangs would cost a deadline for each group and each reply.
        if failure.timed_out and all(_timed_out(attempt([[sample]])[0]) for sample in _two_trials(call.samples)):
            return [failure.verdict] * len(call.samples)
        groups = [list(members) for _, members in groupby(call.samples, key=lambda sample: sample.group)]
        outcomes = attempt(groups) if len(groups) > 1 else [failure]
        failed = [group for group, outcome in zip(groups, outcomes, strict=True) if isinstance(outcome, Failure)]
        if not failed and call.reward not in self._warned_of_splitting:
            self._warned_of_splitting.add(call.reward)
            log.warning("Reward %s failed on a whole batch, but not group by group:\n%s", call.reward, failure.error)
        alone = iter(attempt([[sample] for group in failed if len(group) > 1 for sample in group]))
        verdicts: list[Verdict] = []
        for group, outcome in zip(groups, outcomes, strict=True):
            if not isinstance(outcome, Failure):
                verdicts += outcome
                continue
            singles = [next(alone) for _ in group] if len(group) > 1 else [outcome]
            sound = [sample for sample, single in zip(group, singles, strict=True) if not isinstance(single, Failure)]
            last = attempt([sound])[0] if sound else []
            scores = iter([last.verdict] * len(sound) if isinstance(last, Failure) else last)
            verdicts += [one.verdict if isinstance(one, Failure) else next(scores) for one in singles]
        return verdicts


def _without_secrets(outcome: Outcome) -> Outcome:
    """Hides the secrets in an outcome's errors, which go on into messages and checkpoints."""
    if isinstance(outcome, Failure):
        return replace(outcome, error=scrubbed(outcome.error))
    return [replace(one, error=scrubbed(one.error)) if one.error else one for one in outcome]


def _timed_out(outcome: Outcome) -> bool:
    return isinstance(outcome, Failure) and outcome.timed_out


def _two_trials(samples: Sequence[Sample]) -> list[Sample]:
    """Returns two replies that are unlikely both to be at fault: the shortest, and a usual one that is not like it."""
    shortest, *others = sorted(samples, key=lambda sample: len(sample.reply))
    others = [sample for sample in others if sample.reply != shortest.reply] or others
    others = [sample for sample in others if sample.group != shortest.group] or others
    return [shortest, others[(len(others) - 1) // 2]]


def _by_unique_name(rewards: Sequence[RewardConfig]) -> dict[str, RewardConfig]:
    chosen = [reward.name for reward in rewards if reward.name is not None]
    for given in chosen:
        if given in RESERVED_NAMES or chosen.count(given) > 1:
            raise UserError(f"The metric reward/{given} is taken. Give the reward another name.")
    named: dict[str, RewardConfig] = {}
    for reward in rewards:
        name, count = reward.label, 1
        while reward.name is None and name in (*RESERVED_NAMES, *chosen, *named):
            count += 1
            name = f"{reward.label}_{count}"
        named[name] = reward
    return named


def _spec(name: str, config: RewardConfig) -> RewardSpec:
    penalty = {"is_penalty": True} if config.path in ("regex", "judge") and config.weight < 0 else {}
    return RewardSpec(
        name=name,
        source=config.path,
        kwargs=penalty | config.kwargs,
        convention=config.convention,
        concurrency=config.concurrency,
        as_messages=config.as_messages,
        declared_type=declared_type(config.path) if callable(config.path) else None,
    )


def _sample_for(name: str, config: RewardConfig, sample: Sample) -> Sample:
    """Returns the sample with a seed for this reward. Its images are removed for a built-in, which reads none."""
    if sample.ends_on_call and config.path in _ANSWER_CHECKERS:  # A call's last argument is not an answer.
        sample = replace(sample, reply="")
    blind = sample.task.images and isinstance(config.path, str) and config.path in BUILT_IN
    task = replace(sample.task, images=()) if blind else sample.task
    return replace(sample, task=task, seed=derive_seed(sample.seed, name))
