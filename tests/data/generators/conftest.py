import json

import pytest

from etude.loading.plan import make_plan
from etude.types import Episode, Group


@pytest.fixture
def task_sources(runs):
    """Returns a function that builds a run's TaskSources, with no data files unless the changes name them."""

    def make(changes):
        return make_plan(runs.config({"data.train_files": None, "data.val_files": None} | changes)).sources

    return make


@pytest.fixture
def rolled_out():
    """Returns a function that makes a group of eight for each task, in which `solved(task)` replies are right."""

    def roll_out(tasks, solved):
        counts = [solved(task) for task in tasks]
        episodes = [tuple(Episode((), (), "", "eos", 0, reward=float(n < count)) for n in range(8)) for count in counts]
        return [Group(*pair) for pair in zip(tasks, episodes, strict=True)]

    return roll_out


@pytest.fixture
def logged():
    def read(folder, log, step):
        return [json.loads(line) for line in (folder / log / f"step-{step:06d}.jsonl").read_text().splitlines()]

    return read
