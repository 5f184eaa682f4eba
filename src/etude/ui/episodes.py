"""Reads and filters a run's logged episodes and tasks."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, TypeAlias

from etude.runs.files import by_step, step_name
from etude.runs.folder import comparable_lines, held_out_log
from etude.types import CUT_OFF, Message
from etude.ui.library import SeenRun

Record: TypeAlias = dict[str, Any]

_MOST_FOLLOWED = 24


@dataclass
class SeenGroup:
    episodes: list[Record]
    at_start: float | None = None
    """A validation task's reward at the first evaluation that had the same version of the reward."""

    @property
    def task(self) -> Record:
        return self.episodes[0]

    @property
    def prompt(self) -> list[Message]:
        return shown_messages(self.task.get("prompt"))

    @cached_property
    def rewards(self) -> list[float]:
        return [reward for episode in self.episodes if isinstance(reward := episode.get("reward"), int | float)]

    @property
    def mean(self) -> float | None:
        return fmean(self.rewards) if self.rewards else None

    @property
    def change(self) -> float:
        return 0.0 if self.mean is None or self.at_start is None else self.mean - self.at_start

    @property
    def replies(self) -> list[tuple[Record, int]]:
        """The distinct episodes, best first, each with the number of times that it occurs."""
        counts = Counter(map(json.dumps, self.episodes))
        distinct = [(json.loads(text), count) for text, count in counts.items()]
        return sorted(distinct, key=lambda pair: (pair[0].get("reward") is None, -(pair[0].get("reward") or 0)))

    def turns(self, episode: Record) -> list[Message]:
        """Returns the episode's messages that follow the prompt."""
        if "messages" not in episode:
            return [{"role": "assistant", "content": episode.get("reply", "")}]
        messages: list[Message] = episode["messages"]
        added = [one for one in messages[:1] if one.get("role") == "system" and one not in self.prompt]
        asked = [*added, *self.prompt]
        return messages[len(asked) :] if messages[: len(asked)] == asked else messages


FILTERS: dict[str, Callable[[SeenGroup], bool]] = {
    "All": lambda group: True,
    "Unequal rewards": lambda group: len(set(group.rewards)) > 1,
    "Equal rewards": lambda group: len(set(group.rewards)) == 1,
    "Some reward above 0": lambda group: any(reward > 0 for reward in group.rewards),
    "No reward above 0": lambda group: not any(reward > 0 for reward in group.rewards),
    "Better than at the start": lambda group: group.change > 0,
    "Worse than at the start": lambda group: group.change < 0,
    "Cut off": lambda group: any(episode.get("stop") in CUT_OFF for episode in group.episodes),
    "Not scored": lambda group: len(group.rewards) < len(group.episodes),
}


def filters_for(log: str) -> list[str]:
    unfit = {"episodes": "at the start", "validation": "qual rewards"}.get(log)
    return [name for name in FILTERS if not name.endswith(unfit)] if unfit else ["All"]


def logged_steps(run: SeenRun, log: str) -> list[int]:
    return list(by_step(run.file(log), ".jsonl"))


def groups(run: SeenRun, log: str, step: int) -> list[SeenGroup]:
    by_index: dict[Any, list[Record]] = {}
    for record in _records(run, log, step):
        by_index.setdefault(record.get("group"), []).append(record)
    return list(map(SeenGroup, by_index.values()))


def chosen_groups(run: SeenRun, log: str, step: int, only: str, search: str) -> tuple[list[SeenGroup], int]:
    """Returns the step's groups that match the filter and the search, and the number of groups before filtering."""
    found = groups(run, log, step)
    if log == "validation":
        at_start = {group.task.get("task_id"): group.mean for group in _baseline_of(run, step)}
        for group in found:
            group.at_start = at_start.get(group.task.get("task_id"))
    return [group for group in found if FILTERS[only](group) and _mentions(group.episodes, search)], len(found)


def _baseline_of(run: SeenRun, step: int) -> list[SeenGroup]:
    """Returns the groups of the first evaluation with the same reward as `step`, if that was an earlier one."""
    lines = comparable_lines([line for line in run.all_lines if line["step"] <= step])
    first = next((line for line in lines if "val/reward" in line or "val/loss" in line), None)
    return groups(run, held_out_log(first), int(first["step"])) if first and first["step"] != step else []


def follow(run: SeenRun, task_id: str) -> list[tuple[int, SeenGroup]]:
    """Returns one validation task's group at each evaluation, or at evenly spaced ones if there are many."""
    steps = logged_steps(run, "validation")
    if len(steps) > _MOST_FOLLOWED:
        steps = [steps[index * (len(steps) - 1) // (_MOST_FOLLOWED - 1)] for index in range(_MOST_FOLLOWED)]
    found = ((step, group) for step in steps for group in groups(run, "validation", step))
    return [(step, group) for step, group in found if group.task.get("task_id") == task_id]


def made_tasks(run: SeenRun, until: int, search: str) -> Iterator[tuple[int, Record]]:
    """Yields each generated task that matches the search, with its step, from step `until` backwards."""
    for step in reversed([step for step in logged_steps(run, "tasks") if step <= until]):
        yield from ((step, row) for row in _records(run, "tasks", step) if _mentions(row, search))


def shown_messages(prompt: Any) -> list[Message]:
    return prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}] if prompt else []


def _records(run: SeenRun, log: str, step: int) -> Iterator[Record]:
    with suppress(FileNotFoundError):  # a resume may have just removed the file
        for line in run.file(f"{log}/{step_name(step)}.jsonl").read_bytes().splitlines():
            with suppress(ValueError):
                if isinstance(record := json.loads(line), dict):
                    yield record


def _mentions(value: Any, search: str) -> bool:
    if isinstance(value, dict):
        return any(_mentions(inner, search) for key, inner in value.items() if key not in ("role", "images"))
    if isinstance(value, list):
        return any(_mentions(inner, search) for inner in value)
    return not search or (isinstance(value, str) and search.casefold() in value.casefold())
