"""Where a step's groups come from: the model plays tasks and is graded, or they are read from a file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from time import perf_counter
from typing import Any, Protocol

from etude.algorithms.offline import Offline
from etude.chat.transcripts import Transcriber
from etude.config.algorithm import Parts
from etude.config.data import DataConfig
from etude.distributed.ranks import ALONE, Ranks
from etude.rewards.grader import Grader, part_metrics
from etude.runs.measures import size_metrics, solve_rates, training_metrics, validation_metrics
from etude.training.actor import Actor
from etude.types import Group, RolloutBatch, Task, TaskSource, UpdateResult

_COUNTS = ("tasks/new", "tasks/dropped/", "reward/errors")


class Collector(Protocol):
    def collect(self, step: int) -> RolloutBatch: ...

    def catch_up(self) -> None:
        """After the update, so that nothing is in flight at an evaluation or a checkpoint."""

    def evaluate(self, tasks: Sequence[Task], step: int) -> tuple[Sequence[Group], UpdateResult]: ...


@dataclass(frozen=True)
class Round:
    """Holds some tasks as the source gave them, their groups before grading, and the time that sampling took."""

    tasks: Sequence[Task]
    groups: Sequence[Group]
    seconds: float


@dataclass
class OnlineCollector:
    """The source of tasks runs on the first rank alone, so a generator is called once, and need not be repeatable."""

    tasks: TaskSource
    actor: Actor
    grader: Grader
    data: DataConfig
    parts: Parts
    ranks: Ranks = ALONE

    def collect(self, step: int) -> RolloutBatch:
        return self._finish(step, self._roll_out(self.data.rollout_batch_size, step))

    def catch_up(self) -> None:
        """Does nothing, since no request is in flight during the update."""

    def evaluate(self, tasks: Sequence[Task], step: int) -> tuple[Sequence[Group], UpdateResult]:
        groups, by_part = self.grader.grade(self.actor.predict(tasks), step, validation=True)
        return groups, UpdateResult((), validation_metrics(groups, by_part))

    def _roll_out(self, count: int, step: int, first_slot: int = 0) -> Round:
        started = perf_counter()
        self.actor.refresh()  # on every rank, for a source that samples
        tasks = self.ranks.on_rank_zero(lambda: self.tasks.take(count))
        groups = self.actor.sample(tasks, self.actor.seeds(step, len(tasks), first_slot))
        return Round(tasks, groups, perf_counter() - started)

    def _finish(self, step: int, first: Round) -> RolloutBatch:
        """A refill is a round of its own: the source gives as many tasks as are missing, and hears how they went."""
        played: list[Group] = []
        rounds: list[RolloutBatch] = []
        counts: Counter[str] = Counter()
        missing = len(first.tasks)
        while missing and len(rounds) <= self.parts.refills:
            latest = self._roll_out(missing, step, len(played)) if rounds else first
            groups, feedback = self._graded(latest, step, first_slot=len(played))
            played += groups
            rounds.append(feedback)
            counts.update({name: n for name, n in feedback.metrics.items() if name.startswith((*_COUNTS, "time/"))})
            missing -= sum(group.informative for group in groups)
        metrics = training_metrics(played) | part_metrics(played) | solve_rates(played, self.data.solved_at)
        metrics |= {name: value for feedback in rounds for name, value in feedback.metrics.items()} | counts
        if greedy := [g.greedy.reward for g in played if g.greedy and g.greedy.reward is not None]:
            metrics["baseline/greedy"] = fmean(greedy)
        kept, dropped = played, []
        if self.parts.refills:
            metrics |= {"groups/played": len(played), "groups/missing": missing}
            if any(group.informative for group in played):  # if none is, penalties may still teach
                kept, dropped = ([g for g in played if g.informative is wanted] for wanted in (True, False))
        return RolloutBatch(
            [*kept, *(group for feedback in rounds for group in feedback.to_learn_from)],
            [*dropped, *(group for feedback in rounds for group in feedback.to_log)],
            [task for feedback in rounds for task in feedback.new_tasks],
            metrics,
        )

    def _graded(self, played: Round, step: int, first_slot: int) -> tuple[list[Group], RolloutBatch]:
        started = perf_counter() - played.seconds
        groups = list(played.groups)
        greedy = self.actor.predict(played.tasks) if self.parts.advantage == "greedy" else []
        sampled = perf_counter()
        graded, by_part = self.grader.grade([*groups, *greedy], step, first=first_slot * (len(groups[0].episodes) + 1))
        groups = graded[: len(groups)]
        feedback = self.ranks.on_rank_zero(lambda: self.tasks.observe(groups))
        if greedy:
            groups = [replace(own, greedy=g.episodes[0]) for own, g in zip(groups, graded[len(groups) :], strict=True)]
        times = {"time/rollout": sampled - started, "time/reward": perf_counter() - sampled}
        return groups, replace(
            feedback, metrics={**feedback.metrics, "reward/errors": by_part["reward/errors"]} | times
        )


@dataclass(frozen=True)
class OfflineCollector:
    tasks: TaskSource
    transcriber: Transcriber
    algorithm: Offline[Any]
    data: DataConfig

    def collect(self, step: int) -> RolloutBatch:
        groups = list(map(self.transcriber.group, self.tasks.take(self.data.rollout_batch_size)))
        return RolloutBatch(groups, metrics={} if self.transcriber.reading.scored else size_metrics(groups))

    def catch_up(self) -> None:
        """Does nothing, since nothing is sampled."""

    def evaluate(self, tasks: Sequence[Task], step: int) -> tuple[Sequence[Group], UpdateResult]:
        groups = list(map(self.transcriber.group, tasks))
        result = self.algorithm.assess(groups)
        return groups, replace(result, metrics={f"val/{name}": value for name, value in result.metrics.items()})
