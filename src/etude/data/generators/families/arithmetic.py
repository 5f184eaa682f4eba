"""Generates sums, differences and products."""

import random

from etude.data.expressions import expression_task, value_of
from etude.types import Task

_DIGIT, _TEEN, _TENS, _HUNDREDS = (1, 9), (10, 19), (10, 99), (100, 999)
# The choices for each operator, and the range of each operand.
_LEVELS = (
    (("+",), (_DIGIT, _DIGIT)),
    (("-*",), ((2, 12), (2, 9))),
    (("+-",), (_TEEN, _DIGIT)),
    (("+-",), (_TENS, _DIGIT)),
    (("+-",), (_TENS, _TENS)),
    (("+", "+-"), (_DIGIT, _DIGIT, _DIGIT)),
    (("*",), (_TENS, (2, 9))),
    (("+-",), (_HUNDREDS, _HUNDREDS)),
    (("*", "+-"), (_TENS, (2, 9), _TENS)),
    (("*",), (_TENS, _TENS)),
)
LEVELS = len(_LEVELS)


def arithmetic(level: int, rng: random.Random) -> Task:
    operators, ranges = _LEVELS[level]
    while True:
        first, *rest = (rng.randint(*bounds) for bounds in ranges)
        text = str(first) + "".join(f" {rng.choice(signs)} {n}" for signs, n in zip(operators, rest, strict=True))
        if value_of(text) >= 0:
            return expression_task(text)
