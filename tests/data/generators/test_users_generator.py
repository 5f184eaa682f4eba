import dataclasses
import random
import re
from collections import Counter, defaultdict, deque
from fractions import Fraction

import generators
import numpy as np
import pytest
from tiny_runs import ROWS, record, saved_steps

import etude
from etude.data.saved_values import as_json, from_json
from etude.loading.plan import make_plan

COUNTING = f"{generators.__file__}:Counting"


def test_it_hears_of_each_step_and_its_tasks_are_played_in_the_next(runs, logged):
    heard = []

    class Listening(etude.TaskGenerator):
        def generate(self, groups):
            heard.append((groups, [task.prompt for task in self.tasks]))
            return [etude.Task(f"made {len(heard)} {n}", n) for n in range(3)]

    result = runs.train({"data.generator": Listening, "data.rollout_batch_size": 4})
    assert [len(groups) for groups, _ in heard] == [0, 4, 4, 4]
    assert heard[0][1] == [row["prompt"] for row in ROWS[:8]] and len(heard[3][1]) == 8 + 9
    for step in (1, 2, 3):
        episodes = logged(result.dir, "episodes", step)
        assert [e["origin"] for e in episodes[::4]] == ["train.jsonl"] * 2 + ["Listening"] * 2
        assert [e["prompt"] for e in episodes[8::4]] == [f"made {step} 0", f"made {step} 1"]
        assert [(e.reply, e.reward) for g in heard[step][0] for e in g.episodes] == [
            (e["reply"], e["reward"]) for e in episodes
        ]
    assert result.metrics[3].keys() >= {"solved/Listening", "solved/train.jsonl"}
    assert result.metrics[3]["tasks/pool"] == 12

    reused = make_plan(runs.config({"data.train_files": result.dir / "tasks"})).data.rows
    assert [(task.prompt, task.answer) for task in reused] == [
        (f"made {c} {n}", str(n)) for c in range(1, 5) for n in range(3)
    ]


def test_an_objects_key_is_neither_saved_nor_put_back_on_a_resume(runs):
    class Asking(etude.TaskGenerator):
        def __init__(self, key):
            self.headers, self.calls = {"Authorization": key}, 0

        def generate(self, groups):
            self.calls += 1
            return [etude.Task(f"made {self.calls}", 1)]

    runs.train({"data.generator": Asking("hush-first"), "run.steps": 1})
    folder = runs.train({"data.generator": (second := Asking("hush-second")), "run.steps": 2}).dir
    assert (second.headers, second.calls) == ({"Authorization": "hush-second"}, 3)
    assert not [file for file in folder.rglob("*") if file.is_file() and b"hush" in file.read_bytes()]


def test_from_the_command_line_with_options_and_no_files(runs, command, logged):
    (runs.folder / "mine.py").write_text("from generators import Counting\n")
    arguments = [
        runs.yaml({"data.train_files": None}),
        "data.generator=mine.py:Counting",
        "data.generator.kwargs.each=2",
    ]
    code, report, _ = command("check", *arguments)
    assert code == 0 and "call 1 task 0" in report
    assert command("train", *arguments)[0] == 0
    assert [e["prompt"][:13] for e in logged(runs.folder / "run", "episodes", 3)[::4]] == [
        "call 3 task 0",
        "call 3 task 1",
    ]


@pytest.mark.parametrize(("share", "made"), [(0.25, 10), (0.3, 12), (1, 40)])
def test_the_share_holds_over_batches(share, made, task_sources, runs, rolled_out):
    generator = {"path": COUNTING, "kwargs": {"each": 9}, "share": share}
    source = task_sources({"data.generator": generator, "data.train_files": runs.base["data"]["train_files"]}).source
    origins = Counter()
    for _ in range(8):
        tasks = source.take(5)
        origins.update(task.origin for task in tasks)
        source.observe(rolled_out(tasks, lambda task: 1))
    assert (origins["Counting"], origins.total()) == (made, 40)


def test_made_tasks_pass_the_checks_of_rows(runs, logged):
    def generate(groups):
        held_out, row = ROWS[8]["prompt"], ROWS[0]["prompt"]
        asked = [{"from": "human", "value": "new"}]
        prompts = [held_out, [{"role": "user", "content": f" {held_out}"}], row, " ", "a" * 99, asked, "new", "last"]
        return [] if groups else [etude.Task(prompt, 7.0) for prompt in prompts]

    result = runs.train({"data.generator": generate, "data.max_prompt_length": 50})
    made = [(row["prompt"], row["answer"]) for row in logged(result.dir, "tasks", 1)]
    assert made == [([{"role": "user", "content": "new"}], "7"), ("last", "7")]
    dropped = {name.rpartition("/")[2]: value for name, value in result.metrics[1].items() if "dropped" in name}
    assert dropped == {"held_out": 2, "repeated": 2, "empty": 1, "too_long": 1}


def test_a_copied_task_does_not_keep_the_old_answer_or_origin(task_sources, runs, rolled_out):
    def generate(groups):
        return [dataclasses.replace(group.task, prompt=f"{group.task.prompt}+1", answer="99") for group in groups]

    source = task_sources({"data.generator": generate, "data.train_files": runs.base["data"]["train_files"]}).source
    source.observe(rolled_out(first := source.take(2), lambda task: 0))
    made = source.take(2)[1]
    assert "answer" in first[0].extra and "answer" not in made.extra
    assert (made.answer, made.origin) == ("99", "generate")


def test_only_an_answer_column_that_disagrees_is_removed(task_sources):
    stale = {"reward_model": {"ground_truth": "1"}, "answer": "so\n#### 1", "target": 24}
    made = [etude.Task("a", "2", extra=stale), etude.Task("b", "1", extra=stale, id="mine")]
    first, second = task_sources({"data.generator": lambda groups, unused=0: made}).source.take(2)
    assert (first.extra, second.extra) == ({"target": 24}, stale)


