"""Generates questions that compare numbers, or ask for the one at a given rank."""

import random

from etude.types import Task

# Each level gives how many numbers there are, their upper bound, and the highest rank that is asked for.
_LEVELS = ((2, 20, 1), (2, 99, 1), (3, 99, 1), (5, 99, 1), (4, 99, 2), (6, 999, 2), (8, 999, 4))
_PLACES = ("", "second ", "third ", "fourth ")
LEVELS = len(_LEVELS)


def sorting(level: int, rng: random.Random) -> Task:
    count, largest, furthest = _LEVELS[level]
    numbers, from_top = rng.sample(range(1, largest + 1), count), rng.random() < 0.5
    answers = sorted(numbers, reverse=from_top)
    if count == 2:
        return Task(f"Which is {'larger' if from_top else 'smaller'}, {numbers[0]} or {numbers[1]}?", str(answers[0]))
    place, listed = rng.randrange(furthest > 1, furthest), ", ".join(map(str, numbers))
    return Task(
        f"Which of {listed} is the {_PLACES[place]}{'largest' if from_top else 'smallest'}?", str(answers[place])
    )
