"""What the training loop asks of every algorithm."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from etude.types import Group, Stateful, UpdateResult

Advantages = TypeVar("Advantages")


class Algorithm(Stateful, Protocol[Advantages]):
    def advantages(self, groups: Sequence[Group]) -> Advantages:
        """Works out all that is fixed before the weights move: advantages, or offline the reference's log-probs."""

    def update(self, advantages: Advantages, step: int) -> UpdateResult:
        """Takes the step's optimiser updates."""