def test_a_backlog_does_not_push_the_used_tasks_out(task_sources, rolled_out):
    def generate(groups):
        return [etude.Task(str(next(numbers))) for _ in range(4)] + [group.task for group in groups]

    numbers = iter(range(999))
    source = task_sources({"data.generator": {"path": generate, "pool_size": 10}}).source
    for _ in range(20):
        metrics = source.observe(rolled_out(source.take(2), lambda task: 0)).metrics
        assert metrics["tasks/dropped/repeated"] == 2 and metrics["tasks/pool"] <= 10


def test_the_same_instance_resumes_exactly_with_state_on_its_class(runs):
    def make():
        class Drawing(etude.TaskGenerator):
            drawn = []  # noqa: RUF012

            def generate(self, groups):
                self.drawn.append(self.rng.randrange(999))
                return [etude.Task(f"{sum(self.drawn)} {len(self.tasks)}")]

        return Drawing()

    whole = record(runs.train({"data.generator": make(), "run.eval_every": 1, "run.steps": 5}, "whole").dir)
    generator = make()
    for steps, instance in ((2, generator), (4, generator), (5, make())):
        folder = runs.train({"data.generator": instance, "run.eval_every": 1, "run.steps": steps}).dir
    assert record(folder) == whole


def test_the_pool_is_bounded_and_reuses_what_was_rolled_out_longest_ago(task_sources, rolled_out):
    batches = iter([["a", "b", "c"], [], ["d"], []])
    source = task_sources(
        {"data.generator": {"path": lambda groups: [etude.Task(p) for p in next(batches, [])], "pool_size": 3}}
    ).source
    order = []
    for _ in range(4):
        tasks = source.take(2)
        order.append("".join(task.prompt for task in tasks))
        assert source.observe(rolled_out(tasks, lambda task: 0)).metrics["tasks/pool"] == 3
    assert order == ["ab", "ca", "dc", "ad"]


def test_a_generator_that_raises_costs_no_step_and_resumes_exactly_once_mended(runs):
    whole = record(runs.train({"data.generator": COUNTING, "run.steps": 5}, "whole").dir)
    with pytest.raises(etude.RunError, match=r"(?s)Counting raised an error.*generators\.py.*no such thing"):
        runs.train({"data.generator": {"path": COUNTING, "kwargs": {"fail_at": 4}}, "run.steps": 5})
    assert saved_steps(runs.folder / "run") == [3]
    mended = record(runs.train({"data.generator": COUNTING, "run.steps": 5}).dir)
    assert mended["state"] == whole["state"]
    assert mended["episodes"]["episodes/step-000005.jsonl"] == whole["episodes"]["episodes/step-000005.jsonl"]


@pytest.mark.parametrize(
    ("made", "cause"),
    [
        ([], "nothing to train on"),
        (None, "nothing to train on"),
        ([etude.Task(ROWS[8]["prompt"])], "nothing to train on.*1 held out"),
        (["text"], "str 'text', which is not an etude.Task"),
        ([{"prompt": "?"}], "dict .* not an etude.Task"),
        ([etude.Task([{"role": "wizard", "content": "?"}])], "unknown role"),
        ([etude.Task("?", extra={"lock": object()})], "object cannot be saved"),
        ([etude.Task("?", images=["gone.png"])], "gone.png is missing"),
    ],
)
def test_what_cannot_be_trained_on_is_named(made, cause, runs):
    with pytest.raises(etude.RunError, match=cause):
        runs.train({"data.generator": lambda groups: made, "data.train_files": None})


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        (f"{generators.__file__}:Stranger", "Stranger is not a subclass of etude.TaskGenerator"),
        (f"{generators.__file__}:nested", "nested is not a subclass.*set data.generator.levels"),
        (f"{generators.__file__}:Countin", "Did you mean Counting"),
        ("etude:TaskGenerator", "defines no generate"),
        ("gone.py:Mine", "no file"),
        (f"{{path: {COUNTING}, kwargs: {{eech: 1}}}}", "eech"),
        ("arithmetik", "Did you mean arithmetic"),
        ("{kind: sorting, levels: 99}", "sorting has 7"),
        ("{share: 0.5}", "give a kind"),
        ("3", "data.generator"),
    ],
)
def test_a_mistake_is_refused_before_any_weights_load(setting, cause, runs, command, monkeypatch):
    monkeypatch.setattr("etude.loading.policies.load_network", None)
    code, _, error = command("train", runs.yaml(), f"data.generator={setting}")
    assert code == 2 and re.search(cause, error), error


def test_state_that_cannot_be_saved_is_warned_of_once(runs, notes):
    class Holding(etude.TaskGenerator):
        def __init__(self):
            self.numbers = iter(range(99))

        def generate(self, groups):
            return [etude.Task(str(next(self.numbers)))]

    runs.train({"data.generator": Holding})
    assert notes.text.count("Holding.numbers cannot go into a checkpoint") == 1


def test_ordinary_values_come_back_equal_and_of_their_own_type():
    values = [(1, [2, {3: "a", (4, 5): None}]), {1.5, "a"}, deque([1], 3), Counter("aab"), Fraction(1, 3), b"\0"]
    values += [defaultdict(list, a=[1]), etude.Task("?", extra={"pair": (1, 2)}), float("inf")]
    for value in values:
        assert repr(from_json(as_json(value))) == repr(value) or from_json(as_json(value)) == value == {1.5, "a"}
    for rng in (random.Random(3), np.random.default_rng(3)):
        assert from_json(as_json(rng)).random() == rng.random()
