import textwrap

import pytest
from pydantic import TypeAdapter

from etude.config.reward import Rewards
from etude.rewards.grader import Grader
from etude.types import Episode, Group, Task, Trajectory


@pytest.fixture
def make_grader():
    graders = []

    def make(rewards, seed=0, **options):
        graders.append(Grader(TypeAdapter(Rewards).validate_python(rewards), seed, **options))
        return graders[-1]

    yield make
    for grader in graders:
        grader.close()


@pytest.fixture
def local_grader(make_grader):
    """Runs every reward in this process, for tests of what the grader does wherever its rewards run."""

    def make(rewards, seed=0, **options):
        settings = TypeAdapter(Rewards).validate_python(rewards)
        return make_grader([one.model_copy(update={"in_process": True}) for one in settings], seed, **options)

    return make


@pytest.fixture
def group():
    """Builds a group from replies. Each word is a token, with ids from 100."""

    def make(*replies, prompt="What is 3 + 4?", answer="7", **extra):
        episodes = []
        for reply in replies:
            count = len(reply.split())
            trajectory = Trajectory((1, 2, *range(100, 100 + count)), tuple(range(2, 2 + count)), (0.0,) * count)
            episodes.append(Episode((trajectory,), (), reply, "eos", policy_version=0))
        return Group(Task(prompt, answer, extra=extra), tuple(episodes))

    return make


@pytest.fixture
def rewards_of():
    def grade(grader, *groups, step=1, **options):
        graded, _ = grader.grade(groups, step, **options)
        return [episode.reward for group in graded for episode in group.episodes]

    return grade


@pytest.fixture
def write(tmp_path):
    def write_file(source, name="rewards.py"):
        (tmp_path / name).write_text(textwrap.dedent(source).lstrip("\n"))
        return str(tmp_path / name)

    return write_file


@pytest.fixture
def leaks(notes, capfd):
    """Lists the files of a run, and the kinds of message, that hold a text."""

    def find(folder, text):
        files = [str(file) for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]
        return files + ["log"] * (text in notes.text) + ["output"] * (text in "".join(capfd.readouterr()))

    return find
