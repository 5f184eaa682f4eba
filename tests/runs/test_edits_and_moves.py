"""What people do to a project between a stop and a resume."""

import shutil
import string
from functools import partial
from pathlib import Path

import pytest

from etude.runs.digests import scoring_digest
from etude.runs.folder import RunFolder
from etude.system.user_code import load_object

CHANGED = "The reward has changed"


def test_an_edit_of_the_rewards_file_is_announced_once_and_a_move_is_no_edit(runs, notes, capsys):
    def resume(steps, folder, text):
        (runs.folder / folder).mkdir(exist_ok=True)
        (file := runs.folder / folder / "mine.py").write_text(f"def reward(reply, task):\n    return {text}\n")
        notes.clear()
        runs.train({"reward.path": f"{file}:reward", "run.steps": steps})
        return (
            "mine.py has changed" in notes.text,
            CHANGED in notes.text,
            "changed after step 2" in capsys.readouterr().out,
        )

    assert resume(1, "a", "len(reply)") == resume(2, "b", "len(reply)") == (False, False, False)
    assert "reward.0.path was" in notes.text and "kwargs" not in notes.text
    assert resume(3, "b", "-len(reply)") == (True, True, True)
    assert resume(4, "b", "-len(reply)") == (False, False, True)


def test_a_function_that_was_defined_again_or_weighted_anew_is_announced(runs, notes):
    def reward(reply, task):
        return len(reply)

    first = reward

    def reward(reply, task):
        return -len(reply)

    settings = [{"path": first}, {"path": first, "timeout": 9}, {"path": reward}, {"path": reward, "weight": 2}]
    for step, (own, times) in enumerate(zip(settings, (0, 0, 1, 2), strict=True), 1):
        runs.train({"reward": own | {"in_process": True}, "run.steps": step})
        assert notes.text.count(CHANGED) == times


def test_a_lambda_changes_with_its_own_text_alone(runs):
    digests = [
        scoring_digest(runs.config({"reward": lambda reply, task: len(reply) * 2, "run.steps": 1})),
        scoring_digest(runs.config({"reward": lambda reply, task: len(reply) * 2, "run.steps": 2})),
        scoring_digest(runs.config({"reward": lambda reply, task: len(reply) * 3, "run.steps": 2})),
    ]
    assert digests[0] == digests[1] != digests[2]


class Scaled:
    def __init__(self, scale, api_key):
        self._scale, self.api_key, self.calls = scale, api_key, 0

    def __call__(self, reply, task):
        self.calls += 1
        return self._scale * len(reply)


def closed_over(scale, api_key):
    calls = 0

    def reward(reply, task):
        nonlocal calls
        calls += bool(api_key)
        return scale * len(reply)

    return reward


def with_keywords(scale, api_key):
    return partial(lambda reply, task, scale, api_key: scale * len(reply), scale=scale, api_key=api_key)


@pytest.mark.parametrize("make", [Scaled, closed_over, with_keywords])
def test_an_object_changes_with_its_settings_and_not_with_its_key_or_its_state(make, runs):
    used = make(10, "another-key")
    used("reply", None)
    rewards = (make(10, "first-key"), used, make(0.1, "first-key"))
    first, again, rescaled = (scoring_digest(runs.config({"reward": reward})) for reward in rewards)
    assert first == again != rescaled


def test_a_function_changes_with_the_globals_that_it_reads_and_not_with_their_keys_or_their_state(runs, write):
    def digest(name, weights, key):
        head = f"weights = {weights}\nseen = []\nAPI_KEY = '{key}'\n"
        body = "def reward(reply, task):\n    seen.append(API_KEY)\n    return weights['length'] * len(reply)\n"
        reward = load_object(f"{write(head + body, name)}:reward")
        for _ in key:
            reward("reply", None)
        return scoring_digest(runs.config({"reward": reward}))

    first = digest("a.py", {"length": 10}, "first")
    assert first == digest("b.py", {"length": 10}, "second") != digest("c.py", {"length": 0.1}, "first")


def test_what_decides_no_score_is_no_change_of_reward(runs, write):
    def digest(steps, order, **changes):
        script = f"def reward(reply, task):\n    return 1\nif __name__ == '__main__':\n    train(steps={steps})\n"
        judge = {"path": "judge", "kwargs": {"url": "http://127.0.0.1:1/v1", "model": "small"} | changes}
        return scoring_digest(runs.config({"reward": [judge, f"{write(script, 'script.py')}:reward"][::order]}))

    assert digest(1, 1) == digest(2, -1, api_key_env="MY_KEY", request_timeout=300, retries=5)
    assert digest(1, 1) != digest(1, 1, model="large")


def test_an_exported_reward_model_changes_with_its_weights_and_not_with_its_place(runs, command, notes, tmp_path):
    judge = runs.train(runs.pairs() | {"algorithm": "reward_model", "run.steps": 2, "run.save_every": 1}, "judge")
    assert command("export", judge.dir, "first", "--checkpoint=1")[0] == 0
    runs.train({"reward": str(tmp_path / "first"), "run.steps": 1})
    moved = {"reward": {"path": str(Path("first").rename(tmp_path / "moved")), "kwargs": {"batch_size": 2}}}
    assert "val/baseline" not in runs.train(moved | {"run.steps": 2}).metrics[-1]
    assert command("export", judge.dir, "moved", "--overwrite")[0] == 0
    last = runs.train(moved).metrics[-1]
    assert last["reward_changed_after"] == 2 and "val/baseline" in last


