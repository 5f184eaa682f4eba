"""A bounded store of made tasks, each there once."""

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
    """The newest unplayed tasks come first, and then those that were played longest ago."""

    def __init__(self, size: int, task_filter: TaskFilter) -> None:
        self._size, self._task_filter = size, task_filter
        # By the prompt's hash. As text, which no generator can change and which a checkpoint holds as it is.
        self._unplayed: OrderedDict[int, str] = OrderedDict()
        self._played: OrderedDict[int, str] = OrderedDict()
        self._added = 0
        self._lines: list[str] = []
        """Kept until the pool changes."""

    def __len__(self) -> int:
        return len(self._unplayed) + len(self._played)

    @property
    def unplayed(self) -> int:
        return len(self._unplayed)

    def lines(self) -> list[str]:
        self._lines = self._lines or [*self._played.values(), *self._unplayed.values()]
        return self._lines

    def knows(self, task: Task) -> bool:
        key = prompt_hash(task)
        return key in self._unplayed or key in self._played or self._task_filter.is_a_row(task)

    def is_sound(self, task: Task) -> bool:
        """Whether `add` would take it without an error."""
        try:
            self._task_filter.why_dropped(self._task_filter.checked(task, "", ""))
        except UserError:
            return False
        return True

    def would_admit(self, task: Task) -> bool:
        return self.is_sound(task) and not self.knows(task) and self._task_filter.why_dropped(task) is None

    def add(self, made: Sequence[object], origin: str) -> list[Task | None]:
        """Each as it was admitted, or None. If one is broken, this raises and none is added."""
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
            self._unplayed[key] = as_json(task)
            self._unplayed.move_to_end(key, last=False)
        while len(self) > self._size:
            # A backlog must not push out the played tasks, or their copies would pass for new.
            if len(self._unplayed) > max(self._size // 2, len(new)):
                self._unplayed.popitem()
            else:
                self._played.popitem(last=False)
        return admitted

    def take(self, count: int) -> list[Task]:
        """Fewer, if there are not so many."""
        chosen = list(islice(chain(self._unplayed.items(), self._played.items()), count))
        self._lines = []
        for key, line in chosen:
            self._unplayed.pop(key, None)
            self._played[key] = line
            self._played.move_to_end(key)
        return [from_json(line) for _, line in chosen]

    def state_dict(self) -> dict[str, Any]:
        parts = {"unplayed": self._unplayed, "played": self._played}
        return {name: {"hashes": list(part), "tasks": list(part.values())} for name, part in parts.items()} | {
            "added": self._added
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unplayed, self._played = (
            OrderedDict(zip(state[name]["hashes"], state[name]["tasks"], strict=True))
            for name in ("unplayed", "played")
        )
        self._added, self._lines = state["added"], []
