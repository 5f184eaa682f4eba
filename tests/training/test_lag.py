"""Whole runs with `rollout.max_lag`."""

import shutil
from itertools import count
from pathlib import Path

import generators
import pytest
import tiny
import torch
import worlds
from run_folders import LINE
from tiny_runs import record, saved_steps

import etude
from etude.algorithms.policy_gradient import PolicyGradient
from etude.chat.prompts import PromptRenderer
from etude.chat.tool_calls import ToolCall
from etude.data.saved_values import from_json
from etude.engines.cpu.engine import CpuEngine
from etude.engines.sequence import SequenceState
from etude.rewards.grader import Grader
from etude.runs.advice import advice
from etude.runs.folder import RunFolder
from etude.training.queue import QueuedBatch

# A reply ends at about every tenth token, so a few are far longer than the rest. The engine has room for
# less than a batch, so that nearly every update finds some replies half written and others not begun.
LONG_TAILED = {"rollout.max_new_tokens": 40, "rollout.stop": list("abcde"), "rollout.engine.max_batch": 6}
LAG = LONG_TAILED | {"rollout.max_lag": 2}
FRESH_GAP = "sampler/fresh_logprob_gap"


def column(result, name):
    return [line[name] for line in result.metrics if name in line]


def logged(folder, steps, field):
    return [[episode[field] for episode in RunFolder(folder).episodes("episodes", step)] for step in steps]


def test_lag_writes_the_same_replies_in_fewer_decoding_steps(runs, monkeypatch):
    step, calls = CpuEngine.step, []
    monkeypatch.setattr(CpuEngine, "step", lambda engine: calls.append(1) or step(engine))
    frozen = {"optim.lr": 1e-30, "run.steps": 12, "data.val_files": None, "rollout.engine.max_batch": 64}
    plain, without = runs.train(LONG_TAILED | frozen, "plain"), len(calls)
    lagging = runs.train(LAG | frozen)
    assert len(calls) - without < 0.6 * without
    assert record(lagging.dir)["episodes"] == record(plain.dir)["episodes"]
    assert "next_batch.json" not in record(plain.dir)["state"] and not column(plain, "sampler/lag")


def test_replies_span_updates_and_each_token_keeps_the_logprob_and_age_of_its_drawing(runs, monkeypatch):
    advantages, by_version, ages, spans = PolicyGradient.advantages, [], [], []

    def checking(algorithm, groups):
        network, step = algorithm._learner.policy.network, len(by_version) + 1
        by_version.append({name: value.clone() for name, value in network.state_dict().items()})
        episodes = [episode for group in groups for episode in group.episodes]
        paths, scored = [episode.trajectories[0] for episode in episodes], []
        for weights in by_version:
            network.load_state_dict(weights)
            with torch.no_grad():
                scored.append(tiny.one_at_a_time(network, paths))
        drawn = torch.tensor([value for path in paths for value in path.sampler_logprobs])
        errors, versions = (torch.stack(scored) - drawn).abs().min(0)
        assert errors.max() < 1e-4
        for episode, own in zip(episodes, versions.split([len(path.actions) for path in paths]), strict=True):
            assert own[0] == episode.policy_version >= step - 3 and own.tolist() == sorted(own.tolist())
            spans.append(len(own.unique()))
        ages.append(step - 1 - versions.double().mean().item())
        return advantages(algorithm, groups)

    monkeypatch.setattr(PolicyGradient, "advantages", checking)
    result = runs.train(LAG | {"run.steps": 7, "optim.lr": 0.01})
    assert sum(span > 1 for span in spans) > 3
    assert column(result, "sampler/lag") == pytest.approx(ages)


