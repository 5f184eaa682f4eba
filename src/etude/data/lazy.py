"""A sequence of tasks that are read when they are asked for."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import overload

from etude.types import Task


class LazyTasks(Sequence[Task]):
    @abstractmethod
    def read(self, place: int) -> Task:
        """`place` is within the length, and not negative."""

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        places = range(len(self))[index]
        return self.read(places) if isinstance(places, int) else list(map(self.read, places))
