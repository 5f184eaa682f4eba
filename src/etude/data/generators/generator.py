"""Defines the base class for a user's own task generator."""

import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from etude.data.saved_values import tagged
from etude.types import Group, Task


class LentRandom(random.Random):
    """Marks the generator's `rng`, which the run seeds and which is therefore left out of the saved state."""


class TaskGenerator:
    """Subclass this and define `generate` to make your own tasks. The config's `kwargs` go to the constructor."""

    tasks: Sequence[Task] = ()
    """These are the training rows, followed by the generated tasks that are in the pool."""
    rng: random.Random
    """This is reseeded from the run's seed before each call, as are the global generators of `random` and NumPy."""

    def generate(self, groups: Sequence[Group]) -> list[Task]:
        """Returns new tasks. It is called with no groups before the first step, and then with each step's groups."""
        raise NotImplementedError(f"{type(self).__name__} defines no generate(self, groups)")

    def state_dict(self) -> dict[str, Any]:
        """Returns the state to save: by default, each attribute that is plain data, a task or a random generator."""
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
