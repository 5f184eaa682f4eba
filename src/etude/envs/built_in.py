"""Defines the built-in tools, and the game that a recipe uses."""

import re

from etude.chat.thoughts import after_thinking
from etude.data.expressions import value_of
from etude.envs.base import Env
from etude.system import sandbox


def calculator(expression: str) -> str:
    """Computes + - * / on whole numbers."""
    value = value_of(expression)
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.12g}"


def python(code: str) -> str:
    """Runs a Python program and returns what it prints."""
    result = sandbox.run(code, sandbox.Limits())
    ending = f"[stopped at the limit on {result.exceeded}]" if result.exceeded else ""
    return (result.stdout + result.stderr + ending).strip() or "[it printed nothing]"


class Guessing(Env):
    """Find a hidden number from hints. A win earns 1."""

    def __init__(self, highest: int = 7) -> None:
        self._highest = highest

    def start(self) -> str:
        self._hidden = self.rng.randint(1, self._highest)
        return f"Guess my number from 1 to {self._highest}. Say only a number."

    def step(self, reply: str) -> tuple[str, float, bool]:
        if (guess := re.search(r"[0-9]{1,9}", after_thinking(reply))) is None:
            return "Say a number.", 0.0, False
        if int(guess[0]) == self._hidden:
            return "Right!", 1.0, True
        return "Higher." if int(guess[0]) < self._hidden else "Lower.", 0.0, False
