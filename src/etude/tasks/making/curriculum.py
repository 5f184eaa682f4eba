"""Draws a family's tasks at the level where the model sometimes succeeds."""

import random
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from etude.config.generator import Levelled
from etude.errors import RunError, UserError
from etude.seeds import derive_seed
from etude.tasks.families.catalogue import HELD_OUT, Family
from etude.tasks.identity import prompt_hash
from etude.tasks.making.gate import Gate
from etude.types import Feedback, Group, Task

# The shares of draws from the next level, and from any earlier one. With a tenth, a model forgot the earlier ones.
_ABOVE, _BELOW = 0.2, 0.3
_TRIES = 200


def held_out_tasks(family: Family, count: int, gate: Gate) -> list[Task]:
    """Distinct, from each level in turn, and the same for every run. A level with few tasks gives half at most."""
    by_level: list[list[Task]] = []
    seen: set[int] = set()
    for level in range(family.levels):
        wanted = len(range(level, count, family.levels))
        found: list[Task] = []
        repeats = index = 0
        # So many repeats mean that much of the level is taken.
        while len(found) < 2 * wanted and repeats <= 8 + 0.4 * len(found):
            name = f"{family.origin(level)}:{HELD_OUT}:{len(found)}"
            task = gate.checked(family.draw(level, HELD_OUT, index), name, family.origin(level))
            index += 1
            if task is None or prompt_hash(task) in seen or gate.is_a_row(task):
                repeats += 1
            else:
                seen.add(prompt_hash(task))
                found.append(task)
        by_level.append(found[: len(found) // 2])
    return [task for turn in zip_longest(*by_level) for task in turn if task]


class Curriculum:
    def __init__(self, family: Family, config: Levelled, seed: int, gate: Gate, solved_at: float) -> None:
        self._family, self._config, self._seed, self._gate, self._solved_at = family, config, seed, gate, solved_at
        self._level = config.start_level
        self._rates: list[float] = []
        """Of the latest groups at the present level."""
        self._drawn = [0] * family.levels
        self._out: dict[str, tuple[int, Task]] = {}

    def take(self, count: int) -> list[Task]:
        drawn = [self._draw(self._choose_level()) for _ in range(count)]
        self._out = {task.id: (level, task) for level, task in drawn}
        return [task for _, task in drawn]

    def observe(self, groups: Sequence[Group]) -> Feedback:
        config, metrics = self._config, {}
        if config.curriculum == "adaptive" and self._family.levels > 1:
            at_level = (g for g in groups if g.task.id in self._out and self._out[g.task.id][0] == self._level)
            self._rates += [rate for group in at_level if (rate := group.solve_rate(self._solved_at)) is not None]
            del self._rates[: -config.window]
            if len(self._rates) == config.window:
                move = (fmean(self._rates) >= config.raise_at) - (fmean(self._rates) <= config.lower_at)
                if move and 0 <= self._level + move < self._family.levels:
                    self._level, self._rates = self._level + move, []
            metrics["tasks/level"] = float(self._level)
        return Feedback(new_tasks=[task for _, task in self._out.values()], metrics=metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"level": self._level, "rates": list(self._rates), "drawn": list(self._drawn)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._level, self._rates, self._drawn = state["level"], list(state["rates"]), list(state["drawn"])

    def _choose_level(self) -> int:
        rng = random.Random(derive_seed(self._seed, "level", sum(self._drawn)))
        if self._config.curriculum == "uniform":
            return rng.randrange(self._family.levels)
        if (draw := rng.random()) < _ABOVE:
            return min(self._level + 1, self._family.levels - 1)
        return rng.randrange(self._level) if self._level and draw < _ABOVE + _BELOW else self._level

    def _draw(self, level: int) -> tuple[int, Task]:
        origin = self._family.origin(level)
        for _ in range(_TRIES):
            index = self._drawn[level]
            self._drawn[level] += 1
            try:
                task = self._gate.admit(self._family.draw(level, self._seed, index), f"{origin}:{index}", origin)
            except UserError as error:
                raise RunError(str(error)) from error
            if task:
                return level, task
        reasons = ", ".join(self._gate.dropped).replace("_", " ")
        raise RunError(
            f"{origin} made {_TRIES} tasks in a row that were dropped ({reasons}). "
            "Raise data.max_prompt_length, or start a new run with a lower data.generator.val_size."
        )
