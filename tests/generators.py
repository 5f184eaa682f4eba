"""Generators as a user would write them."""

import random
from collections import Counter

import numpy as np

import etude


class Remixing(etude.TaskGenerator):
    """Draws on each source of chance, on the replies, on the known tasks, and on state of several kinds."""

    def __init__(self):
        self.own_rng = random.Random(5)
        self.lengths = Counter()
        self.used = set()

    def generate(self, groups):
        self.lengths.update(len(episode.reply) for group in groups for episode in group.episodes)
        self.used.add((len(self.used), self.rng.choice(self.tasks).prompt))
        draws = [self.own_rng.randrange(99), self.rng.randrange(99), random.randrange(99), np.random.randint(99)]
        return [etude.Task(f"{draw} {sum(self.lengths)} {max(self.used)[1][:4]}", draw) for draw in draws]


class Counting(etude.TaskGenerator):
    def __init__(self, each=1, fail_at=None):
        self.each, self.fail_at = each, fail_at
        self.calls = 0

    def generate(self, groups):
        self.calls += 1
        if self.calls == self.fail_at:
            raise KeyError("no such thing")
        rewards = sum(episode.reward for group in groups for episode in group.episodes)
        return [etude.Task(f"call {self.calls} task {n} {rewards:.2f}", n) for n in range(self.each)]


class Stranger:
    def generate(self, groups):
        return []


def nested(level, rng, sign="+"):
    return etude.Task(f"{level}{sign}{rng.randrange(10**6)}?", level)
