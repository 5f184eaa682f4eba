"""Draws a family's tasks at the level where the model sometimes succeeds."""

import random
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from etude.config.generator import Levelled
from etude.data.generators.families.catalogue import HELD_OUT, Family
from etude.data.generators.task_filter import TaskFilter
from etude.data.identity import prompt_hash
from etude.errors import RunError, UserError
from etude.system.seeds import derive_seed
from etude.types import Group, RolloutBatch, Task

_PRESENT_SHARE = 0.25
_LEAST_WEIGHT = 0.1  # even an uninformative level is revisited, so that the model does not forget it
_WEIGHT_OF_LATEST = 0.25
_TRIES = 200


def held_out_tasks(family: Family, count: int, task_filter: TaskFilter) -> list[Task]:
    """Returns distinct validation tasks from each level in turn, the same for every run.

    A level with few tasks gives at most half of them.
    """
    by_level: list[list[Task]] = []
    seen: set[int] = set()
    for level in range(family.levels):
        wanted = len(range(level, count, family.levels))
        found: list[Task] = []
        repeats = index = 0
        # Stop after many repeats, which mean that much of the level has been drawn.
        while len(found) < 2 * wanted and repeats <= 8 + 0.4 * len(found):
            name = f"{family.origin(level)}:{HELD_OUT}:{len(found)}"
            task = task_filter.checked(family.draw(level, HELD_OUT, index), name, family.origin(level))
            index += 1
            if task is None or prompt_hash(task) in seen or task_filter.is_a_row(task):
                repeats += 1
            else:
                seen.add(prompt_hash(task))
                found.append(task)
        by_level.append(found[: len(found) // 2])
    return [task for turn in zip_longest(*by_level) for task in turn if task]


class Curriculum:
    def __init__(self, family: Family, config: Levelled, seed: int, task_filter: TaskFilter, solved_at: float) -> None:
        self._family, self._config, self._seed, self._task_filter, self._solved_at = (
            family,
            config,
            seed,
            task_filter,
            solved_at,
        )
        self._level = config.start_level
        self._rates: list[float] = []
        """These are the solve rates of the latest groups at the current level."""
        self._informative = [1.0] * family.levels
        """For each level, this is a moving average of the fraction of its groups that were informative."""
        self._drawn = [0] * family.levels
        self._batch: dict[str, tuple[int, Task]] = {}

    def take(self, count: int) -> list[Task]:
        drawn = [self._draw(self._choose_level()) for _ in range(count)]
        self._batch = {task.id: (level, task) for level, task in drawn}
        return [task for _, task in drawn]

    def observe(self, groups: Sequence[Group]) -> RolloutBatch:
        config, metrics = self._config, {}
        if config.curriculum == "adaptive" and self._family.levels > 1:
            for group in groups:
                if group.task.id in self._batch and (rate := group.solve_rate(self._solved_at)) is not None:
                    level = self._batch[group.task.id][0]
                    self._informative[level] += _WEIGHT_OF_LATEST * (group.informative - self._informative[level])
                    self._rates += [rate] * (level == self._level)
            del self._rates[: -config.window]
            if len(self._rates) == config.window:
                move = (fmean(self._rates) >= config.raise_at) - (fmean(self._rates) <= config.lower_at)
                if move and 0 <= self._level + move < self._family.levels:
                    self._level, self._rates = self._level + move, []
            metrics["tasks/level"] = float(self._level)
        return RolloutBatch(new_tasks=[task for _, task in self._batch.values()], metrics=metrics)

    def suspend_batch(self) -> Any:
        return self._batch

    def resume_batch(self, suspended: Any, /) -> None:
        self._batch = suspended

    def state_dict(self) -> dict[str, Any]:
        measured = {"rates": list(self._rates), "informative": list(self._informative)}
        return {"level": self._level, "drawn": list(self._drawn), **measured}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._level, self._rates, self._drawn = state["level"], list(state["rates"]), list(state["drawn"])
        self._informative = list(state["informative"])

    def _choose_level(self) -> int:
        rng = random.Random(derive_seed(self._seed, "level", sum(self._drawn)))
        if self._config.curriculum == "uniform":
            return rng.randrange(self._family.levels)
        if rng.random() < _PRESENT_SHARE:
            return self._level
        weights = [max(share, _LEAST_WEIGHT) for share in self._informative[: self._level + 2]]
        return rng.choices(range(len(weights)), weights)[0]

    def _draw(self, level: int) -> tuple[int, Task]:
        origin = self._family.origin(level)
        for _ in range(_TRIES):
            index = self._drawn[level]
            self._drawn[level] += 1
            try:
                task = self._task_filter.admit(self._family.draw(level, self._seed, index), f"{origin}:{index}", origin)
            except UserError as error:
                raise RunError(str(error)) from error
            if task:
                return level, task
        reasons = ", ".join(self._task_filter.dropped).replace("_", " ")
        raise RunError(
            f"{origin} made {_TRIES} tasks in a row that were dropped ({reasons}). "
            "Raise data.max_prompt_length, or start a new run with a lower data.generator.val_size."
        )
