"""Collectors give a step its groups: the policy's own episodes with their rewards, or replies read from a file."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from time import perf_counter
from typing import Any, Protocol

from etude.algorithms.offline import Offline
from etude.chat.transcripts import Transcriber
from etude.config.algorithm import ResolvedAlgorithm
from etude.config.data import DataConfig
from etude.distributed.ranks import ALONE, Ranks
from etude.rewards.grader import Grader
from etude.runs.measures import size_metrics, solve_rates, training_metrics, validation_metrics
from etude.training.actor import Actor
from etude.types import Group, RolloutBatch, Task, TaskSource, UpdateResult

_COUNTS = ("tasks/new", "tasks/dropped/", "reward/errors")


@dataclass(frozen=True)
class Rollouts:
    """Holds some tasks as the source gave them, their groups before scoring, and the time that sampling took."""

    tasks: Sequence[Task]
    groups: Sequence[Group]
    seconds: float = 0.0


class Collector(Protocol):
    def sample(self, step: int) -> Rollouts:
        """Takes the step's tasks from their source, and makes a group of episodes for each."""

    def score(self, rollouts: Rollouts, step: int) -> RolloutBatch:
        """Gives the episodes their rewards, and tells the source how its tasks went."""

    def catch_up(self) -> None:
        """Waits for any requests in flight. It follows the update, so that none is there at a checkpoint."""

    def evaluate(self, tasks: Sequence[Task], step: int) -> tuple[Sequence[Group], UpdateResult]:
        """Scores the policy on held-out tasks, with no update."""


@dataclass
class OnlineCollector:
    """Samples and scores the policy's own episodes.

    The source of tasks runs on rank zero alone, so a generator is called once, and need not be repeatable.
    """

    tasks: TaskSource
    actor: Actor
    grader: Grader
    data: DataConfig
    resolved: ResolvedAlgorithm
    ranks: Ranks = ALONE
    assess: Callable[[Sequence[Group]], UpdateResult] | None = None
    """In a run that has no reward, this measures the policy by its sampled replies."""

    def sample(self, step: int) -> Rollouts:
        return self._roll_out(self.data.rollout_batch_size, step)

    def score(self, rollouts: Rollouts, step: int) -> RolloutBatch:
        """Scores the groups. With `algorithm.refills`, those whose rewards are all equal are replaced.

        Each refill is a further round: the source gives as many tasks as are missing, and hears how they went.
        """
        seen: list[Group] = []
        rounds: list[RolloutBatch] = []
        counts: Counter[str] = Counter()
        missing = len(rollouts.tasks)
        while missing and len(rounds) <= self.resolved.refills:
            latest = self._roll_out(missing, step, len(seen)) if rounds else rollouts
            groups, batch = self._scored(latest, step, first_slot=len(seen))
            seen += groups
            rounds.append(batch)
            counts.update({name: n for name, n in batch.metrics.items() if name.startswith((*_COUNTS, "time/"))})
            missing -= sum(group.informative for group in groups)
        metrics = training_metrics(seen, self.grader.floor) | self.grader.part_metrics(seen)
        metrics |= solve_rates(seen, self.data.solved_at)
        if self.assess:
            metrics = {name: metrics[name] for name in metrics if name not in ("reply/unscored", "groups/informative")}
        metrics |= {name: value for batch in rounds for name, value in batch.metrics.items()} | counts
        if greedy := [g.greedy.reward for g in seen if g.greedy and g.greedy.reward is not None]:
            metrics["baseline/greedy"] = fmean(greedy)
        kept, dropped = seen, []
        if self.resolved.refills:
            metrics |= {"groups/played": len(seen), "groups/missing": missing}
            if any(group.informative for group in seen):  # if none is, penalties may still teach
                kept, dropped = ([g for g in seen if g.informative is wanted] for wanted in (True, False))
        return RolloutBatch(
            [*kept, *(group for batch in rounds for group in batch.to_learn_from)],
            [*dropped, *(group for batch in rounds for group in batch.to_log)],
            [task for batch in rounds for task in batch.new_tasks],
            metrics,
        )

    def catch_up(self) -> None:
        """Does nothing, since no request is in flight during the update."""

    def evaluate(self, tasks: Sequence[Task], step: int) -> tuple[Sequence[Group], UpdateResult]:
        if self.assess:
            seeds = [own[:1] for own in self.actor.seeds(0, len(tasks))]  # the same each time, and no step's
            groups = self.actor.sample(tasks, seeds)
            self.actor.release_sampler()
            result, sizes = self.assess(groups), size_metrics(groups)
            measured = result.metrics | {name: sizes[f"reply/{name}"] for name in ("length", "cut_off")}
            return groups, replace(result, metrics={f"val/{name}": value for name, value in measured.items()})
        groups, by_part = self.grader.grade(self.actor.predict(tasks), step, validation=True)
        return groups, UpdateResult((), validation_metrics(groups, by_part, self.grader.floor))

    def _roll_out(self, count: int, step: int, first_slot: int = 0) -> Rollouts:
        started = perf_counter()
        self.actor.refresh()  # on every rank, for a source that samples
        tasks = self.ranks.on_rank_zero(lambda: self.tasks.take(count))
        groups = self.actor.sample(tasks, self.actor.seeds(step, len(tasks), first_slot))
        return Rollouts(tasks, groups, perf_counter() - started)

    def _scored(self, rollouts: Rollouts, step: int, first_slot: int) -> tuple[list[Group], RolloutBatch]:
        started = perf_counter() - rollouts.seconds
        groups = list(rollouts.groups)
        greedy = self.actor.predict(rollouts.tasks) if self.resolved.advantage == "greedy" else []
        sampled = perf_counter()
        graded, by_part = self.grader.grade([*groups, *greedy], step, first=first_slot * (len(groups[0].episodes) + 1))
        groups = graded[: len(groups)]
        batch = self.ranks.on_rank_zero(lambda: self.tasks.observe(groups))
        if greedy:
            groups = [
                replace(sampled_group, greedy=g.episodes[0])
                for sampled_group, g in zip(groups, graded[len(groups) :], strict=True)
            ]
        times = {"time/rollout": sampled - started, "time/reward": perf_counter() - sampled}
        return groups, replace(batch, metrics={**batch.metrics, "reward/errors": by_part["reward/errors"]} | times)


@dataclass(frozen=True)
class OfflineCollector:
    """Reads each step's replies from the rows of a file."""

    tasks: TaskSource
    transcriber: Transcriber
    algorithm: Offline[Any]
    data: DataConfig

    def sample(self, step: int) -> Rollouts:
        tasks = self.tasks.take(self.data.rollout_batch_size)
        return Rollouts(tasks, list(map(self.transcriber.group, tasks)))

    def score(self, rollouts: Rollouts, step: int) -> RolloutBatch:
        """Only measures the groups, since the rows already say which replies are good."""
        return RolloutBatch(
            rollouts.groups, metrics={} if self.transcriber.reading.scored else size_metrics(rollouts.groups)
        )

    def catch_up(self) -> None:
        """Does nothing, since nothing is sampled."""

    def evaluate(self, tasks: Sequence[Task], step: int) -> tuple[Sequence[Group], UpdateResult]:
        groups = list(map(self.transcriber.group, tasks))
        result = self.algorithm.assess(groups)
        return groups, replace(result, metrics={f"val/{name}": value for name, value in result.metrics.items()})
