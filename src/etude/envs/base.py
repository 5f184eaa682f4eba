"""Defines the base class for a user's environment, and the adapter for Gymnasium environments."""

import random
from collections.abc import Callable
from typing import Any

from etude.chat.thoughts import split_thoughts
from etude.errors import require_extra
from etude.system.user_code import load_object
from etude.types import Message, Task


class Env:
    """Subclass this to write an environment.

    Each episode gets its own instance, built from the config's `kwargs`. `start` and `step` may be async.
    """

    task: Task
    """This is the row or generated task that is being rolled out. In a run without data it is a blank task."""
    rng: random.Random
    """This generator is seeded from the task, so that all the episodes of a group start alike."""

    def start(self) -> str | list[Message]:
        """Returns the episode's first prompt. By default, that is the task's prompt."""
        return self.task.prompt

    def step(self, reply: str) -> tuple[str | list[Message], float, bool]:
        """Returns what the model is told next, this turn's reward, and whether the episode is over."""
        raise NotImplementedError(f"{type(self).__name__} defines no step(self, reply)")

    def close(self) -> Any:
        """Releases the environment's resources. It is called once, however the episode ends."""


class GymEnv(Env):
    """A Gymnasium environment, played in words. Each function may be given as `file.py:name`."""

    def __init__(
        self,
        id: str,
        describe: str | Callable[[Any], str],
        parse: str | Callable[[str], Any],
        rules: str = "",
        invalid_reward: float = 0.0,
        **options: Any,
    ) -> None:
        """`parse` gives None, or raises ValueError, for a reply that is no action. `options` go to `gymnasium.make`."""
        require_extra("gymnasium", "gymnasium", "rollout.env")
        import gymnasium

        self._describe, self._parse = (_function(given) for given in (describe, parse))
        self._rules, self._invalid_reward = rules, invalid_reward
        self._world = gymnasium.make(id, **options)

    def start(self) -> str:
        observation, _ = self._world.reset(seed=self.rng.randrange(2**31))
        self._seen = str(self._describe(observation))
        return f"{self._rules}\n\n{self._seen}".lstrip()

    def step(self, reply: str) -> tuple[str, float, bool]:
        parts = split_thoughts(reply)
        only_thinks = parts.unfinished_at is not None and not parts.said
        try:
            action = None if only_thinks else self._parse(reply[: parts.unfinished_at])
        except ValueError:
            action = None
        if action is None or action not in self._world.action_space:
            return f"That is not a valid action. {self._seen}", self._invalid_reward, False
        observation, reward, ended, cut_short, _ = self._world.step(action)
        self._seen = str(self._describe(observation))
        return self._seen, float(reward), bool(ended or cut_short)

    def close(self) -> None:
        self._world.close()


def _function(given: str | Callable[..., Any]) -> Any:
    return load_object(given) if isinstance(given, str) else given