def test_a_set_among_a_rewards_keywords_is_saved_in_one_order(runs):
    config = runs.config({"reward.kwargs": {"words": set(string.ascii_lowercase)}})
    assert config.model_dump(mode="json")["reward"][0]["kwargs"] == {"words": list(string.ascii_lowercase)}


def test_a_reward_model_that_was_trained_further_is_announced(runs, notes):
    judging = runs.pairs() | {"algorithm": "reward_model", "run.steps": 1}
    changes = {"reward": str(runs.train(judging, "judge").dir)}
    for steps in (1, 2):
        runs.train(changes | {"run.steps": steps})
    runs.train(judging | {"run.steps": 2}, "judge")
    assert CHANGED not in notes.text
    runs.train(changes)
    assert CHANGED in notes.text


@pytest.fixture
def project(runs, tiny_model):
    """With its model, data, reward and two chained runs."""
    shutil.copytree(tiny_model, "old/model")
    for name in ("train.jsonl", "val.jsonl"):
        shutil.copy(name, "old")
    Path("old/mine.py").write_text("def reward(reply, task):\n    return len(reply)\n")
    own = {
        "data.train_files": "old/train.jsonl",
        "data.val_files": "old/val.jsonl",
        "reward.path": "old/mine.py:reward",
    }
    runs.train(own | {"model.path": "old/model"}, "old/runs/first")
    runs.train(own | {"model.path": "old/runs/first"}, "old/runs/second")


def test_a_project_that_moved_as_a_whole_goes_on(project, command):
    Path("old").rename("new")
    assert command("eval", "new/runs/first")[0] == command("train", "new/runs/first", "run.steps=4")[0] == 0
    assert command("train", "new/runs/second", "run.steps=4")[0] == command("eval", "new/runs/second")[0] == 0
    assert command("train", "new/runs/second", "model.path=new/runs/second", "run.dir=new/runs/third")[0] == 0
    assert [RunFolder(Path("new/runs", name)).status()["step"] for name in ("first", "second")] == [4, 4]


def test_a_copied_project_reads_its_own_files_and_a_linked_one_the_originals(project, command):
    shutil.copytree("old", "new")
    Path("link").symlink_to("old")
    for given, wanted in (("new", "new"), ("link", "old")):
        assert command("train", f"{given}/runs/first", "run.steps=4")[0] == 0
        config = Path(given, "runs/first/config.yaml").read_text()
        assert f"{wanted}/mine.py" in config and f"{wanted}/train.jsonl" in config


def test_the_way_to_a_new_run_from_this_ones_weights_is_named(runs, command, notes):
    folder = runs.finished().dir
    assert f"model.path={folder}" in command("train", folder, "run.seed=1")[2]
    assert command("check", folder, "run.dir=other", f"model.path={folder}")[0] == 0
    assert "Only the settings" not in notes.text
    assert command("check", folder, "run.dir=other")[0] == 0 and "Only the settings" in notes.text
    assert command("train", folder, "run.dir=fork")[0] == 0
    notes.clear()
    assert command("train", folder, "run.dir=fork", "run.steps=4")[0] == 0 and "Only the settings" not in notes.text
    error = command("check", runs.yaml({"model.path": f"{folder}/checkpoints/step-000003"}, "other"))[2]
    assert "--checkpoint 3" in error


@pytest.mark.parametrize("change", ["run.seed=1", "data.train_files=val.jsonl"])
def test_check_says_when_a_resume_would_be_refused(change, runs, command):
    folder = runs.finished().dir
    assert "would not resume" not in command("check", folder)[2]
    code, _, said = command("check", folder, change)
    assert code == 0 and "would not resume" in said


def test_a_later_stage_is_told_of_a_prompt_that_it_lacks_and_its_card_names_the_chain(runs, command, notes, tiny_model):
    first = runs.train(runs.pairs() | {"algorithm": "sft", "data.system_prompt": "think"}, "first")
    second = runs.train({"model.path": str(first.dir)}, "second")
    assert "trained with a data.system_prompt" in notes.text
    assert command("export", second.dir, "out")[0] == 0
    assert f"starting model: {Path(tiny_model).name}\nearlier stages:\n- sft\n" in Path("out/README.md").read_text()


def test_a_reward_with_a_forgotten_else_is_shown_up(runs, command, capsys):
    def right_or_none(reply, task):
        return 1.0 if task.answer in reply else None

    result = runs.train({"reward.path": right_or_none, "run.steps": 1})
    unscored = sum(episode["reward"] is None for episode in RunFolder(result.dir).episodes("episodes", 1))
    assert result.metrics[1]["reply/unscored"] == unscored > 0
    said = capsys.readouterr().err
    assert "returns None for a wrong answer" in said and f"({unscored} got none)" in said
