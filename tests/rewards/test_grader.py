import json
import random
from dataclasses import replace

import pytest
from pydantic import TypeAdapter, ValidationError

from etude.config.reward import RewardConfig, Rewards
from etude.errors import RunError, UserError
from etude.types import Task

REWARDS = TypeAdapter(Rewards)


def as_number(reply, task):
    return None if reply == "pass" else float(reply)


def test_a_list_is_a_weighted_sum_and_each_part_is_logged(make_grader, group):
    grader = make_grader(["math", {"path": "format", "weight": 0.25}, lambda reply, task: {"a": 1, "b": -1}])
    [graded], metrics = grader.grade([group("<think>Hm.</think><answer>7</answer>", "7", "8", "9")], 1)
    assert [episode.reward for episode in graded.episodes] == [1.25, 1.0, 0.0, 0.0]
    assert graded.episodes[0].scores == {"math": 1, "format": 1, "lambda": 0, "lambda/a": 1, "lambda/b": -1}
    assert metrics == {
        "reward/errors": 0,
        "reward/math": 0.5,
        "reward/format": 0.25,
        "reward/lambda": 0,
        "reward/lambda/a": 1,
        "reward/lambda/b": -1,
    }


def test_rewards_with_one_name_are_kept_apart(local_grader, group):
    _, metrics = local_grader([lambda reply, task: 1, lambda reply, task: 2]).grade([group("7")], 1)
    assert metrics == {"reward/errors": 0, "reward/lambda": 1, "reward/lambda_2": 2}


def test_errors_are_counted_apart_from_abstentions_and_wrong_answers(make_grader, group, caplog):
    [graded], metrics = make_grader(as_number).grade([group("-1", "-0.5", "pass", "0", "x", "nan", "inf", "0")], 1)
    assert [episode.reward for episode in graded.episodes] == [-1, -0.5, None, 0, None, None, None, 0]
    assert metrics == {"reward/errors": 3, "reward/as_number": pytest.approx((-1.5 - 3) / 7)}
    [warning] = caplog.messages
    assert "in as_number" in warning and "could not convert string to float: 'x'" in warning
    assert "conventions.py" not in warning


def test_an_error_in_one_part_voids_the_episode_and_an_abstention_does_not(local_grader, group, rewards_of):
    assert rewards_of(local_grader([as_number, lambda reply, task: 10]), group("1", "pass", "x")) == [11, 10, None]


def counted(grader, *groups):
    return [episode.counted_reward for graded in grader.grade(groups, 1)[0] for episode in graded.episodes]


def test_a_failure_counts_as_the_worst_of_its_batch(local_grader, group):
    grader = local_grader(as_number)
    assert counted(grader, group("1", "x", "pass"), group("-2", "3")) == [1, -2, None, -2, 3]
    assert counted(grader, group("101", "100", "x")) == [101, 100, 100]
    [graded], metrics = grader.grade([group("1", "1", "1", "x")], 1)
    assert (graded.episodes[3].counted_reward, metrics["reward/as_number"]) == (0, 0.75)
    assert graded.informative and graded.solve_rate() == 0.75


def test_a_failure_escapes_no_penalty(local_grader, group):
    size = {"path": lambda reply, task: len(reply), "weight": -1}
    assert counted(local_grader([as_number, size]), group("1", "0", "x" * 9)) == [
        0,
        -1,
        -9,
    ]
    grader = local_grader({"path": as_number, "weight": -1})
    assert counted(grader, group("0", "4", "x")) == [0, -4, -4]
    assert grader.grade([group("0", "4", "x", "4")], 2)[1]["reward/as_number"] == 3


def test_an_episode_that_broke_its_environment_is_a_failure(local_grader, group):
    made = group("1", "0", "1")
    broken = replace(made, episodes=(*made.episodes[:2], replace(made.episodes[2], stop="error")))
    assert counted(local_grader(as_number), broken) == [1, 0, 0]


def test_a_score_too_large_to_average_is_an_error(local_grader, group, caplog):
    [graded], metrics = local_grader(as_number).grade([group("1e308", "1e308", *"010")], 1)
    assert [episode.reward for episode in graded.episodes] == [None, None, 0, 1, 0] and metrics["reward/errors"] == 2
    assert "1e+308, which is not a finite number between" in caplog.text


def test_probe_shows_the_gold_answer_that_a_peers_function_gets(local_grader):
    task = Task("?", "72", extra={"answer": "48 + 24\n#### 72"})
    rewards = [lambda completions, answer, **_: [0] * len(answer), lambda solution_str, ground_truth: 0]
    grader = local_grader(rewards)
    trl, verl = grader.probe(task)[:2]
    assert trl.endswith(r"gets answer='48 + 24\n#### 72'") and verl.endswith("gets ground_truth='72'")
    assert not grader.reads_task_answer


def test_a_first_batch_that_fails_throughout_stops_the_run(local_grader, group):
    with pytest.raises(RunError, match=r"(?s)every episode.*Traceback.*'x'"):
        local_grader(as_number).grade([group("x", "y")], 1)


def test_a_missing_answer_is_not_a_silent_zero(local_grader, group):
    with pytest.raises(RunError, match="answer_key"):
        local_grader("math").grade([group("7", answer=None)], 1)


def test_errors_that_persist_stop_the_run_at_the_same_step_after_a_resume(local_grader, group):
    grader = local_grader(as_number)
    for step, replies in enumerate([("1", "x"), ("x", "x"), ("1", "2"), ("1", "first"), ("y", "y")], start=1):
        grader.grade([group(*replies)], step)
        grader.grade([group("1")], step, validation=True)
    resumed = local_grader(as_number)
    resumed.load_state_dict(json.loads(json.dumps(grader.state_dict())))
    for one in (grader, resumed):
        with pytest.raises(RunError, match=r"(?s)3 training batches in a row.*'first'"):
            one.grade([group("z", "z")], 6)


