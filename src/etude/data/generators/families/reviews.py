"""Generates the first words of film reviews. They have no answer: a reward judges the model's continuation."""

import random

from etude.types import Task

LEVELS = 1

# One token a word in GPT-2's vocabulary, so that all the prompts of a step are sampled as one batch.
_PREFIXES = ("I thought", "I found", "In short", "To me", "For me", "Overall ,", "Honestly ,", "In all")
_WHICH = ("this", "the", "that", "his", "her", "their")
_KINDS = ("new", "old", "long", "short", "latest", "first", "second", "French", "British", "little", "quiet", "big")
_THINGS = ("film", "movie", "drama", "comedy", "sequel", "script", "ending", "story", "series", "thriller", "remake")


def review_prefix(level: int, rng: random.Random) -> Task:
    words = [rng.choice(choices) for choices in (_PREFIXES, _WHICH, _KINDS, _THINGS, ("was", "is"))]
    return Task(" ".join(words).replace(" ,", ","))
