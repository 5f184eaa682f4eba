"""The actor rolls tasks out with the policy, on all ranks, and keeps the sampler's weights equal to the policy's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from etude.chat.prompts import PromptRenderer
from etude.config.rollout import RolloutConfig
from etude.config.tree import Config
from etude.distributed.ranks import ALONE, Ranks
from etude.engines.interface import SamplingParams
from etude.errors import RunError, Unsaveable
from etude.model.backend import is_out_of_memory
from etude.model.policy import Policy
from etude.rollout.single_turn import Rollout
from etude.system.seeds import derive_seed
from etude.types import Group, Task

_CHARACTERS_A_TOKEN = 4


def sampling_of(asked: RolloutConfig, *, greedy: bool) -> SamplingParams:
    temperature = 0 if greedy else asked.temperature
    return SamplingParams(asked.max_new_tokens, temperature, asked.top_k, asked.top_p, asked.stop, asked.min_p)


def sampling_cost(task: Task, reply_tokens: int) -> int:
    """Estimates a group's tokens without rendering its prompt, so that the ranks can share groups evenly."""
    return len(str(task.prompt)) // _CHARACTERS_A_TOKEN + reply_tokens


class Actor:
    def __init__(self, policy: Policy, rollout: Rollout, config: Config, ranks: Ranks = ALONE) -> None:
        self._policy, self.rollout, self._config, self._ranks = policy, rollout, config, ranks
        self.sampling = sampling_of(config.rollout, greedy=False)
        self._sampler_is_stale = True
        self.steps_learned = 0

    def refresh(self) -> None:
        """Gives the engine the policy's present weights, unless it has them. Every rank must call this."""
        if self._sampler_is_stale:
            try:
                self.rollout.engine.refresh(self._policy)
            except RunError as error:
                if self._ranks.size > 1 and is_out_of_memory(error.__cause__ or error):  # which the others have not met
                    raise Unsaveable(str(error)) from error
                raise
            self._sampler_is_stale = False

    def release_sampler(self) -> None:
        """Lets the engine free its cache and its copy of the weights. The next sampling refreshes it."""
        if not self._sampler_is_stale:
            self._sampler_is_stale = True
            self.rollout.engine.release_weights()

    def seeds(self, step: int, count: int, first_slot: int = 0) -> list[tuple[int, ...]]:
        """Returns a seed for each reply to `count` tasks. Seeds go by a task's slot in the step that learns from it."""
        seed, samples, turn = self._config.run.seed, range(self._config.rollout.group_size), 0
        slots = range(first_slot, first_slot + count)
        return [tuple(derive_seed(seed, step, slot, sample, turn) for sample in samples) for slot in slots]

    def sample(self, tasks: Sequence[Task], seeds: Sequence[tuple[int, ...]], **overrides: Any) -> list[Group]:
        """Returns a group for each task, sampled as in training but for any settings in `own`."""
        return self._divided(tasks, seeds, replace(self.sampling, **overrides), len(tasks))

    def predict(self, tasks: Sequence[Task]) -> list[Group]:
        """Returns a group of one greedy episode for each task."""
        greedy, size = sampling_of(self._config.rollout, greedy=True), self._config.data.val_batch_size
        return self._divided(tasks, [(0,)] * len(tasks), greedy, len(tasks) if size == -1 else size)

    def ask(
        self,
        tasks: Sequence[Task],
        seeds: Sequence[tuple[int, ...]],
        renderer: PromptRenderer | None = None,
        **overrides: Any,
    ) -> list[Group]:
        """Samples for a source of tasks, on its rank alone, as in training but for any settings in `own`."""
        assert not self._sampler_is_stale
        return self.rollout.roll_out(
            tasks, seeds, replace(self.sampling, **overrides), self.steps_learned, renderer=renderer
        )

    def sync(self, step: int) -> None:
        """Notes that the policy has learned from `step`. The engine is given the new weights when it is next used."""
        self.release_sampler()
        self.steps_learned = step

    def _divided(
        self, tasks: Sequence[Task], seeds: Sequence[tuple[int, ...]], sampling: SamplingParams, size: int
    ) -> list[Group]:
        """Divides the tasks among the ranks by the tokens that each may take, and rolls out `size` at a time."""
        self.refresh()
        version, replies = self.steps_learned, len(seeds[0]) * sampling.max_new_tokens
        costs = [sampling_cost(task, replies) for task in tasks]
        share = self._ranks.own_share(costs)

        def roll_out() -> list[Group]:
            groups: list[Group] = []
            for some in (share[start : start + size] for start in range(0, len(share), size)):
                groups += self.rollout.roll_out([tasks[i] for i in some], [seeds[i] for i in some], sampling, version)
            return groups

        return self._ranks.joined(costs, roll_out)
