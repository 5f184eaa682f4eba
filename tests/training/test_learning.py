import json
from statistics import covariance, fmean

import pytest
import tiny
import torch
from tiny_reward import digits
from tiny_runs import saved_steps

import etude
from etude.algorithms.policy_gradient import PolicyGradient
from etude.config.loading import load_config
from etude.runs.curves import draw_curves


@pytest.mark.parametrize(
    ("family", "tuner"), [("llama", "lora"), ("gemma3", "full"), ("lfm2", "lora"), ("gpt2", "full")]
)
def test_the_reward_really_rises(family, tuner, runs, tmp_path, notes):
    model = tiny.save_model(tmp_path / "model", family)
    changes = {"model.path": model, "tuner": tuner, "optim.lr": 1e-2, "rollout.group_size": 8, "run.steps": 30}
    start, *steps = runs.train(changes).metrics
    assert steps[0]["reward/mean"] < 0.4
    assert fmean(line["reward/mean"] for line in steps[-3:]) > 0.7
    assert steps[-1]["val/reward"] > max(0.7, start["val/reward"])
    assert max(line["sampler/logprob_gap"] for line in steps) < 1e-4
    assert notes.text.count("plain padded path") == (family in tiny.PLAIN)


@pytest.mark.real_model
def test_the_real_model_learns_from_the_quickstart(tmp_path, monkeypatch):
    """An update must raise the log-probs of the replies with higher rewards against those with lower."""
    advantages, update, gains = PolicyGradient.advantages, PolicyGradient.update, []

    @torch.no_grad()
    def preference(policy, groups):
        sums = [[policy.logprobs([e.trajectories], 1.0).sum().item() for e in group.episodes] for group in groups]
        rewards = [[episode.reward for episode in group.episodes] for group in groups]
        return sum(covariance(*pair) for pair in zip(sums, rewards, strict=True))

    def measured_update(algorithm, prepared, step):
        groups = [group for group in prepared[0] if group.informative and step == 1][:1]
        before, result = preference(algorithm._learner.policy, groups), update(algorithm, prepared[1], step)
        gains.append(preference(algorithm._learner.policy, groups) - before)
        return result

    monkeypatch.setattr(PolicyGradient, "advantages", lambda algorithm, groups: (groups, advantages(algorithm, groups)))
    monkeypatch.setattr(PolicyGradient, "update", measured_update)
    changes = ["run.steps=2", "data.generator.val_size=0", "data.rollout_batch_size=2", "algorithm.kl_coef=0.01"]
    changes += ["rollout.max_new_tokens=80"]  # so that some replies finish, however this CPU rounds
    changes += ["algorithm.length_penalty=0"]  # so that the advantages follow the rewards alone
    first, second = etude.train(load_config("quickstart", [*changes, f"run.dir={tmp_path}"])).metrics
    assert gains[0] > 0.01
    assert first["kl"] == 0 < second["kl"]
    assert first["grad_norm"] > 0 < first["reward/mean"]
    assert max(first["sampler/logprob_gap"], second["sampler/logprob_gap"]) < 0.08
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_run_folder_is_the_whole_record(runs):
    result = runs.train({"run.eval_every": 2})
    assert [(line["step"], "val/reward" in line) for line in result.metrics] == [
        *((0, True), (1, False), (2, True), (3, True))
    ]
    assert result.metrics[1].keys() >= {
        *("loss", "lr", "grad_norm", "entropy", "reward/mean", "groups/informative", "sampler/logprob_gap"),
        *("tokens/prompt", "tokens/completion", "time/step", "time/rollout", "time/reward", "time/update"),
    }
    episodes = [json.loads(line) for line in (result.dir / "episodes/step-000001.jsonl").read_text().splitlines()]
    assert [episode["group"] for episode in episodes] == [0] * 4 + [1] * 4
    assert episodes[0].keys() >= {"task_id", "origin", "prompt", "reply", "reward", "scores", "advantage", "stop"}
    assert [episode["reward"] for episode in episodes] == [digits(episode["reply"], None) for episode in episodes]
    assert fmean(episode["reward"] for episode in episodes) == result.metrics[1]["reward/mean"]
    assert len((result.dir / "validation/step-000003.jsonl").read_text().splitlines()) == 5
    assert saved_steps(result.dir)[-1] == 3
    assert {file.suffix for file in result.dir.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    status = json.loads((result.dir / "status.json").read_text())
    assert (status["format"], status["state"], status["step"], status["error"]) == (1, "finished", 3, None)
    saved = load_config(result.dir)
    assert saved.optim.micro_batch_tokens and saved.rollout.engine.cache_gb
    assert etude.train(saved).metrics == result.metrics
    assert load_config(result.dir) == saved
    draw_curves(result.metrics, result.dir / "curves.png")
    assert (result.dir / "curves.png").stat().st_size > 10_000


def test_a_closure_is_a_reward_and_a_dictionary_a_config(runs):
    wanted = "7"
    result = etude.train(
        runs.base | {"reward": lambda reply, task: {"reward": reply.count(wanted), "long": len(reply)}}
    )
    assert result.dir.parent == runs.folder / "runs"
    assert result.metrics[1]["reward/long"] > 0


def test_a_seed_decides_the_run(runs):
    def replies(seed, name):
        return (runs.train({"run.seed": seed}, name).dir / "episodes/step-000003.jsonl").read_text()

    assert replies(0, "a") == replies(0, "b") != replies(1, "c")


def test_epochs_become_steps_and_five_rows_fill_a_batch_of_eight(runs):
    changes = {"data.train_files": "val.jsonl", "data.val_files": None, "data.rollout_batch_size": 8, "run.epochs": 3}
    result = runs.train(changes)
    assert [line["step"] for line in result.metrics] == [1, 2]
    assert len((result.dir / "episodes/step-000001.jsonl").read_text().splitlines()) == 8 * 4


def test_validation_keeps_its_last_partial_batch_and_reports_each_source(runs):
    files = {"data.val_files": ["val.jsonl", "train.jsonl"], "run.steps": 1}
    whole, batched = (runs.train(files | {"data.val_batch_size": n}, f"by{n}").metrics[0] for n in (-1, 4))
    assert whole | {"time/eval": 0} == batched | {"time/eval": 0}
    by_source = 5 * whole["val/source/val.jsonl"] + 8 * whole["val/source/train.jsonl"]
    assert whole["val/reward"] == pytest.approx(by_source / 13)


def test_held_out_tasks_without_a_reward_are_shown_beside_the_score(runs, capsys):
    runs.train({"reward": lambda reply, task: None if task.prompt.startswith("3") else 1})
    assert "0.800 (1 with no reward, counted as the worst) before" in capsys.readouterr().out


def test_a_summary_claims_no_gain_where_there_was_none(runs, capsys):
    runs.train({"optim.lr": 1e-12, "run.steps": 1})
    assert "No task gained" in capsys.readouterr().out


def test_without_validation_the_summary_has_the_training_reward(runs, capsys, notes):
    first, *_, last = runs.train({"data.val_files": None}).metrics
    ends = f"{first['reward/mean']:.3f} in the first step, {last['reward/mean']:.3f} in the last step"
    assert ends in capsys.readouterr().out
    assert "data.val_fraction" in notes.text


@pytest.mark.parametrize(
    ("schedule", "warning"),
    [
        ("plateau", "cannot cut the rate before step 120"),
        ({"warmup_steps": 3}, "all 3 steps are warm-up"),
    ],
)
def test_a_schedule_that_cannot_do_its_work_draws_a_warning(schedule, warning, runs, notes):
    runs.train({"optim.schedule": schedule})
    assert warning in notes.text


def test_a_run_that_cannot_learn_says_so(runs, notes):
    runs.train({"reward": lambda reply, task: 1.0, "run.steps": 6})
    assert notes.text.count("no group has had unequal rewards") == 1


def test_equal_rewards_are_no_warning_where_a_critic_is_the_baseline(runs, notes):
    assert runs.train({"reward": lambda reply, task: 1.0, "run.steps": 6, "algorithm": "ppo"}).step == 6
    assert "unequal rewards" not in notes.text
