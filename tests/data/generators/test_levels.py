"""Families, the curriculum, and choosing among rows."""

import ast
import math
import random
import re
from collections import Counter
from statistics import fmean

import generators
import pytest
from tiny_runs import write_rows

import etude
from etude.config.generator import FamilyConfig, GymConfig
from etude.data.expressions import expression_task, value_of
from etude.data.generators.families.catalogue import family_of
from etude.rewards import math_answer

NESTED = {"path": f"{generators.__file__}:nested", "levels": 10, "val_size": 0}


def every_level(kind, count=60):
    family = family_of(FamilyConfig(kind=kind))
    return [family.draw(level, 0, index) for level in range(family.levels) for index in range(count)]


def by_python(text):
    """Evaluates an expression independently of the code under test."""

    def value(node):
        if isinstance(node, ast.Constant):
            return node.value
        left, right = value(node.left), value(node.right)
        return {ast.Add: left + right, ast.Sub: left - right, ast.Mult: left * right}.get(type(node.op)) or (
            left / right if isinstance(node.op, ast.Div) else 0
        )

    return value(ast.parse(text, mode="eval").body)


def test_arithmetic_answers_are_right():
    for task in every_level("arithmetic"):
        assert by_python(task.prompt.removeprefix("What is ")[:-1]) == int(task.answer) >= 0
        assert math_answer(f"It is {task.answer}.", task) == 1


def test_word_problem_answers_are_right():
    for task in every_level("word_problems"):
        first, second, *then = map(int, re.findall(r"\d+", task.prompt))
        if any(word in task.prompt for word in ("Each ", " each ", "every")):
            wanted = first * second
        else:
            wanted = first - second if re.search("left|lost|remain", task.prompt) else first + second
        assert int(task.answer) == wanted + sum(then) * (-1 if "are given away" in task.prompt else 1) >= 0


def test_sorting_answers_are_right():
    for task in every_level("sorting"):
        beaten = sum(
            n > int(task.answer) if "larg" in task.prompt else n < int(task.answer)
            for n in map(int, re.findall(r"\d+", task.prompt))
        )
        assert beaten == next((n for n, word in enumerate(["second", "third", "fourth"], 1) if word in task.prompt), 0)
        assert task.answer in re.findall(r"\d+", task.prompt)


def test_string_answers_are_right():
    for task in every_level("strings"):
        *letter, word = re.findall('"(.*?)"', task.prompt)
        holds = {
            "first": word.startswith(task.answer),
            "last": word.endswith(task.answer),
            "many letters": task.answer == str(len(word)),
            "many times": task.answer == str(sum([one] == letter for one in word)),
            "backwards": list(task.answer) == list(reversed(word)),
            "alphabetical": list(task.answer) == sorted(word),
        }
        assert [held for cue, held in holds.items() if cue in task.prompt] == [True]


def test_expressions_equal_pythons_reading_and_any_text_is_safe():
    rng, read = random.Random(0), 0
    for _ in range(20_000):
        text = "".join(rng.choices([*"0123456789", " + ", "-", "*", "/", "(", ")", "a", ".", "²"], k=rng.randint(1, 7)))
        try:
            value = value_of(text)
        except ValueError:
            continue
        read += 1
        assert math.isclose(value, by_python(text.strip()), abs_tol=1e-9)
    assert read > 500
    assert expression_task("(2+3)x4") == expression_task(" ( 2 + 3 ) × 4") != expression_task("2 + 3 * 4")


@pytest.mark.parametrize(
    "text", ["9**9**9", "7", "1/0", "1/3", "(" * 40 + "1+1", "1+" * 9 + "1", "9999999+1", "999999*999999", "2 3 + 4"]
)
def test_an_expression_past_the_bounds_is_refused(text):
    with pytest.raises(ValueError, match=r"\w"):
        expression_task(text)


@pytest.mark.parametrize("kind", ["arithmetic", "word_problems", "sorting", "strings"])
def test_held_out_tasks_cover_every_level_and_are_never_drawn(kind, task_sources):
    made, other = (
        task_sources({"data.generator": {"kind": kind, "curriculum": "uniform"}, "run.seed": n}) for n in (0, 1)
    )
    assert made.validation == other.validation and len({task.prompt for task in made.validation}) == 128
    by_level = Counter(task.origin for task in made.validation)
    assert len(by_level) == family_of(FamilyConfig(kind=kind)).levels and len(set(by_level.values())) <= 2
    drawn = made.source.take(600)
    assert {task.origin for task in drawn} == set(by_level)
    assert not {task.prompt for task in drawn} & {task.prompt for task in made.validation}


def test_held_out_tasks_are_no_rows_and_cannot_change_within_a_run(task_sources, runs):
    held_out = task_sources({"data.generator": "arithmetic"}).validation
    rows = write_rows(runs.folder / "same.jsonl", [{"prompt": task.prompt} for task in held_out[:5]])
    others = task_sources({"data.generator": "arithmetic", "data.train_files": rows}).validation
    assert not {task.prompt for task in held_out[:5]} & {task.prompt for task in others}

    changes = {"data.generator": NESTED | {"val_size": 4}, "data.val_files": None}
    runs.train(changes)
    with pytest.raises(etude.UserError, match="content of the tasks"):
        runs.train(changes | {"data.generator.kwargs": {"sign": "."}})


