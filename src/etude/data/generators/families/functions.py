"""Generates requests for one-line Python functions, each with asserts for the `code` reward."""

import random
from collections.abc import Callable
from typing import Any

from etude.types import Task

LEVELS = 1
_TESTS = 6
_NAMES = ("solve", "compute", "answer", "calc", "result", "func", "get", "run")
# Maps a description to its parameter, and to the function of that parameter and of a constant.
_FUNCTIONS: dict[str, tuple[str, Callable[[Any, int], Any]]] = {
    "n plus {k}": ("n", lambda n, k: n + k),
    "{k} minus n": ("n", lambda n, k: k - n),
    "the remainder of n divided by {k}": ("n", lambda n, k: n % k),
    "the square of n, plus {k}": ("n", lambda n, k: n * n + k),
    "the larger of n and {k}": ("n", max),
    "the sum of the list xs, times {k}": ("xs", lambda xs, k: sum(xs) * k),
    "the largest item of the list xs, minus {k}": ("xs", lambda xs, k: max(xs) - k),
    "the list xs with {k} added to each item": ("xs", lambda xs, k: [x + k for x in xs]),
    "the items of the list xs that are above {k}": ("xs", lambda xs, k: [x for x in xs if x > k]),
    "the string s repeated {k} times": ("s", lambda s, k: s * k),
    "the length of the string s, plus {k}": ("s", lambda s, k: len(s) + k),
    "the first {k} characters of the string s": ("s", lambda s, k: s[:k]),
}


def functions(level: int, rng: random.Random) -> Task:
    (description, (parameter, function)), name = rng.choice(list(_FUNCTIONS.items())), rng.choice(_NAMES)
    constant = rng.randint(2, 30)
    # The arguments lie on both sides of the constant, so that no simpler function passes.
    sizes = [rng.randint(1, constant - 1) if index % 2 else constant + rng.randint(1, 20) for index in range(_TESTS)]
    choices: dict[str, list[Any]] = {
        "n": sizes,
        "xs": [rng.sample(sizes, 4) for _ in sizes],
        "s": ["".join(rng.choices("abcdef", k=size)) for size in sizes],
    }
    tests = [f"assert {name}({given!r}) == {function(given, constant)!r}" for given in choices[parameter]]
    prompt = f"Write a Python function {name}({parameter}) that returns {description.format(k=constant)}."
    return Task(prompt, extra={"test_list": tests})
