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
    """Find a hidden number from hints of "higher" and "lower". A win earns 1.

    With `advice`, each message also gives the middle of the numbers that are left. Without it, a very small model
    almost never tries the middle, so no reward can teach it to.
    """

    def __init__(self, highest: int = 7, advice: bool = False) -> None:
        self._highest, self._advises = highest, advice

    def start(self) -> str:
        self._hidden = self.rng.randint(1, self._highest)
        self._least, self._most = 1, self._highest
        return self._advised(f"Guess my number from 1 to {self._highest}. Say only a number.")

    def step(self, reply: str) -> tuple[str, float, bool]:
        if (found := re.search(r"[0-9]{1,9}", after_thinking(reply))) is None:
            return self._advised("Say a number."), 0.0, False
        if (guess := int(found[0])) == self._hidden:
            return "Right!", 1.0, True
        if guess < self._hidden:
            hint, self._least = "Higher.", max(self._least, guess + 1)
        else:
            hint, self._most = "Lower.", min(self._most, guess - 1)
        return self._advised(hint), 0.0, False

    def _advised(self, message: str) -> str:
        return f"{message} The middle is {(self._least + self._most) // 2}." if self._advises else message
