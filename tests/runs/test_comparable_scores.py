"""A failure never raises a score, and scores from different rewards are never compared."""

import json
import sys

import pytest
from tiny_runs import saved_steps

from etude.errors import UserError
from etude.runs.opening import open_run

SCHEDULED = """
def reward(completions, trainer_state, **columns):
    return [{scores}[trainer_state.global_step]] * len(completions)
"""
# The held-out answers are 2, 3, 4, 5 and 3. Training rows come in batches of 8 replies.
FAILING = """
def reward(completions, answer, trainer_state, **columns):
    if len(completions) != 5:
        return [0.0] * len(completions)
    return {outcomes}[trainer_state.global_step]
"""
WATCHFUL = {
    "run.eval_every": 1,
    "run.early_stop_patience": 2,
    "optim.schedule": {"kind": "plateau", "patience": 1, "decay_rate": 0.5},
}


def with_reward(write, source, name="reward.py"):
    return {"reward": {"path": f"{write(source, name)}:reward", "in_process": True}}


@pytest.mark.parametrize("wrong", [0.0, -1.0])
def test_replies_without_a_reward_cannot_make_a_step_the_best(wrong, runs, write):
    outcomes = [[wrong] * 5, [1, 1, 1, 1, wrong], [1, 1, 1, None, None]]
    run = runs.train(with_reward(write, FAILING.format(outcomes=outcomes)) | {"run.eval_every": 1, "run.steps": 2})
    assert [line["val/reward"] for line in run.metrics] == pytest.approx([wrong, 0.8 + wrong / 5, 0.6 + 2 * wrong / 5])
    assert open_run(run.dir, "best")[1].step == 1


def test_a_reward_that_raises_on_the_hard_tasks_does_not_score_full_marks(runs, write, command):
    source = "def reward(reply, task):\n    return 1 / (task.prompt not in ('2+1?', '3+0?'))\n"
    run = runs.train(with_reward(write, source) | {"run.steps": 1})
    assert (run.metrics[-1]["val/reward"], run.metrics[-1]["val/unscored"]) == (0.6, 2)
    scores = json.loads(command("eval", run.dir, "--json")[1])
    assert (scores["reward"]["mean"], scores["pass@1"]["mean"], scores["unscored"]) == (0.6, 0.6, 2)


def assert_starts_afresh(run):
    """The new reward gives 0.1 at step 2, and rises from there."""
    assert run.step == 6
    assert {line["lr"] for line in run.metrics[1:]} == {3e-3}
    assert run.metrics[-1]["val/baseline"] == pytest.approx(0.1)
    assert open_run(run.dir, "best")[1].step == 6
    assert 2 in saved_steps(run.dir), "the old reward's best checkpoint is kept"


def test_a_reward_on_another_scale_starts_the_records_afresh(runs, write):
    runs.train(WATCHFUL | {"run.steps": 2} | with_reward(write, SCHEDULED.format(scores=[8, 9, 10])))
    rising = with_reward(write, SCHEDULED.format(scores=[0, 0, 0.1, 0.12, 0.14, 0.16, 0.2]), "other.py")
    assert_starts_afresh(runs.train(WATCHFUL | {"run.steps": 6} | rising))


def test_a_change_in_a_module_that_the_reward_imports_is_a_change_of_reward(runs, write, command, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    reward = with_reward(write, "from own_scale import SCORES\n" + SCHEDULED.format(scores="SCORES"))
    reward["reward"]["in_process"] = False
    write("SCORES = [8, 9, 10]", "own_scale.py")
    runs.train(WATCHFUL | {"run.steps": 2} | reward)
    write("SCORES = [0, 0, 0.1, 0.12, 0.14, 0.16, 0.2]", "own_scale.py")
    code, shown, notes = command("train", runs.yaml(WATCHFUL | {"run.steps": 6} | reward))
    assert code == 0 and "own_scale.py" in notes and "8.000" not in shown + notes
    assert_starts_afresh(runs.train(WATCHFUL | {"run.steps": 6} | reward))


def test_a_new_comment_is_no_change_of_reward(runs, write):
    source = SCHEDULED.format(scores=[8, 9, 10, 1])
    runs.train(WATCHFUL | {"run.steps": 2} | with_reward(write, source))
    run = runs.train(WATCHFUL | with_reward(write, f"# A comment.\n{source}"))
    assert open_run(run.dir, "best")[1].step == 2 and "reward_changed_after" not in run.metrics[-1]


@pytest.mark.parametrize(
    ("changes", "nearest"),
    [
        ({"run.best_metric": "val/rewrd"}, "val/reward"),
        ({"optim.schedule": {"kind": "plateau", "metric": "val/rewrd"}}, "val/reward"),
        ({"run.best_metric": "val/reward/digit"}, "val/reward/digits"),
    ],
)
def test_a_misspelt_metric_is_refused_with_the_nearest_name(changes, nearest, runs):
    with pytest.raises(UserError, match=f"Did you mean {nearest}"):
        runs.train(changes)
    assert not (runs.folder / "run/checkpoints").exists()


@pytest.mark.parametrize(
    ("algorithm", "metric"), [("grpo", "accuracy"), ("grpo", "kl"), ("grpo", "value/loss"), ("dpo", "reward/mean")]
)
def test_a_metric_that_only_another_algorithm_has_is_refused(algorithm, metric, runs):
    with pytest.raises(UserError, match=f"does not measure {metric}"):
        runs.train(runs.pairs() | {"algorithm": algorithm, "run.best_metric": metric})


def test_a_reward_that_abstains_at_first_can_pick_the_best_checkpoint(runs, write):
    late = with_reward(write, SCHEDULED.format(scores=[None, 2, 1]))["reward"] | {"name": "late"}
    changes = {"reward": [runs.base["reward"], late], "run.best_metric": "val/reward/late"}
    run = runs.train(changes | {"run.eval_every": 1, "run.steps": 2})
    assert open_run(run.dir, "best")[1].step == 1
