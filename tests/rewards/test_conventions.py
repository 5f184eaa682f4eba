"""Each convention, from its function to the graded groups. A reward that is a file runs in a worker process."""

import functools
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from etude.errors import RunError, UserError

CHAT = [{"role": "user", "content": "What is 3 + 4?"}]


def scores_of(grader, *groups):
    graded, _ = grader.grade(groups, 1)
    return [dict(episode.scores) for group in graded for episode in group.episodes]


@pytest.mark.parametrize("prefix", ["", "async "])
def test_etude(prefix, write, make_grader, group, rewards_of):
    path = write(f"""
        {prefix}def reward(reply, task, bonus=0.0):
            return None if reply == "pass" else (reply == task.answer) * task.extra["level"] + bonus
    """)
    grader = make_grader({"path": path, "kwargs": {"bonus": 0.5}})
    assert rewards_of(grader, group("7", "8", "pass", level=2)) == [2.5, 0.5, None]


def test_etude_parts_are_summed_unless_one_is_the_total(local_grader, group):
    grader = local_grader({"path": lambda reply, task: json.loads(reply), "name": "mine"})
    replies = ['{"right": 1, "tidy": 0.5, "unsure": null}', '{"reward": 3, "right": 1, "note": "text"}']
    assert scores_of(grader, group(*replies)) == [{"mine": 1.5, "right": 1, "tidy": 0.5}, {"mine": 3, "right": 1}]


@pytest.mark.parametrize("prefix", ["", "async "])
def test_verl(prefix, write, make_grader, group):
    path = write(f"""
        {prefix}def compute_score(data_source, solution_str, ground_truth, extra_info=None, scale=1):
            assert data_source == "sums"
            right = int(solution_str) == ground_truth["target"]
            return {{"score": scale * right + extra_info.pop("index"), "acc": right, "pred": solution_str}}
    """)
    row = {"data_source": "sums", "reward_model": {"ground_truth": {"target": 7}}, "extra_info": {"index": 10}}
    grader = make_grader({"path": f"{path}:compute_score", "kwargs": {"scale": 2}})
    assert scores_of(grader, group("7", "8", **row)) == [
        {"compute_score": 12, "acc": 1},
        {"compute_score": 10, "acc": 0},
    ]


@pytest.mark.parametrize("parameters", ["solution_str, ground_truth, method='strict'", "predict_str, ground_truth"])
def test_verl_scorers_for_one_data_set(parameters, write, make_grader, group, rewards_of):
    path = write(f"def compute_score({parameters}): return {parameters.split(',')[0]} == ground_truth")
    assert rewards_of(make_grader(path), group("7", "8")) == [1, 0]


@pytest.mark.parametrize("prefix", ["", "async "])
def test_easyr1_batch_in_a_file_called_math(prefix, write, make_grader, group):
    source = f"""
        import math

        {prefix}def compute_score(reward_inputs, weight=1):
            right = [one["response"][-1] == one["ground_truth"] for one in reward_inputs]
            sizes = [math.sqrt(one["response_length"]) for one in reward_inputs]
            return [{{"overall": weight * a, "size": b}} for a, b in zip(right, sizes)]
    """
    grader = make_grader({"path": write(source, "math.py"), "kwargs": {"weight": 3}})
    assert scores_of(grader, group("it must be 7", "8")) == [{"math": 3, "size": 2}, {"math": 0, "size": 1}]


def test_verl_batch_manager(local_grader, group, rewards_of):
    def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
        return [{"score": said == gold} for said, gold in zip(solution_strs, ground_truths, strict=True)]

    assert rewards_of(local_grader(compute_score), group("7", "8")) == [1, 0]


def test_easyr1_sequential(write, make_grader, group, rewards_of):
    path = write("""
        REWARD_TYPE = "sequential"

        def compute_score(item):
            return {"overall": item["response"] == item["ground_truth"]}
    """)
    assert rewards_of(make_grader(path), group("7", "8")) == [1, 0]


def test_easyr1_sequential_passed_as_a_callable(make_grader, group, rewards_of):
    module = {"__name__": "__main__"}
    exec("REWARD_TYPE = 'sequential'\ndef score(item): return {'overall': item['response_length']}", module)
    assert rewards_of(make_grader(module["score"]), group("a b", "c")) == [2, 1]


def test_easyr1_with_two_lists(write, make_grader, group, rewards_of):
    path = write(
        "def compute_score(said, ground_truths): return [{'overall': a == b} for a, b in zip(said, ground_truths)]"
    )
    assert rewards_of(make_grader(path), group("7", "8")) == [1, 0]


@pytest.mark.parametrize("prefix", ["", "async "])
def test_trl(prefix, write, make_grader, group):
    path = write(f"""
        {prefix}def accuracy(prompts, completions, completion_ids, solution, level, trainer_state, log_metric, **rest):
            assert prompts == [{CHAT}] * 3 and completion_ids == [[100], [100, 101], [100]] and level == [1, 1, None]
            assert (trainer_state.global_step, trainer_state.max_steps) == (0, 50)
            log_metric("seen", len(prompts))
            return [None if n is None else float(c[0]["content"] == s) for c, s, n in zip(completions, solution, level)]
    """)
    groups = group("7", "8 9", prompt=CHAT, level=1), group("7", prompt=CHAT)
    assert scores_of(make_grader(f"{path}:accuracy", total_steps=50), *groups) == [
        {"accuracy": 1, "seen": 3},
        {"accuracy": 0, "seen": 3},
        {"seen": 3},
    ]


