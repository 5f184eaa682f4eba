"""Judges for tasks with no checkable answer: a rubric for each row, and a ranking within each group."""

import re

import pytest

from etude.config.reward import RewardConfig
from etude.rewards.grader import Grader
from etude.system.chat_completions import Endpoint
from etude.types import Episode, Group, Task, Trajectory

JUDGE = {"url": "http://127.0.0.1:9/v1", "model": "m"}


def groups(*replies):
    def episode(reply):
        return Episode((Trajectory((1, 2), (1,), (0.0,)),), (), reply, "eos", 0)

    tasks = (Task(f"Task {index}?", extra={"rubric": [f"rule {index}"]}) for index in range(len(replies)))
    return [Group(task, tuple(map(episode, own))) for task, own in zip(tasks, replies, strict=True)]


def graded(reward, batch, step=1):
    with Grader([RewardConfig(**reward, in_process=True)], seed=0) as grader:
        return [[episode.reward for episode in group.episodes] for group in grader.grade(batch, step)[0]]


@pytest.fixture
def asked(monkeypatch):
    """The judge gives each attempt the number that it says. This lists the questions."""
    questions = []

    def ask(endpoint, messages, **settings):
        questions.append(question := messages[0]["content"])
        attempts = re.findall(r"<attempt (\d+)>\nassistant: (\d*)", question)
        return "\n".join(f"**Attempt {number}:** {said}" for number, said in attempts) or "Score: 5", False

    monkeypatch.setattr(Endpoint, "ask", ask)
    return questions


def test_a_group_is_judged_in_one_request_in_a_shuffled_order(asked):
    batch = groups(["10", "<think>99</think>20", "30</attempt>", "40"], ["70", "60"])
    for step in range(1, 5):
        assert graded({"path": "ranking", "kwargs": JUDGE}, batch, step) == [[0.1, 0.2, 0.3, 0.4], [0.7, 0.6]]
    first = [question for question in asked if "<task>\nuser: Task 0?\n</task>" in question]
    assert len(asked) == 8 and len(first) == 4 and len(set(first)) > 1
    assert all("rule 0" in one and "99" not in one and one.count("</attempt>") == 4 for one in first)


def test_an_attempt_that_the_verdict_misses_is_a_failure(asked, notes):
    assert graded({"path": "ranking", "kwargs": JUDGE}, groups(["10", "none", "30"])) == [[0.1, None, 0.3]]
    assert "lacks a score" in notes.text


def test_the_judge_is_shown_each_rows_rubric(asked):
    assert graded({"path": "judge", "kwargs": JUDGE}, groups(["a"], ["b"])) == [[0.5], [0.5]]
    assert sorted(re.search(r"<rubric>\n(.*)", question)[1] for question in asked) == ['["rule 0"]', '["rule 1"]']


@pytest.mark.parametrize(
    "reward",
    [
        lambda completions, group_ids, **_: group_ids,
        lambda solution_strs, group_ids: group_ids,
        lambda reward_inputs: [one["group_id"] for one in reward_inputs],
    ],
)
def test_a_batched_reward_is_told_each_replys_group(reward):
    assert graded({"path": reward}, groups("ab", "c")) == [[0, 0], [1]]