def test_a_part_that_never_varies_is_reported_once(local_grader, group, caplog):
    grader = local_grader(["math", "format", {"path": lambda reply, task: None, "name": "silent"}])
    for step in range(1, 8):
        grader.grade([group("7", "8")], step)
    assert [message.split(" never varies")[0] for message in caplog.messages] == [
        "Reward part format",
        "Reward part silent",
    ]


@pytest.mark.parametrize("module", ["random", "numpy.random"])
def test_a_random_reward_depends_on_seed_step_and_position_only(module, write, make_grader, group, rewards_of):
    path = write(f"import {module}\ndef reward(reply, task): return {module}.random()")
    grader, same = make_grader(path), group("a", "a", "a", "a")
    first = rewards_of(grader, same)
    others = rewards_of(grader, same, step=2) + rewards_of(grader, same, validation=True)
    assert len({*first, *others, *rewards_of(make_grader(path, seed=1), same)}) == 16
    assert rewards_of(grader, same) == first
    assert rewards_of(make_grader({"path": path, "concurrency": 2}), same) == first
    state = random.getstate()
    assert rewards_of(make_grader({"path": path, "in_process": True}), same) == first
    assert random.getstate() == state


def test_the_replies_that_break_a_batch_are_found_and_the_rest_still_compared(make_grader, group, rewards_of):
    def rank(completions, **kwargs):
        numbers = [int(one) for one in completions]
        return [sorted(numbers).index(number) for number in numbers]

    assert rewards_of(make_grader(rank), group("9", "x", "5"), group("1", "2")) == [1, None, 0, 0, 1]


def test_a_batch_that_only_fails_whole_is_reported(local_grader, group, rewards_of, caplog):
    assert rewards_of(local_grader(lambda completions: [0, 1]), group("a", "b"), group("c", "d")) == [0, 1, 0, 1]
    assert "2 scores for 4 replies" in caplog.text


def test_no_groups_is_no_error(local_grader):
    assert local_grader(["math", lambda completions: 1 / 0]).grade([], 1) == ([], {"reward/errors": 0})


def test_probe_shows_a_gold_and_a_wrong_answer(local_grader):
    grader = local_grader("math")
    before = grader.state_dict()
    assert grader.probe(Task("?", "18")) == [
        "math: etude convention, weight 1",
        'gold answer "18" scores 1',
        'wrong answer "28" scores 0',
    ]
    assert grader.state_dict() == before


@pytest.mark.parametrize("form", [r"\\boxed\{%s\}", "#### %s", r"<think>.*</think>\s*<answer>%s</answer>"])
def test_probe_does_not_accuse_a_reward_that_insists_on_a_form(form, local_grader):
    grader = local_grader({"path": "regex", "kwargs": {"pattern": form % r"(?P<answer>\d+)"}})
    assert [line[-8:] for line in grader.probe(Task("?", "18"))[1:]] == ["scores 1", "scores 0"]


@pytest.mark.parametrize(
    ("reward", "message"), [("format", "tie"), (lambda reply, task: task.answer not in reply, "beats the gold")]
)
def test_probe_warns_when_the_gold_answer_gains_nothing(reward, message, local_grader):
    last = local_grader(reward).probe(Task("?", "18"))[-1]
    assert last.startswith("warning:") and message in last


def test_probe_without_a_gold_answer_still_runs_the_reward(local_grader):
    assert "no gold answer" in local_grader("length").probe(Task("?"))[-1]
    with pytest.raises(UserError, match="answer_key"):
        local_grader("math").probe(Task("?"))


def test_probe_shows_the_users_part_of_a_traceback(write, make_grader):
    path = write("def reward(reply, task):\n    return task.extra['level']")
    with pytest.raises(UserError, match=r"(?s)rewards\.py\", line 2.*KeyError: 'level'") as caught:
        make_grader(path).probe(Task("?", "18"))
    assert str(caught.value).count("File ") == 1


def test_every_short_form_of_the_config_means_the_same():
    forms = ["math", ["math"], {"path": "math"}, [{"path": "math"}], RewardConfig(path="math")]
    assert [REWARDS.validate_python(form) for form in forms] == [(RewardConfig(path="math"),)] * len(forms)


def test_the_config_loads_back_equal_and_names_a_callable():
    rewards = REWARDS.validate_python(["math", {"path": "a.py:f", "weight": 2, "kwargs": {"k": [1]}}])
    assert REWARDS.validate_json(REWARDS.dump_json(rewards)) == rewards
    assert RewardConfig(path=json.loads).model_dump(mode="json")["path"] == "<callable json.loads>"


def test_an_object_among_the_kwargs_is_saved_by_name_and_must_be_passed_again(make_grader):
    saved = RewardConfig(path="math", kwargs={"require_marked": object()}).model_dump(mode="json")
    with pytest.raises(UserError, match=r"<object builtins\.object>.*again from Python"):
        make_grader(saved)


def test_the_config_knows_its_file():
    paths = ["x/a.py:f", "x/a.py", "C:/x/a.py", "math", "package.py_tools:f", len]
    assert [str(RewardConfig(path=path).file) for path in paths] == ["x/a.py", "x/a.py", "C:/x/a.py", *["None"] * 3]


@pytest.mark.parametrize("value", ["", 3, {"path": 3}, {"path": "math", "timeout": 0}, {"path": "math", "wait": 1}])
def test_a_malformed_config_is_refused(value):
    with pytest.raises(ValidationError):
        REWARDS.validate_python(value)