def test_trl_gets_strings_for_string_prompts_and_the_rows_own_answer_column(local_grader, group, rewards_of):
    def same(completions, answer):
        return [completion == one for completion, one in zip(completions, answer, strict=True)]

    made = group("7", "So\n#### 7")
    read = replace(made, task=replace(made.task, extra={"answer": "So\n#### 7"}))
    grader = local_grader(same)
    assert rewards_of(grader, made) == [1, 0]
    assert rewards_of(grader, read) == [0, 1]


def test_trl_reward_that_needs_messages_is_pointed_to_the_setting(local_grader, group, rewards_of):
    def size(completions, **kwargs):
        return [len(completion[0]["content"]) for completion in completions]

    with pytest.raises(RunError, match="as_messages"):
        rewards_of(local_grader(size), group("abc"))
    assert rewards_of(local_grader({"path": size, "as_messages": True}), group("abc")) == [3]


def test_trl_factory_is_called_with_the_kwargs(write, make_grader, group, rewards_of):
    path = write("""
        def get_size_reward(scale, offset=0):
            return lambda completions, **kwargs: [scale * len(one) for one in completions]
    """)
    assert rewards_of(make_grader({"path": f"{path}:get_size_reward", "kwargs": {"scale": 2}}), group("abc")) == [6]


@pytest.mark.parametrize("prefix", ["", "async "])
def test_swift(prefix, write, make_grader, group, rewards_of):
    path = write(f"""
        class Base:
            pass

        class Accuracy(Base):
            def __init__(self, scale=1):
                self.scale = scale

            {prefix}def __call__(self, completions, solution, **kwargs):
                assert [messages[-1]["content"] for messages in kwargs["messages"]] == completions
                return [self.scale * (one == gold) + kwargs["offset"] for one, gold in zip(completions, solution)]
    """)
    grader = make_grader({"path": path, "kwargs": {"scale": 2, "offset": 1}})
    assert rewards_of(grader, group("7", "8", prompt=CHAT)) == [3, 1]


def test_verl_and_swift_get_their_own_additions_to_a_row(local_grader, group, rewards_of):
    def compute_score(solution_str, extra_info):
        return extra_info == {"index": 1, "num_turns": 2, "rollout_reward_scores": {}}

    def swift(completions, rollout_infos, prompt_id, request_id):
        return [infos == {} and len(set(prompt_id)) == 1 and len(set(request_id)) == 2 for infos in rollout_infos]

    grader = local_grader([compute_score, {"path": swift, "convention": "swift"}])
    assert rewards_of(grader, group("7", "8", extra_info={"index": 1})) == [2, 2]


def test_the_convention_can_be_set(local_grader, group, rewards_of):
    def anything(**kwargs):
        return kwargs["solution_str"] == kwargs["ground_truth"]

    with pytest.raises(UserError, match="set convention"):
        local_grader(anything)
    assert rewards_of(local_grader({"path": anything, "convention": "verl"}), group("7", "8")) == [1, 0]


def test_partials_and_arrays_work(make_grader, group, rewards_of):
    def scaled(completions, scale, **kwargs):
        import numpy

        return scale * numpy.array([len(one[0]["content"]) for one in completions], dtype="float32")

    assert rewards_of(make_grader(functools.partial(scaled, scale=2)), group("a", "bc", prompt=CHAT)) == [2, 4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "maths"}, "Did you mean math"),
        ({"path": "math", "kwargs": {"require_mark": True}}, "Did you mean require_marked"),
        ({"path": "math", "kwargs": {"task": 1}}, "passes itself"),
        ({"path": "length", "kwargs": {"max_token": 9}}, "Did you mean max_tokens"),
        ({"path": "regex"}, "needs pattern"),
        ({"path": "math", "name": "mean"}, "reward/mean is taken"),
        ({"path": "os:sep"}, "not a function"),
        ({"path": "<callable __main__.score>"}, "again from Python"),
        ({"path": lambda reply, task, scale: 1}, "needs scale"),
        ({"path": lambda reply, answer: reply == answer}, "does not say how to call it"),
        ({"path": lambda solution_str, ground_truth, tokenizer: 1}, "needs tokenizer"),
    ],
)
def test_a_mistake_is_named_as_the_grader_is_built(settings, message, make_grader):
    with pytest.raises(UserError, match=message):
        make_grader(settings)


def test_a_file_with_several_rewards_must_say_which(write, make_grader):
    path = write("def first(completions): pass\ndef second(completions): pass\ndef helper(text): pass")
    with pytest.raises(UserError, match=r"defines first, second\. Name one"):
        make_grader(path)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, soluton: [], "column soluton.*Did you mean solution"),
        (lambda completions: [1.0], "1 scores for 2 replies"),
        (lambda completions: 1.0, "expects a list"),
        (lambda solution_str, ground_truth: {"acc": 1}, "requires 'score'"),
        (lambda reply, task: "1.0", "not a finite number"),
        (lambda reply, task: {"a": 1, "b": float("nan")}, "not all finite"),
    ],
)
def test_a_call_that_does_not_fit_is_explained(function, message, local_grader, group):
    with pytest.raises(RunError, match=message):
        local_grader(function).grade([group("7", "8")], 1)


def test_the_manual_shows_a_working_file_for_each_convention(write, make_grader, group, rewards_of):
    manual = (Path(__file__).parents[2] / "docs" / "rewards.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    grader = make_grader([write(source, f"example_{index}.py") for index, source in enumerate(examples)])
    conventions = [line.split()[1] for line in grader.probe(group(prompt=CHAT).task)[:-2]]
    assert conventions == ["etude", "verl", "easyr1", "trl", "swift"]
    assert rewards_of(grader, group("7", "8", prompt=CHAT)) == pytest.approx([5.1, -0.9])
