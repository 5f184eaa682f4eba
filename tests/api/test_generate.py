"""`etude generate`."""

import json
import os
import signal
import subprocess
import sys
from itertools import count, groupby
from pathlib import Path

import httpx
import pytest
import tiny_reward
from tiny_reward import digits
from tiny_runs import ROWS, write_rows

import etude
from etude.api.generation import output
from etude.runs.folder import RunFolder
from etude.runs.scores import pass_at

SETTINGS = [
    *("data.train_files=train.jsonl", "data.val_batch_size=3", "rollout.max_new_tokens=6", "model.dtype=float32"),
    *(f"reward.path={tiny_reward.__file__}:digits", "reward.in_process=true", "--samples=4", "--passing=0.3"),
]


def read(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def by_task(rows):
    return [list(own) for _, own in groupby(rows, key=lambda row: row["task_id"])]


@pytest.fixture
def generate(runs, tiny_model, command):
    return lambda out, *more: command("generate", tiny_model, out, *SETTINGS, *more)


def test_it_keeps_all_the_passing_or_the_best_and_reports_pass_at_k(generate):
    code, said, progress = generate("all.jsonl", "--json")
    groups, scores = by_task(read("all.jsonl")), json.loads(said)
    assert code == 0 and "task 3/8" in progress and [len(group) for group in groups] == [4] * 8
    for group, task in zip(groups, ROWS, strict=False):
        passed = sum(row["reward"] >= 0.3 for row in group)
        for row in group:
            assert (row["prompt"], row["answer"], row["pass_rate"]) == (task["prompt"], task["answer"], passed / 4)
            assert row["reward"] == digits(row["completion"], None)
            lower = [one["reward"] for one in group if one["reward"] < row["reward"] and one["completion"].strip()]
            assert (
                row["rejected_reward"] == min(lower, default=None) == (row["rejected"] and digits(row["rejected"], 0))
            )
    wanted = sum(pass_at(2, round(4 * group[0]["pass_rate"]), 4) for group in groups) / 8
    assert 0 < scores["pass@2"]["mean"] == pytest.approx(wanted) and scores["rows"] == 32

    assert "pass@4" in generate("passing.jsonl", "--keep=passing")[1] and generate("best.jsonl", "--keep=best")[0] == 0
    assert read("passing.jsonl") == [row for row in read("all.jsonl") if row["reward"] >= 0.3]
    assert [row["reward"] for row in read("best.jsonl")] == [max(row["reward"] for row in own) for own in groups]


def test_sft_dpo_and_rl_read_its_rows(generate, runs, write):
    misleading = {"output": "old", "label": False, "rejected": "bad", "topic": "sums", "task_id": "Sums/1"}
    write([{"question": row["prompt"], "answer": row["answer"]} | misleading for row in ROWS[:8]])
    assert generate("made.jsonl")[0] == 0
    rows = read("made.jsonl")
    assert all((row["topic"], row["task_id"]) == ("sums", "Sums/1") for row in rows)

    def learned(kind):
        changes = {"algorithm": kind, "data.train_files": "made.jsonl", "data.val_files": None, "data.shuffle": False}
        run = runs.train(changes | {"run.steps": 1, "data.rollout_batch_size": 6}, kind)
        return RunFolder(run.dir).episodes("episodes", 1)

    spoken = [row for row in rows if row["completion"].strip()]
    assert [(one["prompt"], one["reply"]) for one in learned("sft")] == [
        (row["prompt"], row["completion"]) for row in spoken[:6]
    ]
    pairs = [reply for row in spoken if row["rejected"] for reply in (row["completion"], row["rejected"])]
    assert [one["reply"] for one in learned("dpo")] == pairs[:12]
    assert [one["answer"] for one in learned("grpo")[::4]] == [str(row["answer"]) for row in rows[:6]]


def test_it_resumes_to_the_same_bytes_from_a_fault_at_every_write(generate, monkeypatch):
    scores, append = generate("whole.jsonl", "--json")[1], output.append
    for failing in range(7):
        calls = iter(range(99))

        def half_written(path, content, failing=failing, calls=calls):
            if next(calls) != failing:
                return append(path, content)
            append(path, content[: len(content) // 2])
            raise OSError(28, "No space left on device")

        monkeypatch.setattr(output, "append", half_written)
        code, _, error = generate(f"{failing}.jsonl")
        assert code == 1 and "The same command resumes" in error
        assert generate(f"{failing}.jsonl", "--json")[1] == scores
        assert Path(f"{failing}.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


@pytest.mark.thorough
def test_it_resumes_to_the_same_bytes_after_sigkill(generate, tiny_model, write):
    source = "import os\n\ndef score(reply, task):\n    if task.prompt == '1+3?' and 'DIE' in os.environ:\n"
    write(source + "        os.kill(os.getpid(), 9)\n    return len(reply)\n", "fatal.py")
    arguments = [sys.executable, "-m", "etude", "generate", tiny_model, "out.jsonl", *SETTINGS, "reward.path=fatal.py"]
    assert subprocess.run(arguments, env=os.environ | {"DIE": "1"}).returncode == -signal.SIGKILL
    assert len(read("out.jsonl")) == 24
    assert "already has 6 of its 8 tasks" in generate("out.jsonl", "reward.path=fatal.py")[2]
    assert generate("whole.jsonl", "reward.path=fatal.py")[0] == 0
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


def test_nothing_is_mixed_or_lost(generate, write):
    assert generate("out.jsonl")[0] == 0
    whole = Path("out.jsonl").read_bytes()
    assert "already has 8 of its 8 tasks" in generate("out.jsonl")[2]
    write(ROWS[1:9], "other.jsonl")
    changes = {"--keep=best": "--keep", "rollout.top_k=3": "rollout.top_k", "reward.weight=2": "the reward"}
    for change, named in (changes | {"data.train_files=other.jsonl": "the tasks"}).items():
        code, _, error = generate("out.jsonl", change)
        assert code == 2 and f"These differ: {named}" in error
    assert generate("out.jsonl", "--overwrite", "data.train_files=missing.jsonl")[0] == 2
    assert Path("out.jsonl").read_bytes() == whole
    assert generate("out.jsonl", "--overwrite", "--tasks=2")[0] == 0 and len(read("out.jsonl")) == 8

    write(read("out.jsonl")[:3], "out.jsonl")
    for name, cause in (("out.jsonl", "has changed"), ("train.jsonl", "no record"), ("out.csv", "ends in .jsonl")):
        code, _, error = generate(name, "--overwrite")
        assert code == 2 and cause in error
    assert len(read("out.jsonl")) == 3 and read("train.jsonl") == ROWS[:8]
    with output.Output(Path("busy.jsonl"), overwrite=False):
        assert "Another process" in generate("busy.jsonl")[2]


def test_a_run_samples_its_generators_tasks_and_never_the_held_out_ones(runs):
    changes = {
        "data.train_files": None,
        "data.val_files": None,
        "data.generator": {"kind": "arithmetic", "val_size": 8},
    }
    run = runs.train(changes | {"run.steps": 1})
    made = etude.generate(run.dir, "out.jsonl", {"reward": {"path": digits, "in_process": True}}, tasks=40, keep="best")
    rows, held_out = read(made.path), RunFolder(run.dir).episodes("validation", 1)
    assert made.rows == len(rows) == 40 and made.scores["samples"] == 4 and len(made.scores["sources"]) > 1
    assert not {row["prompt"] for row in rows} & {one["prompt"] for one in held_out}
    assert all(row["answer"] for row in rows)
    with pytest.raises(etude.UserError, match=r"optim\.lr has no effect here"):
        etude.generate(run.dir, "other.jsonl", {"optim": {"lr": 1}})


def test_episodes_of_several_turns_are_written_as_messages_that_sft_reads(runs, tiny_model, write):
    source = "import etude\n\nclass Echo(etude.Env):\n    def reset(self, task):\n        return 'say'\n\n"
    write(source + "    def step(self, reply):\n        return 'more', len(reply), False\n", "echo.py")
    rollout = {"env": "echo.py:Echo", "max_turns": 2, "max_new_tokens": 4}
    rows = read(etude.generate(tiny_model, "out.jsonl", {"rollout": rollout}, tasks=3, samples=2).path)
    for row in rows:
        first, between, last = row["completion"]
        assert between == {"role": "user", "content": "more"} and first["role"] == last["role"] == "assistant"
        assert row["reward"] == len(first["content"]) + len(last["content"])
    run = runs.train({"algorithm": "sft", "data.train_files": "out.jsonl", "data.val_files": None, "run.steps": 1})
    assert len(rows) == 6 and run.metrics[-1]["loss"] > 0


def test_each_row_has_the_prompt_that_its_own_episode_began_with(tiny_model, tmp_path):
    numbers = count()

    class Counting(etude.Env):
        def start(self):
            self.number = next(numbers)
            return f"say {self.number}"

        def step(self, reply):
            return "", self.number, True

    settings = {"rollout": {"env": {"path": Counting}, "max_new_tokens": 2}}
    rows = read(etude.generate(tiny_model, tmp_path / "out.jsonl", settings, tasks=1, samples=3).path)
    assert [row["prompt"] for row in rows] == [f"say {row['reward']:.0f}" for row in rows]
    assert len(rows) == 3 and not any(row["rejected"] for row in rows)


def test_an_agents_row_has_the_tools_that_it_showed(runs, tiny_model):
    function = {"name": "add", "description": "adds", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": function}]

    def agent(task, endpoint):
        body = {"messages": [{"role": "user", "content": f"now {task.prompt}"}], "tools": tools}
        key = {"Authorization": f"Bearer {endpoint.api_key}"}
        httpx.post(f"{endpoint.base_url}/chat/completions", json=body, headers=key, timeout=None).raise_for_status()
        return 1.0

    data = {"train_files": ROWS[:1], "max_prompt_length": 2000}
    settings = {"data": data, "rollout": {"agent": agent, "max_new_tokens": 2}}
    (row,) = read(etude.generate(tiny_model, "out.jsonl", settings, samples=1).path)
    assert (row["prompt"], row["tools"]) == ([{"role": "user", "content": "now 0+0?"}], tools)


def test_images_are_copied_beside_the_rows(vision_runs):
    settings = {key: vision_runs.base[key] for key in ("data", "rollout", "reward")}
    rows = read(etude.generate(vision_runs.base["model"]["path"], "made/out.jsonl", settings, keep="best").path)
    assert [len(row.get("images", ())) for row in rows] == [1, 1, 1, 0] * 2
    for original in vision_runs.folder.glob("*.png"):
        original.unlink()
    write_rows(Path("made/out.jsonl"), [row | {"completion": "1"} for row in rows])
    changes = {"algorithm": "sft", "data.train_files": "made/out.jsonl", "data.val_files": None, "data.shuffle": False}
    run = vision_runs.train(changes | {"run.steps": 1})
    assert all(one["images"] for one in RunFolder(run.dir).episodes("episodes", 1))
