"""Holds the parts of a run in progress, and saves and restores those that have state."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etude.algorithms.interface import Algorithm
from etude.config.tree import Config
from etude.distributed.ranks import Ranks
from etude.errors import RunError, Unsaveable
from etude.model.policy import TrainableWeights
from etude.model.state_files import read_state, write_shards, write_state
from etude.optim.learner import Learner
from etude.optim.schedules import Schedule
from etude.rewards.grader import Grader
from etude.runs.checkpoints import Checkpoint, Checkpoints
from etude.runs.early_stopping import EarlyStopping
from etude.runs.folder import RunFolder
from etude.training.actor import Actor
from etude.training.collectors import Collector
from etude.training.lag import AsyncCollector
from etude.types import Listener, Metrics, Stateful, Task, TaskSource

log = logging.getLogger("etude")


@dataclass
class Trainer:
    config: Config
    folder: RunFolder
    checkpoints: Checkpoints
    origin: dict[str, Any]
    tasks: TaskSource
    validation: Sequence[Task]
    grader: Grader
    actor: Actor
    collector: Collector
    algorithm: Algorithm[Any]
    learner: Learner
    schedule: Schedule
    early_stopping: EarlyStopping
    ranks: Ranks
    listeners: list[Listener] = field(default_factory=list)
    last_line: Metrics = field(default_factory=lambda: {"step": 0})
    owes_evaluation: bool = False
    """True if the last step's evaluation failed. A resume runs it again first."""

    @property
    def step(self) -> int:
        """The last step that was reported."""
        return int(self.last_line["step"])

    @property
    def done(self) -> bool:
        return not self.owes_evaluation and (self.step >= self.config.run.steps or self.early_stopping.due)

    @property
    def reward_changed_after(self) -> int | None:
        """The last step that an earlier version of the reward scored, or None if the reward has never changed."""
        return self.origin.get("reward_changed_after")

    @property
    def owes_baseline(self) -> bool:
        """True if the reward has just changed, and the held-out tasks have not yet been scored by the new one."""
        return bool(self.validation) and self.reward_changed_after == self.step and self.origin["baseline"] is None

    def start_records_afresh(self) -> None:
        """Forgets every score so far, because the reward has changed and its new scores do not compare with them."""
        self.origin |= {"reward_changed_after": self.step, "baseline": None}
        for part in (self.schedule, self.early_stopping, self.grader):
            part.forget()

    def since_reward_changed(self, line: Metrics) -> Metrics:
        """Returns the metrics that tell a line's reader which scores it may be compared with."""
        if self.reward_changed_after is None:
            return {}
        baseline = self.origin["baseline"] if "val/reward" in line else None
        return {"reward_changed_after": self.reward_changed_after} | (
            {} if baseline is None else {"val/baseline": baseline}
        )

    def is_scheduled(self, step: int) -> bool:
        """Returns whether the step's evaluation counts towards the schedule, early stopping and the best checkpoint.

        An extra evaluation at the last step does not, or an extended run would differ from an unbroken one.
        """
        return step % self.config.run.eval_every == 0

    def evaluates_at(self, step: int) -> bool:
        return bool(self.validation) and (self.is_scheduled(step) or step == self.config.run.steps)

    def observe(self, line: Metrics) -> None:
        if self.is_scheduled(int(line["step"])):
            line = self.ranks.on_rank_zero(line.copy)  # times differ between ranks, and may be what is watched
            self.schedule.observe(line)
            self.early_stopping.observe(line)

    def report(self, line: Metrics) -> None:
        def write() -> Metrics:
            self.folder.log_metrics(line)
            self.folder.write_status("running", int(line["step"]), self.config.run.steps)
            for listener in self.listeners:
                listener.log(line)
            return line

        self.last_line = self.ranks.on_rank_zero(write)

    def save(self) -> None:
        def write(folder: Path) -> None:
            for name, part in self._stateful().items():
                write_state(folder, name, part.state_dict(), shards)

        # Step 0 needs no checkpoint, since the config alone gives it.
        if not self.step or self.ranks.on_rank_zero(lambda: self.checkpoints.has(self.step)):
            return
        shards = self.checkpoints.place_for_shards(self.step) if self.learner.policy.shards.split else None
        for name in ("weights", "optimizer", "algorithm") if shards else ():
            assert shards is not None
            write_shards(shards, name, self._stateful()[name].state_dict())
        self.ranks.on_rank_zero(
            lambda: self.checkpoints.save(self.step, self.last_line, self.origin, write, self.owes_evaluation)
        )

    def save_scores(self) -> None:
        """Adds the scores of an evaluation that was made up for to its checkpoint, without rewriting the state."""
        self.owes_evaluation = False
        self.ranks.on_rank_zero(lambda: self.checkpoints.replace_metrics(self.step, self.last_line, self.origin))

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, part in self._stateful().items():
            if name != "next_batch":
                part.load_state_dict(read_state(checkpoint.path, name))
        if self._async_collector and "next_batch.json" in checkpoint.files:  # even if the lag has since been turned off
            self._async_collector.load_state_dict(read_state(checkpoint.path, "next_batch"))
        self.last_line = checkpoint.metrics
        self.origin |= {key: checkpoint.origin.get(key) for key in ("reward_changed_after", "baseline")}
        self.actor.steps_learned = checkpoint.step
        if checkpoint.before_evaluation:
            self.owes_evaluation = self.evaluates_at(self.step) and "time/eval" not in self.last_line
            if not self.owes_evaluation:
                self.observe(self.last_line)

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """If a step fails before it moves a weight, undoes the little that it did change and saves the one before."""
        parts: list[Stateful] = [self.tasks, self.grader, self.learner.counts]
        states = [(part, copy.deepcopy(part.state_dict())) for part in parts]
        queue = self._async_collector.queue if self._async_collector else ()  # immutable, so it needs no copy
        updates = self.learner.counts.updates
        try:
            yield
        except RunError as error:
            if self.learner.counts.updates == updates and not isinstance(error, Unsaveable):
                for part, state in states:
                    part.load_state_dict(state)
                if self._async_collector:
                    self._async_collector.queue = queue
                self.save()
            raise

    @contextmanager
    def saving_if_evaluation_fails(self, line: Metrics) -> Iterator[None]:
        """If the evaluation fails, reports and saves the step all the same, since the step itself is sound."""
        try:
            yield
        except RunError as error:
            if not isinstance(error, Unsaveable):
                self.owes_evaluation = True
                self.report(line)
                self.save()
                log.warning(f"Step {self.step} is saved. A resume will begin with its evaluation.")
            raise

    def _stateful(self) -> dict[str, Stateful]:
        """Maps the stored name of each part of a checkpoint to that part. The names belong to format 1."""
        return {
            "weights": TrainableWeights(self.learner.policy),
            "tuner": self.learner.tuner,
            "optimizer": self.learner,
            "schedule": self.schedule,
            "algorithm": self.algorithm,
            "tasks": self.tasks,
            "grader": self.grader,
            "early_stopping": self.early_stopping,
            **({"next_batch": self._async_collector} if self._async_collector and self._async_collector.lags else {}),
        }

    @property
    def _async_collector(self) -> AsyncCollector | None:
        return self.collector if isinstance(self.collector, AsyncCollector) else None
