"""Samples later steps' batches beside the one that the update waits for: `rollout.max_lag`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from time import perf_counter
from typing import Any

from etude.config.rollout import RolloutConfig
from etude.data.saved_values import from_json
from etude.errors import RunError
from etude.optim.learner import Learner
from etude.runs.advice import FRESH_GAP
from etude.training.collectors import OnlineCollector, Rollouts
from etude.training.queue import FinishedGroup, OpenGroup, QueuedBatch, Reply
from etude.training.sampling_pass import SamplingPass
from etude.types import Group, Metrics, RolloutBatch, Trajectory

_PROBE_TOKENS = 16


@dataclass(frozen=True)
class _LaggedRollouts(Rollouts):
    finished: Sequence[FinishedGroup] = ()
    """The same groups, with the ages of their tokens."""
    fresh: Sequence[Sequence[Trajectory]] = ()
    """Some tokens that the present weights drew, by group."""


@dataclass(kw_only=True)
class AsyncCollector(OnlineCollector):
    """Keeps a queue of the next steps' batches. With no lag and an empty queue, it adds nothing to its base class.

    A step samples only if its own batch is not yet whole. It then fills the queue to `max_lag + 1` batches, samples
    them together until its own is whole, and interrupts the rest, which go on later under newer weights. The queue
    runs past `run.steps`, so that an extended run equals an unbroken one. There are two exceptions:

    - An episode of several turns has a live environment that cannot be saved, so its batches run to their ends.
    - A vLLM server has hardware of its own, so it writes the next `max_lag` batches during the update.
    """

    config: RolloutConfig
    learner: Learner
    queue: tuple[QueuedBatch, ...] = ()
    """The first batch is that of the next step to be collected."""
    _during_update: SamplingPass | None = field(default=None, init=False)
    _already_graded: RolloutBatch | None = field(default=None, init=False)
    _seconds_waited: float = field(default=0.0, init=False)
    """How long the last `catch_up` took, which counts as the next step's sampling."""

    @property
    def lags(self) -> bool:
        """Whether batches are sampled ahead, or some remain from before a resume turned the lag off."""
        return bool(self.config.max_lag or self.queue or self._already_graded)

    def sample(self, step: int) -> Rollouts:
        if not self.lags:
            return super().sample(step)
        if batch := self._already_graded:
            return _LaggedRollouts((), (), 0.0, list(map(FinishedGroup.of, (*batch.to_learn_from, *batch.to_log))), [])
        started = perf_counter() - self._seconds_waited
        fresh = [] if self.queue and self.queue[0].finished else self._sample_first_batch(step)
        first, self.queue = self.queue[0], self.queue[1:]
        finished = [group for group in first.groups if isinstance(group, FinishedGroup)]
        self.ranks.on_rank_zero(lambda: self.tasks.resume_batch(first.suspended))
        return _LaggedRollouts(first.tasks, [one.group for one in finished], perf_counter() - started, finished, fresh)

    def score(self, rollouts: Rollouts, step: int) -> RolloutBatch:
        """Also checks the sampler, and hands a vLLM server the batches to write during the update."""
        if not isinstance(rollouts, _LaggedRollouts):
            return super().score(rollouts, step)
        batch, self._already_graded = self._already_graded or super().score(rollouts, step), None
        fresh = rollouts.fresh
        if self._overlaps_update and not self.queue:
            self._fill(step + 1, self.config.max_lag)
            fresh = fresh or self._probe(step)
            self._during_update = SamplingPass(self.queue, self.actor, self.ranks)
        lag = sum(group.total_lag(step - 1) for group in rollouts.finished) / batch.metrics["tokens/completion"]
        return replace(batch, metrics={**batch.metrics, "sampler/lag": lag, **self._check_sampler(fresh)})

    def catch_up(self) -> None:
        """Waits for the batches that a vLLM server has been writing during the update."""
        started = perf_counter()
        if self._during_update:
            self.queue, self._during_update = self._during_update.end(), None
        self._seconds_waited = perf_counter() - started

    def state_dict(self) -> dict[str, Any]:
        return {"queue": [batch.to_json() for batch in self.queue]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.queue = tuple(map(QueuedBatch.from_json, state.get("queue", ())))
        # Earlier releases saved one batch that was already graded and observed. The next step uses it up.
        self._already_graded = (saved := from_json(state.get("batch", "null"))) and RolloutBatch(**saved)

    @property
    def _overlaps_update(self) -> bool:
        return self.config.max_lag > 0 and self.config.engine.kind == "vllm" and not self.config.has_turns

    def _sample_first_batch(self, step: int) -> list[list[Trajectory]]:
        """Makes the first batch whole, and returns some of the tokens that were drawn, by group."""
        if self.config.has_turns and not self.queue:
            return self._roll_out_together(step)
        if not self.config.has_turns:
            self._fill(step, 1 if self._overlaps_update else self.config.max_lag + 1)
        sampling = SamplingPass(self.queue, self.actor, self.ranks)
        sampling.finish_first_batch()
        self.queue = sampling.end()
        return sampling.fresh_tokens()

    def _roll_out_together(self, step: int) -> list[list[Trajectory]]:
        """Fills the empty queue with whole episodes of several turns, and returns the first group's tokens."""
        self._fill(step, self.config.max_lag + 1)
        waiting = [group for batch in self.queue for group in batch.groups if isinstance(group, OpenGroup)]
        seeds = [tuple(reply.seed for reply in group.replies) for group in waiting]
        groups = self.actor.sample([group.task for group in waiting], seeds)
        finished = map(FinishedGroup.of, groups)
        self.queue = tuple(replace(batch, groups=tuple(islice(finished, len(batch.tasks)))) for batch in self.queue)
        return [_trajectories(groups[0])]

    def _fill(self, first_step: int, length: int) -> None:
        """Takes batches from the source until the queue, which begins at `first_step`, has this length."""
        self.actor.refresh()  # on every rank, for a source that samples
        for step in range(first_step + len(self.queue), first_step + length):
            tasks, suspended = self.ranks.on_rank_zero(
                lambda: (self.tasks.take(self.data.rollout_batch_size), self.tasks.suspend_batch())
            )
            seeds = self.actor.seeds(step, len(tasks))
            groups = tuple(
                OpenGroup(task, tuple(map(Reply, task_seeds))) for task, task_seeds in zip(tasks, seeds, strict=True)
            )
            self.queue += (QueuedBatch(tuple(tasks), suspended, groups),)

    def _probe(self, step: int) -> list[list[Trajectory]]:
        """Draws a few tokens only to check the server, whose replies arrive after the weights have changed."""
        (group,) = self.actor.sample(
            self.queue[0].tasks[:1],
            self.actor.seeds(step + 1, 1),
            max_new_tokens=min(_PROBE_TOKENS, self.config.max_new_tokens),
        )
        return [_trajectories(group)]

    def _check_sampler(self, fresh: Sequence[Sequence[Trajectory]]) -> Metrics:
        """Holds tokens that the present weights drew to `rollout.max_logprob_gap`.

        The update cannot do so, since on older tokens a wrong sampler looks like the policy's own drift.
        """
        if not fresh:
            return {}
        self.actor.release_sampler()
        logprobs = self.learner.outputs([list(group) for group in fresh])
        drawn = logprobs.new_tensor(
            [value for group in fresh for trajectory in group for value in trajectory.sampler_logprobs]
        )
        gap, limit = (logprobs - drawn).abs().mean().item(), self.config.max_logprob_gap
        if gap > limit:
            raise RunError(
                f"Under the same weights, the sampler's log-probs differ from the trainer's by {gap:.3g} on average, "
                f"which is past rollout.max_logprob_gap ({limit:g}). They are not running the same policy, so this "
                "step was not learned from."
            )
        return {FRESH_GAP: gap}


def _trajectories(group: Group) -> list[Trajectory]:
    return [trajectory for episode in group.episodes for trajectory in episode.trajectories]
