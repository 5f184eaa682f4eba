"""An endless source of made tasks, and held-out ones that it never draws."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

from etude.config.generator import GeneratorConfig
from etude.seeds import derive_seed
from etude.tasks.word_problems import word_problem
from etude.types import Group, Task, TaskSource

_FAMILIES = {"word_problems": word_problem}


def held_out_tasks(config: GeneratorConfig) -> list[Task]:
    """Distinct, and the same for every run, so that scores compare across seeds."""
    tasks: dict[str, Task] = {}
    for task in _draws(config, "held-out", start=0):
        if len(tasks) == config.val_size:
            break
        tasks.setdefault(str(task.prompt), replace(task, id=f"{config.kind}:held-out:{len(tasks)}"))
    return list(tasks.values())


class GeneratedSource:
    def __init__(self, config: GeneratorConfig, seed: int, validation: Iterable[Task]) -> None:
        self._config, self._seed = config, seed
        self._barred = {str(task.prompt) for task in validation}
        self._drawn = 0

    def take(self, count: int) -> list[Task]:
        tasks: list[Task] = []
        while len(tasks) < count:
            drawn = list(islice(_draws(self._config, self._seed, self._drawn), count - len(tasks)))
            self._drawn += len(drawn)
            tasks += [task for task in drawn if task.prompt not in self._barred]
        return tasks

    def observe(self, groups: Sequence[Group]) -> None:
        """The draws do not depend on how earlier ones went."""

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]


class Alternating:
    """Rows from files and made tasks, in turn."""

    def __init__(self, rows: TaskSource, made: TaskSource) -> None:
        self._sources = {"rows": rows, "made": made}
        self._taken = 0
        self._last_row_count = 0

    def take(self, count: int) -> list[Task]:
        self._last_row_count = (count + 1 - self._taken % 2) // 2
        self._taken += count
        rows, made = self._sources.values()
        return rows.take(self._last_row_count) + made.take(count - self._last_row_count)

    def observe(self, groups: Sequence[Group]) -> None:
        rows, made = self._sources.values()
        rows.observe(groups[: self._last_row_count])
        made.observe(groups[self._last_row_count :])

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken} | {name: source.state_dict() for name, source in self._sources.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._taken = state["taken"]
        for name, source in self._sources.items():
            source.load_state_dict(state[name])


def _draws(config: GeneratorConfig, stream: int | str, start: int) -> Iterator[Task]:
    for index in count(start):
        task = _FAMILIES[config.kind](random.Random(derive_seed(stream, config.kind, index)))
        yield replace(task, id=f"{config.kind}:{index}", origin=config.kind)
