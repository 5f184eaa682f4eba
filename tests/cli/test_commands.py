import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_runs import write_rows

from etude.config.loading import load_config


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("weights loaded"))


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--version"], ["train", "--help"], ["recipes"], ["train", "run.stepz=1"]]
)
@pytest.mark.sampled(every=2)
def test_help_and_config_mistakes_need_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "etude", *arguments]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers", "datasets"}
    assert ran.returncode == (2 if "=" in arguments[-1] else 0)


def test_the_version_is_the_newest_in_the_changelog(command):
    newest = re.search(r"(?m)^## (.*)", (Path(__file__).parents[2] / "CHANGELOG.md").read_text())[1]
    assert command("--version") == (0, f"etude {newest}\n", "")


def test_a_printed_recipe_is_a_config(command, tmp_path):
    assert "\nquickstart  Teach" in command("recipes")[1]
    (tmp_path / "mine.yaml").write_text(command("recipes", "quickstart")[1])
    assert load_config(tmp_path / "mine.yaml") == load_config("quickstart")
    assert command("recipes", "quikstart") == (2, "", "Error: There is no recipe quikstart. Did you mean quickstart?\n")


@pytest.mark.parametrize("verb", ["train", "check"])
@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("run.stepz=1", "Did you mean run.steps"),
        ("rollout.top_p=2", "rollout.top_p"),
        ("data.train_files=absent.jsonl", "absent.jsonl"),
        ("data.train_files=broken.jsonl", "broken.jsonl, line 2"),
        ("data.train_files=unanswered.jsonl", "data.answer_key"),
        ("data.format_prompt=absent.jinja", "absent.jinja"),
        ("model.path=/no/such/model", "/no/such/model is not a folder"),
        ("model.path=.", "has no config.json"),
        ("model.path=no_tokenizer", "tokenizer"),
        ("reward=absent.py:score", "absent.py"),
        ("reward=needs_more.py:score", "a_package_that_is_not_there"),
        ("reward=needs_more.py:a,needs_more.py:b", "Several go in brackets"),
        ("reward=maths", "Did you mean math"),
        ("rollout.engine.cache_gb=1e-9", "rollout.engine.cache_gb"),
        ("optim.schedule=plateau", "no validation data"),
    ],
)
@pytest.mark.sampled(every=5)
def test_a_mistake_exits_2_before_any_weights_load(verb, setting, cause, command, runs, tiny_model, no_weights):
    Path("broken.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n{"prompt": "b"}\n')
    Path("unanswered.jsonl").write_text('{"prompt": "a"}\n')
    Path("needs_more.py").write_text("import a_package_that_is_not_there\n")
    shutil.copytree(tiny_model, "no_tokenizer", ignore=shutil.ignore_patterns("tok*"))
    code, _, error = command(verb, f"model.path={tiny_model}", "data.train_files=train.jsonl", setting)
    assert code == 2 and cause in error
    assert not Path("runs").exists()


@pytest.mark.thorough
def test_an_unreachable_hub_is_named(runs, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "etude", "train", "model.path=nobody/nothing", "data.train_files=train.jsonl"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ran.returncode == 2 and "nobody/nothing" in ran.stderr and "Traceback" not in ran.stderr


@pytest.mark.thorough
def test_a_cached_model_trains_with_no_network_after_one_try_of_the_hub(runs, tiny_model, monkeypatch, dead_hub):
    cached = runs.folder / "hub/models--someone--tiny"
    shutil.copytree(tiny_model, cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(cached.parent))
    command = [sys.executable, "-m", "etude", "train", runs.yaml({"model.path": "someone/tiny", "run.steps": 1})]
    ran = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert ran.returncode == 0 and "the cached copy of someone/tiny is used" in ran.stderr, ran.stderr
    assert sum(b"someone/tiny" in line for line in dead_hub) == 1


def test_train_ends_with_before_and_after(command, runs):
    code, shown, progress = command("train", runs.yaml())
    assert code == 0
    assert all(
        part in shown for part in ("Held-out reward on 5 tasks", "Before (", "After (", str(runs.folder / "run"))
    )
    assert "step 2/3  reward" in progress and " left" in progress


def test_check_shows_what_a_run_would_see(command, runs, no_weights):
    write_rows(Path("rows.jsonl"), [{"question": "1+6?", "answer": 7}, {"question": "x" * 50, "answer": 1}])
    settings = ["data.train_files=rows.jsonl", "data.max_prompt_length=20", "reward=math"]
    code, shown, notes = command("check", runs.yaml(), *settings)
    assert code == 0
    for part in ("plain layout", "kept 1 of 2 rows", "max_prompt_length", "7 to 7 tokens"):
        assert part in notes
    for part in ("\n<user>1+6?<end><assistant>\n", 'gold answer "7" scores 1', "scores 0", "It fits", "fast path"):
        assert part in shown
    assert "warning" not in shown
    assert not (runs.folder / "run").exists()


def test_check_and_train_warn_of_a_reward_that_ties_and_of_too_little_memory(command, runs, monkeypatch):
    monkeypatch.setattr("etude.model.backend.Backend.memory", lambda backend: (1000, 2**34))
    for output in (command("check", runs.yaml())[1], command("train", runs.yaml())[2]):
        assert "the gold answer and a wrong one tie" in output and "This run needs about" in output


def test_check_rows_prints_only_the_kept_rows_in_order(command, runs, no_weights):
    Path("rows.csv").write_text("Question;Answer\nb\x1b?;007\n;1\na?;0\n")
    code, shown, notes = command("check", runs.yaml(), "data.train_files=rows.csv", "--rows")
    assert code == 0 and "kept 2 of 3" in notes
    assert [json.loads(line) for line in shown.splitlines()] == [
        {"prompt": "<user>b\x1b?<end><assistant>", "answer": "007", "images": []},
        {"prompt": "<user>a?<end><assistant>", "answer": "0", "images": []},
    ]


@pytest.mark.thorough
def test_a_command_shows_that_it_is_loading_and_still_flushes_what_a_reward_left_open(runs):
    (runs.folder / "noting.py").write_text(
        "import gc\nnotes = open('notes', 'w')\nnotes.write(f'{gc.isenabled()} {gc.get_freeze_count() > 10**5}')\n"
        "def reward(reply, task):\n    return 0.0\n"
    )
    command = [sys.executable, "-m", "etude", "check", runs.yaml({"reward.path": "noting.py:reward"})]
    ran = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}
    )
    assert ran.returncode == 0 and "Loading torch" in ran.stderr and "Loading" not in ran.stdout
    assert (runs.folder / "notes").read_text() == "True True"


def test_a_mistyped_run_folder_is_not_blamed_on_the_hub(runs, command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("runs/first").mkdir(parents=True)
    code, _, error = command("check", "model.path=runs/frist", "data.train_files=train.jsonl")
    assert code == 2 and "Did you mean first?" in error.splitlines()[0]