def test_a_prompt_is_rendered_once_and_the_queue_is_written_out_only_for_a_checkpoint(runs, monkeypatch):
    render, to_json, learn, events = PromptRenderer.render, QueuedBatch.to_json, PolicyGradient.update, []
    monkeypatch.setattr(PromptRenderer, "render", lambda *given: events.append("render") or render(*given))
    monkeypatch.setattr(QueuedBatch, "to_json", lambda batch: events.append("write") or to_json(batch))
    monkeypatch.setattr(PolicyGradient, "update", lambda *given: events.append("learn") or learn(*given))
    runs.train(LAG | {"run.steps": 8, "data.val_files": None})
    after_first = events[events.index("learn") :]
    assert after_first.count("render") <= 7 * 2 and "write" not in events[:-2]


PROPOSER = {"kind": "proposer", "max_new_tokens": 4, "val_size": 4, "pool_size": 6}
CASES = {
    "rows": {},
    "a user's generator": {"data.generator": {"path": f"{generators.__file__}:Remixing", "pool_size": 5}},
    "refills and chosen rows": {"algorithm": "dapo", "rollout.group_size": 2, "data.selection": "informative"},
    "levels": {"data.generator": {"kind": "arithmetic", "window": 1, "val_size": 4}, "data.solved_at": 0.1},
    "a proposer": {"data.generator": PROPOSER, "data.solved_at": 0.3, "data.train_files": None},
    "greedy baselines": {"algorithm": "remax"},
    "the plain path": {"model.fast_path": False, "rollout.max_new_tokens": 8, "rollout.engine.max_batch": 10},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thorough
def test_resume_is_exact_at_every_step(case, runs):
    result = runs.assert_resumes_exactly(LAG | CASES[case])
    assert any(lag % 1 for lag in column(result, "sampler/lag")) and max(column(result, FRESH_GAP)) < 1e-4


def test_half_written_replies_about_pictures_resume_exactly(vision_runs):
    changes = LAG | {"run.steps": 4}
    unbroken = vision_runs.train(changes, "unbroken")
    assert any(lag % 1 for lag in column(unbroken, "sampler/lag")) and max(column(unbroken, FRESH_GAP)) < 1e-4
    vision_runs.train(changes | {"run.steps": 2})
    resumed = vision_runs.train(changes)
    assert logged(resumed.dir, [3, 4], "reply") == logged(unbroken.dir, [3, 4], "reply")
    assert column(resumed, "grad_norm") == column(unbroken, "grad_norm")


@pytest.mark.thorough
def test_episodes_with_tools_are_played_three_batches_at_a_time_and_resume_exactly(runs, monkeypatch):
    monkeypatch.setattr("etude.envs.session.find_calls", lambda reply, tools: [ToolCall("roll")] * (reply < "m"))
    tools = {"rollout.tools": f"{worlds.__file__}:roll", "rollout.max_turns": 2, "rollout.max_new_tokens": 12}
    result = runs.assert_resumes_exactly(LAG | tools | {"rollout.stop": list("0123456789abcdef")})
    assert column(result, "sampler/lag") == [0, 1, 2] * 3 and max(column(result, "turns")) > 1


def test_an_extended_run_equals_an_unbroken_one(runs):
    changes = LAG | {"run.eval_every": 1, "run.steps": 6}
    runs.train(changes | {"run.steps": 2})
    assert record(runs.train(changes).dir) == record(runs.train(changes, "unbroken").dir)


@pytest.mark.parametrize("lags", [(3, 1), (3, 0), (0, 2)], ids=str)
@pytest.mark.sampled(every=3)
def test_a_resume_with_another_lag_skips_no_row_and_repeats_none(lags, runs):
    plain = runs.train(LONG_TAILED | {"run.steps": 7}, "plain")
    runs.train(LONG_TAILED | {"rollout.max_lag": lags[0], "run.steps": 1})
    for steps in (2, 7):
        result = runs.train(LONG_TAILED | {"rollout.max_lag": lags[1], "run.steps": steps})
    assert logged(result.dir, range(1, 8), "task_id") == logged(plain.dir, range(1, 8), "task_id")
    assert ("next_batch.json" in record(result.dir)["state"]) == bool(lags[1])
    assert result.metrics[-1].get("sampler/lag", 0) <= lags[1]


def test_a_resume_with_other_sizes_learns_from_the_queue_as_it_was_begun(runs):
    runs.train(LAG | {"run.steps": 1})
    sizes = {"rollout.max_new_tokens": 2, "rollout.group_size": 3, "data.rollout_batch_size": 1}
    result = runs.train(LAG | sizes | {"run.steps": 4})
    assert list(map(len, logged(result.dir, [2, 3, 4], "reply"))) == [8, 8, 3]


@pytest.mark.parametrize(("owner", "name", "call"), [(CpuEngine, "step", 45), (Grader, "grade", 3)])
@pytest.mark.sampled(every=2)
def test_a_step_that_fails_is_undone_and_the_one_before_is_saved(owner, name, call, runs, monkeypatch):
    changes = LAG | {"run.steps": 7, "data.val_files": None}
    unbroken, sound, calls = runs.train(changes, "unbroken"), getattr(owner, name), count()

    def failing_once(*arguments, **keywords):
        if next(calls) == call:
            raise etude.RunError("It broke.")
        return sound(*arguments, **keywords)

    monkeypatch.setattr(owner, name, failing_once)
    with pytest.raises(etude.RunError, match="It broke"):
        runs.train(changes)
    assert 0 < saved_steps(runs.folder / "run")[-1] < 7
    assert record(runs.train(changes).dir) == record(unbroken.dir)


@pytest.mark.parametrize("lag", [1, 0])
def test_the_graded_batch_in_a_checkpoint_of_the_last_release_is_learned_from(lag, tmp_path, monkeypatch, command):
    """Version 0.1.0 wrote the run, and the figures are those of its own third step."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "format-1", tmp_path / "moved"))
    run = Path("lagging-run")
    saved = from_json(from_json((run / "checkpoints/step-000002/next_batch.json").read_text())["batch"])
    moved = ["model.path=model", "data.train_files=train.jsonl", "reward.path=digits.py:reward"]
    assert command("train", run, *moved, "run.steps=5", f"rollout.max_lag={lag}")[0] == 0
    third = record(run)["metrics"][3]
    expected = {"loss": -0.00382905, "grad_norm": 2.44323, "sampler/logprob_gap": 0.041928, "sampler/lag": 1}
    assert {name: third[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert logged(run, [3], "reply") == [[one.reply for group in saved["to_learn_from"] for one in group.episodes]]
    rows = [name for step in logged(run, range(1, 5), "task_id") for name in step[::2] if name.startswith("train")]
    assert rows == [f"train.jsonl:{line}" for line in range(1, 9)]


def test_the_policys_own_drift_neither_stops_a_run_nor_draws_the_warning(runs, notes):
    result = runs.train(LAG | {"run.steps": 9, "optim.lr": 0.03, "rollout.max_logprob_gap": 0.01})
    assert max(column(result, "sampler/logprob_gap")) > 0.5 and max(column(result, FRESH_GAP)) < 1e-4
    assert "gap between" not in notes.text


def test_a_sampler_that_is_wrong_only_about_resumed_replies_stops_the_run(runs, monkeypatch):
    add = SequenceState.add

    def wrong_if_resumed(draft, token, logprob, entropy):
        add(draft, token, logprob - 2 * bool(draft.request.resumes), entropy)

    monkeypatch.setattr(SequenceState, "add", wrong_if_resumed)
    with pytest.raises(etude.RunError, match="not running the same policy"):
        runs.train(LAG | {"run.steps": 9})
    assert saved_steps(runs.folder / "run")


@pytest.mark.parametrize(("fresh", "warns"), [(0.03, False), (0.2, True)])
def test_with_lag_the_warning_goes_by_the_steps_that_measured_fresh_tokens(fresh, warns, runs):
    lines = [LINE | {"step": 1, "sampler/lag": 0, FRESH_GAP: 0.03}]
    for step in range(2, 7):
        lines.append(LINE | {"step": step, "sampler/lag": 1, "sampler/logprob_gap": 0.4})
        lines[-1] |= {FRESH_GAP: fresh} if step % 2 else {}
    assert any("gap" in text for text in advice(runs.config(LAG), lines)) == warns