def test_check_warns_when_a_wrong_reply_would_count_as_solved(runs, command):
    rewards = ["math", {"path": "regex", "kwargs": {"pattern": r"\d"}}]
    config = runs.yaml({"data.generator": "arithmetic", "reward": rewards})
    assert "Set it between the two" in command("check", config)[1]
    code, report, _ = command("check", config, "data.solved_at=2")
    assert code == 0 and "warning" not in report


def test_a_small_level_keeps_tasks_to_train_on(task_sources):
    made = task_sources({"data.generator": {"kind": "arithmetic", "levels": 1, "val_size": 500}})
    assert 10 < len(made.validation) <= 41 and len({task.prompt for task in made.source.take(400)}) >= 38


def test_the_level_follows_the_solve_rate_up_and_down(task_sources, rolled_out):
    source = task_sources({"data.generator": NESTED}).source

    def settle(skill):
        """A learner that solves half of the tasks at its skill's level, all below it and none above."""
        for _ in range(40):
            groups = rolled_out(source.take(8), lambda task: max(0, min(8, 4 + 4 * (skill - int(task.answer)))))
            level = source.observe(groups).metrics["tasks/level"]
        return level

    assert [settle(skill) for skill in (6, 2, 99, -9)] == [6, 2, 9, 0]


def test_an_earlier_level_is_drawn_more_once_it_is_being_forgotten(task_sources, rolled_out):
    source = task_sources({"data.generator": NESTED | {"start_level": 6}}).source

    def share_of_level_two(shaky):
        drawn = []
        for _ in range(60):
            drawn += (tasks := source.take(8))
            source.observe(rolled_out(tasks, lambda task: 4 if int(task.answer) in shaky else 8))
        return sum(task.answer == "2" for task in drawn[240:]) / 240

    assert 0 < share_of_level_two({6}) < 0.1 < 0.2 < share_of_level_two({2, 6})


def test_a_users_function_by_file_or_from_python(runs, logged):
    by_file = runs.train({"data.generator": NESTED | {"kwargs": {"sign": "."}}, "data.train_files": None})
    assert re.fullmatch(r"0\.\d+\?", logged(by_file.dir, "tasks", 1)[0]["prompt"].replace("1.", "0.", 1))
    plain = runs.train({"data.generator": {"path": generators.nested, "levels": 3}, "data.val_files": None}, "other")
    assert plain.metrics[0].keys() >= {f"val/source/nested/level-{n}" for n in range(3)}
    with pytest.raises(etude.UserError, match=r"(?s)lambda failed at level 2.*ZeroDivisionError"):
        runs.train(
            {"data.generator": {"path": lambda level, rng: etude.Task(str(1 / (2 - level))), "levels": 3}}, "bad"
        )


def test_reasoning_gym_gives_levels_and_refuses_families_that_need_their_scorer():
    family = family_of(GymConfig(kind="reasoning_gym", name="chain_sum"))
    easy, hard = family.draw(0, 0, 0), family.draw(family.levels - 1, 0, 0)
    assert easy == family.draw(0, 0, 0) != family.draw(0, 0, 1) and len(hard.prompt) > len(easy.prompt)
    assert by_python(easy.prompt.rpartition(": ")[2].rstrip("= ")) == int(easy.answer)
    assert family_of(GymConfig(kind="reasoning_gym", name="gsm_symbolic")).draw(0, 0, 0).answer
    for name in ("countdown", "puzzle24", "n_queens", "string_insertion", "bitwise_arithmetic", "simple_integration"):
        with pytest.raises(etude.UserError, match=f"{name} needs a scorer"):
            family_of(GymConfig(kind="reasoning_gym", name=name))


def test_selection_spends_rollouts_on_informative_rows_and_shuts_none_out(task_sources, runs, rolled_out):
    rows = write_rows(runs.folder / "many.jsonl", [{"prompt": f"row {n}", "answer": n} for n in range(100)])
    source = task_sources({"data.train_files": rows, "data.selection": "informative"}).source

    def steps(count, middling):
        def solved(task):
            return 4 if int(task.answer) in middling else int(task.answer) % 2 * 8

        history = []
        for _ in range(count):
            source.observe(groups := rolled_out(source.take(10), solved))
            history += groups
        return history

    assert len({group.task.id for group in steps(10, range(20))}) == 100
    later = steps(200, range(20))
    assert 0.65 < fmean(group.informative for group in later) < 0.8  # 0.2 when shuffling
    assert len({group.task.id for group in later}) >= 99
    steps(100, range(80, 100))
    assert fmean(group.informative for group in steps(50, range(80, 100))) > 0.6


def test_selection_keeps_the_weights_of_files(task_sources, runs, rolled_out):
    files = [write_rows(runs.folder / f"{n}.jsonl", [{"prompt": f"{n} {k}"} for k in range(9)]) for n in "ab"]
    source = task_sources(
        {"data.train_files": [{"path": files[0], "weight": 3}, files[1]], "data.selection": "informative"}
    ).source
    for _ in range(20):
        tasks = source.take(8)
        assert Counter(task.origin for task in tasks) == {"a.jsonl": 6, "b.jsonl": 2}
        source.observe(rolled_out(tasks, lambda task: 0 if task.origin == "a.jsonl" else 4))
