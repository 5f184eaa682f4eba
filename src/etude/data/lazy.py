"""Defines a sequence of tasks that reads each one only when it is accessed."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import overload

from etude.types import Task


class LazyTasks(Sequence[Task]):
    @abstractmethod
    def read(self, place: int) -> Task:
        """Returns the task at `place`, which is in range and not negative."""

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        places = range(len(self))[index]
        return self.read(places) if isinstance(places, int) else list(map(self.read, places))
