"""The base class for a user's own maker of tasks."""

import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from etude.data.saved_values import tagged
from etude.types import Group, Task


class LentRandom(random.Random):
    """The run seeds it, so it is no part of a generator's state."""


class TaskGenerator:
    """Subclass it, and define `generate`. The config's `kwargs` go to the constructor."""

    tasks: Sequence[Task] = ()
    """The training rows, followed by the made tasks that are in the pool."""
    rng: random.Random
    """Seeded anew for each call from the run's seed, as are the global generators of `random` and NumPy."""

    def generate(self, groups: Sequence[Group]) -> list[Task]:
        """Called once before the first step with no groups, and then after each step with that step's."""
        raise NotImplementedError(f"{type(self).__name__} defines no generate(self, groups)")

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint holds. By default, each attribute that is plain data, a task or a random generator."""
        state = {}
        shared = (pair for kind in type(self).__mro__[-2::-1] for pair in vars(kind).items())
        mutable = {name: value for name, value in shared if isinstance(value, list | set | dict) and name[:2] != "__"}
        for name, value in (mutable | vars(self)).items():
            with suppress(TypeError):
                tagged(value)
                state[name] = value
        return {name: value for name, value in state.items() if not isinstance(value, LentRandom)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
