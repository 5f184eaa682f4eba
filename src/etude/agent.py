"""An agent samples, predicts and learns, and keeps its sampler's weights equal to its policy's."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from etude.config.rollout import RolloutConfig
from etude.config.tree import Config
from etude.distributed.ranks import ALONE, Ranks
from etude.engines.interface import Sampling
from etude.errors import RunError, Unsaveable
from etude.model.backend import is_out_of_memory
from etude.model.policy import Policy
from etude.rollout import Rollout
from etude.seeds import derive_seed
from etude.tasks.prompts import PromptRenderer
from etude.tuners.base import Tuner
from etude.types import Algorithm, Group, Lesson, Task

_CHARACTERS_A_TOKEN = 4


def sampling_of(asked: RolloutConfig, *, greedy: bool) -> Sampling:
    temperature = 0 if greedy else asked.temperature
    return Sampling(asked.max_new_tokens, temperature, asked.top_k, asked.top_p, asked.stop, asked.min_p)


class Agent:
    def __init__(
        self, policy: Policy, tuner: Tuner, algorithm: Algorithm, rollout: Rollout, config: Config, ranks: Ranks = ALONE
    ) -> None:
        self._policy, self._tuner, self._algorithm = policy, tuner, algorithm
        self._rollout, self._config, self._ranks = rollout, config, ranks
        self._sampling = sampling_of(config.rollout, greedy=False)
        self._sampler_is_stale = True
        self.steps_learned = 0

    def refresh(self) -> None:
        if self._sampler_is_stale:
            try:
                self._rollout.engine.refresh(self._policy)
            except RunError as error:
                if self._ranks.size > 1 and is_out_of_memory(error.__cause__ or error):  # which the others have not met
                    raise Unsaveable(str(error)) from error
                raise
            self._sampler_is_stale = False

    def begin_sampling(
        self, tasks: Sequence[Task], step: int, first_slot: int = 0, *, ahead: bool = False
    ) -> Callable[[], list[Group]]:
        """A group of attempts at each task, for `step` to learn from. Seeds go by a task's slot in its step.

        Returns what gives the groups. With `ahead` they are played meanwhile, by the weights as they are now.
        """
        seed, samples, turn = self._config.run.seed, range(self._config.rollout.group_size), 0
        slots = range(first_slot, first_slot + len(tasks))
        seeds = [tuple(derive_seed(seed, step, slot, sample, turn) for sample in samples) for slot in slots]
        return self._divided(tasks, seeds, self._sampling, len(tasks), ahead)

    def predict(self, tasks: Sequence[Task]) -> list[Group]:
        """One greedy attempt at each task."""
        greedy, size = sampling_of(self._config.rollout, greedy=True), self._config.data.val_batch_size
        return self._divided(tasks, [(0,)] * len(tasks), greedy, len(tasks) if size == -1 else size, ahead=False)()

    def ask(
        self,
        tasks: Sequence[Task],
        seeds: Sequence[tuple[int, ...]],
        renderer: PromptRenderer | None = None,
        **own: Any,
    ) -> list[Group]:
        """For a source of tasks, on its rank alone. Sampled as in training, but with its `own` limits."""
        assert not self._sampler_is_stale
        return self._rollout.play(tasks, seeds, replace(self._sampling, **own), self.steps_learned, renderer=renderer)

    def learn(self, groups: Sequence[Group], step: int) -> Lesson:
        self._sampler_is_stale = True
        if not self._config.rollout.max_lag:
            self._rollout.engine.release_weights()
        self._tuner.begin_step(step)
        self.steps_learned = step
        lesson = self._algorithm.learn(groups, step)
        return replace(lesson, metrics=lesson.metrics | self._tuner.metrics())

    def _divided(
        self, tasks: Sequence[Task], seeds: Sequence[tuple[int, ...]], sampling: Sampling, size: int, ahead: bool
    ) -> Callable[[], list[Group]]:
        """Among the ranks, by the tokens that each task may take, and played `size` tasks at a time."""
        self.refresh()
        version, replies = self.steps_learned, len(seeds[0]) * sampling.max_new_tokens
        costs = [len(str(task.prompt)) // _CHARACTERS_A_TOKEN + replies for task in tasks]
        share = self._ranks.own_share(costs)

        def play() -> list[Group]:
            groups: list[Group] = []
            for some in (share[start : start + size] for start in range(0, len(share), size)):
                groups += self._rollout.play([tasks[i] for i in some], [seeds[i] for i in some], sampling, version)
            return groups

        return partial(
            self._ranks.joined, costs, _meanwhile(play, self._policy.backend.device).result if ahead else play
        )


def _meanwhile(work: Callable[[], list[Group]], device: torch.device) -> Future[list[Group]]:
    """In a thread that a failing run need not wait for."""
    future: Future[list[Group]] = Future()
    gpu = torch.cuda.current_device() if device.type == "cuda" else None  # each thread starts on the first
    threads = torch.get_num_threads()

    def run() -> None:
        try:
            torch.set_num_threads(threads)
            if gpu is not None:
                torch.cuda.set_device(gpu)
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
