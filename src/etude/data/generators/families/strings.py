"""Generates puzzles about the letters of made-up words."""

import random

from etude.types import Task

# The puzzle, and the word's length.
_LEVELS = (("first", 4), ("last", 4), ("length", 5), ("count", 6), ("reverse", 3), ("reverse", 5), ("sort", 6))
LEVELS = len(_LEVELS)


def strings(level: int, rng: random.Random) -> Task:
    puzzle, length = _LEVELS[level]
    length = rng.randint(2, length + 3) if puzzle == "length" else length
    word = "".join(rng.choice("aeiou" if place % 2 else "bdfgklmnprstvz") for place in range(length))
    letter = rng.choice(word)
    question, answer = {
        "first": (f'What is the first letter of "{word}"?', word[0]),
        "last": (f'What is the last letter of "{word}"?', word[-1]),
        "length": (f'How many letters does "{word}" have?', len(word)),
        "count": (f'How many times does "{letter}" stand in "{word}"?', word.count(letter)),
        "reverse": (f'Write "{word}" backwards.', word[::-1]),
        "sort": (f'Write the letters of "{word}" in alphabetical order, as one word.', "".join(sorted(word))),
    }[puzzle]
    return Task(f"{question} Give only the answer.", str(answer))
