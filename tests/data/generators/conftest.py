import json

import pytest

from etude.loading.plan import make_plan
from etude.types import Episode, Group


@pytest.fixture
def supply(runs):
    """Without files, unless the changes name them."""

    def make(changes):
        return make_plan(runs.config({"data.train_files": None, "data.val_files": None} | changes)).supply

    return make


@pytest.fixture
def played():
    """Groups of eight, of which `solved(task)` replies are right."""

    def play(tasks, solved):
        counts = [solved(task) for task in tasks]
        episodes = [tuple(Episode((), (), "", "eos", 0, reward=float(n < count)) for n in range(8)) for count in counts]
        return [Group(*pair) for pair in zip(tasks, episodes, strict=True)]

    return play


@pytest.fixture
def logged():
    def read(folder, log, step):
        return [json.loads(line) for line in (folder / log / f"step-{step:06d}.jsonl").read_text().splitlines()]

    return read
