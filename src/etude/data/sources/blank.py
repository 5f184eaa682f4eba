"""Supplies blank tasks for an environment that needs no data. Each task only seeds the start of an episode."""

from collections.abc import Sequence
from typing import Any

from etude.types import Group, RolloutBatch, Task


def blank_task(stream: int | str, number: int) -> Task:
    name = f"env:{stream}:{number}"
    return Task(name, id=name, origin="env")


class BlankTasks:
    def __init__(self, seed: int) -> None:
        self._seed, self._taken = seed, 0

    def take(self, count: int) -> list[Task]:
        self._taken += count
        return [blank_task(self._seed, number) for number in range(self._taken - count, self._taken)]

    def observe(self, groups: Sequence[Group]) -> RolloutBatch:
        return RolloutBatch()

    def suspend_batch(self) -> Any:
        return None

    def resume_batch(self, suspended: Any, /) -> None:
        """Does nothing, since `observe` needs to know nothing of a batch."""

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self._taken = state["taken"]
