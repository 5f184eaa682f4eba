"""An endless source of made tasks, and held-out ones that it never draws."""

import random
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

from etude.config.generator import GeneratorConfig
from etude.images.finding import pictures_of
from etude.seeds import derive_seed
from etude.tasks.shapes import COLOURS, shapes_task
from etude.tasks.word_problems import word_problem
from etude.types import Group, Task, TaskSource

_HELD_OUT = "held-out"


def held_out_tasks(config: GeneratorConfig) -> list[Task]:
    """Distinct, and the same for every run, so that scores compare across seeds."""
    tasks: dict[Hashable, Task] = {}
    for task in _draws(config, _HELD_OUT, start=0):
        if len(tasks) == config.val_size:
            break
        tasks.setdefault(_identity(task), replace(task, id=f"{config.kind}:held-out:{len(tasks)}"))
    return list(tasks.values())


class GeneratedSource:
    def __init__(self, config: GeneratorConfig, seed: int, validation: Iterable[Task]) -> None:
        self._config, self._seed = config, seed
        self._barred = set(map(_identity, validation))
        self._drawn = 0

    def take(self, count: int) -> list[Task]:
        tasks: list[Task] = []
        while len(tasks) < count:
            drawn = list(islice(_draws(self._config, self._seed, self._drawn), count - len(tasks)))
            self._drawn += len(drawn)
            tasks += [task for task in drawn if _identity(task) not in self._barred]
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


def _identity(task: Task) -> Hashable:
    return str(task.prompt), *(picture.digest for picture in pictures_of(task.images))


def _draws(config: GeneratorConfig, stream: int | str, start: int) -> Iterator[Task]:
    for index in count(start):
        if config.kind == "shapes":
            picture, question = divmod(index, len(COLOURS))
            picture = picture if stream == _HELD_OUT else picture % config.pictures
            task = shapes_task(derive_seed(stream, config.kind, picture), question)
        else:
            task = word_problem(random.Random(derive_seed(stream, config.kind, index)))
        yield replace(task, id=f"{config.kind}:{index}", origin=config.kind)
