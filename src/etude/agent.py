"""An agent samples, predicts and learns, and keeps its sampler's weights equal to its policy's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from etude.config.rollout import RolloutConfig
from etude.config.tree import Config
from etude.engines.interface import Sampling
from etude.model.policy import Policy
from etude.rollout import Rollout
from etude.seeds import derive_seed
from etude.tasks.prompts import PromptRenderer
from etude.tuners.base import Tuner
from etude.types import Algorithm, Group, Lesson, Task


def sampling_of(asked: RolloutConfig, *, greedy: bool) -> Sampling:
    return Sampling(asked.max_new_tokens, 0 if greedy else asked.temperature, asked.top_k, asked.top_p, asked.stop)


class Agent:
    def __init__(self, policy: Policy, tuner: Tuner, algorithm: Algorithm, rollout: Rollout, config: Config) -> None:
        self._policy, self._tuner, self._algorithm = policy, tuner, algorithm
        self._rollout, self._config = rollout, config
        self._sampling = sampling_of(config.rollout, greedy=False)
        self._sampler_is_stale = True
        self.steps_learned = 0

    def sample(self, tasks: Sequence[Task], step: int, first_slot: int = 0) -> list[Group]:
        """A group of attempts at each task, for `step` to learn from. Seeds go by a task's slot in its step."""
        seed, samples, turn = self._config.run.seed, range(self._config.rollout.group_size), 0
        slots = range(first_slot, first_slot + len(tasks))
        seeds = [tuple(derive_seed(seed, step, slot, sample, turn) for sample in samples) for slot in slots]
        return self._fresh_rollout().play(tasks, seeds, self._sampling, policy_version=step - 1)

    def predict(self, tasks: Sequence[Task], step: int) -> list[Group]:
        """One greedy attempt at each task, after `step`."""
        greedy, size = sampling_of(self._config.rollout, greedy=True), self._config.data.val_batch_size
        size = len(tasks) if size == -1 else size
        batches = (tasks[start : start + size] for start in range(0, len(tasks), size))
        rollout = self._fresh_rollout()
        return [group for batch in batches for group in rollout.play(batch, [(0,)] * len(batch), greedy, step)]

    def ask(
        self,
        tasks: Sequence[Task],
        seeds: Sequence[tuple[int, ...]],
        renderer: PromptRenderer | None = None,
        **own: Any,
    ) -> list[Group]:
        """For a source of tasks. Sampled as in training, so that it can be learned from, but with its `own` limits."""
        sampling = replace(self._sampling, **own)
        return self._fresh_rollout().play(tasks, seeds, sampling, self.steps_learned, renderer=renderer)

    def learn(self, groups: Sequence[Group], step: int) -> Lesson:
        self._sampler_is_stale = True
        self._rollout.engine.release_weights()
        self._tuner.begin_step(step)
        self.steps_learned = step
        lesson = self._algorithm.learn(groups, step)
        return replace(lesson, metrics=lesson.metrics | self._tuner.metrics())

    def _fresh_rollout(self) -> Rollout:
        if self._sampler_is_stale:
            self._rollout.engine.refresh(self._policy)
            self._sampler_is_stale = False
        return self._rollout
