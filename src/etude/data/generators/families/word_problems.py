"""Generates arithmetic word problems whose answers are whole numbers."""

import random

from etude.types import Task

_OWNERS = ("farmer", "teacher", "baker", "child", "shopkeeper", "sailor", "painter", "gardener", "cook", "student")
_THINGS = (
    *("apples", "pencils", "marbles", "books", "coins", "eggs", "stamps", "shells"),
    *("cookies", "cards", "buttons", "oranges", "candles", "balloons", "stickers", "cups"),
)
_PLACES = ("box", "bag", "basket", "drawer", "jar", "crate")

_SUMS = (
    "A {owner} has {a} {things} and buys {b} more. How many {things} does the {owner} have now?",
    "There are {a} {things} in a {place}. A {owner} puts in {b} more. How many {things} are in the {place} now?",
    "A {owner} finds {a} {things} on Monday and {b} on Tuesday. How many {things} is that in total?",
    "I have {a} {things}, and a {owner} gives me {b} more. How many {things} do I have?",
    "One {place} holds {a} {things} and another holds {b}. How many {things} are there altogether?",
)
_DIFFERENCES = (
    "A {owner} has {a} {things} and gives away {b}. How many {things} does the {owner} have left?",
    "There are {a} {things} in a {place}. A {owner} takes out {b}. How many {things} are left in the {place}?",
    "I had {a} {things} and lost {b} of them. How many {things} do I have now?",
    "A shop had {a} {things} and sold {b}. How many {things} remain?",
)
_PRODUCTS = (
    "Each {place} holds {b} {things}. How many {things} are in {a} of them?",
    "A {owner} buys {a} packs of {things}, with {b} {things} in each pack. How many {things} is that in total?",
    "A {owner} collects {b} {things} every day. How many {things} does the {owner} collect in {a} days?",
)


# A second step, which changes what the first one left.
_THEN = (("Then {c} more come.", 1), ("Then {c} of them are given away.", -1))
# The largest number in a sum, the largest factor, and whether there is a second step.
_LEVELS = ((9, 9, False), (20, 12, False), (99, 20, False), (9, 9, True), (99, 20, True), (999, 99, True))
LEVELS = len(_LEVELS)


def word_problem(level: int, rng: random.Random) -> Task:
    """Returns a word problem. Level 0 stays within the sum and times tables, which a very small model has memorised."""
    largest, largest_factor, two_steps = _LEVELS[level]
    template = rng.choice(_SUMS + _DIFFERENCES + _PRODUCTS)
    a, b = (rng.randint(2, largest_factor if template in _PRODUCTS else largest) for _ in range(2))
    answer = a * b if template in _PRODUCTS else a + b
    if template in _DIFFERENCES:
        a, answer = answer, a
    words = {"owner": rng.choice(_OWNERS), "things": rng.choice(_THINGS), "place": rng.choice(_PLACES)}
    story = template.format(a=a, b=b, **words)
    if two_steps:
        (then, sign), c = rng.choice(_THEN), rng.randint(2, min(largest, answer))
        story = f"{story} {then.format(c=c)} How many {words['things']} are there in the end?"
        answer += sign * c
    return Task(story, str(answer))
