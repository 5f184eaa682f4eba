"""Keeps a bounded pool of generated tasks, without duplicates."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

from etude.data.generators.task_filter import TaskFilter
from etude.data.identity import prompt_hash
from etude.data.saved_values import as_json, from_json
from etude.errors import UserError
from etude.types import Task


class Pool:
    """Hands out the newest unused tasks first, and then those that were rolled out longest ago."""

    def __init__(self, size: int, task_filter: TaskFilter) -> None:
        self._size, self._task_filter = size, task_filter
        # Both map a prompt's hash to its task as JSON, which a generator cannot mutate and a checkpoint stores as is.
        self._unused: OrderedDict[int, str] = OrderedDict()
        self._used: OrderedDict[int, str] = OrderedDict()
        self._added = 0
        self._lines: list[str] = []
        """This caches the result of `lines` until the pool changes."""

    def __len__(self) -> int:
        return len(self._unused) + len(self._used)

    @property
    def unused(self) -> int:
        return len(self._unused)

    def lines(self) -> list[str]:
        self._lines = self._lines or [*self._used.values(), *self._unused.values()]
        return self._lines

    def knows(self, task: Task) -> bool:
        key = prompt_hash(task)
        return key in self._unused or key in self._used or self._task_filter.is_a_row(task)

    def is_sound(self, task: Task) -> bool:
        """True if `add` would accept the task without raising."""
        try:
            self._task_filter.why_dropped(self._task_filter.checked(task, "", ""))
        except UserError:
            return False
        return True

    def would_admit(self, task: Task) -> bool:
        return self.is_sound(task) and not self.knows(task) and self._task_filter.why_dropped(task) is None

    def add(self, made: Sequence[object], origin: str) -> list[Task | None]:
        """Adds tasks, and returns each as it was stored, or None if it was dropped.

        If one is broken, this raises and adds none.
        """
        new: dict[int, Task] = {}
        admitted: list[Task | None] = []
        for offered in made:
            task = self._task_filter.admit(offered, f"{origin}:{self._added + len(new)}", origin)
            if task and (self.knows(task) or prompt_hash(task) in new):
                task = self._task_filter.drop("repeated")
            if task and len(new) == self._size:
                task = self._task_filter.drop("no_room")
            if task:
                new[prompt_hash(task)] = task
            admitted.append(task)
        self._added, self._lines = self._added + len(new), []
        for key, task in reversed(new.items()):
            self._unused[key] = as_json(task)
            self._unused.move_to_end(key, last=False)
        while len(self) > self._size:
            # A backlog of unused tasks must not evict the used ones, or their duplicates would be accepted as new.
            if len(self._unused) > max(self._size // 2, len(new)):
                self._unused.popitem()
            else:
                self._used.popitem(last=False)
        return admitted

    def take(self, count: int) -> list[Task]:
        """Returns the next `count` tasks, or all of them if the pool has fewer."""
        chosen = list(islice(chain(self._unused.items(), self._used.items()), count))
        self._lines = []
        for key, line in chosen:
            self._unused.pop(key, None)
            self._used[key] = line
            self._used.move_to_end(key)
        return [from_json(line) for _, line in chosen]

    def state_dict(self) -> dict[str, Any]:
        parts = {"unplayed": self._unused, "played": self._used}
        return {name: {"hashes": list(part), "tasks": list(part.values())} for name, part in parts.items()} | {
            "added": self._added
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unused, self._used = (
            OrderedDict(zip(state[name]["hashes"], state[name]["tasks"], strict=True))
            for name in ("unplayed", "played")
        )
        self._added, self._lines = state["added"], []
