import json
from statistics import fmean

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny_runs import record

import etude
from etude.config.algorithm import PRESETS
from etude.config.loading import load_config
from etude.loading.plan import make_plan
from etude.loading.policies import load_tuned

OFFLINE = ("sft", "dpo", "simpo", "orpo", "kto", "reward_model")
TUNERS = {
    **{name: {} for name in ("full", "lora_ga", "adalora", "boft", "reft", "lisa", "llama_pro")},
    **{"vera": {"rank": 16}, "fourierft": {"n_frequency": 100, "scaling": 30}},
}


def episodes(folder, step):
    return [json.loads(line) for line in (folder / f"episodes/step-{step:06}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "algorithm",
    [
        *({"kind": kind} for kind in PRESETS if kind not in ("grpo", "distill")),
        {"kind": "ppo", "critic": "adapter", "epochs": 2},
    ],
    ids=lambda algorithm: "-".join(map(str, algorithm.values())),
)
@pytest.mark.sampled(every=10)
def test_the_reward_rises(algorithm, runs):
    alone = algorithm["kind"] in ("ppo", "reinforce_pp")
    sizes = {"rollout.group_size": 1 if alone else 8, "data.rollout_batch_size": 16 if alone else 2}
    settings = {"algorithm": algorithm, "optim.lr": 1e-2, "run.steps": 30} | sizes
    _, *steps = runs.train(settings | ({"algorithm.length_penalty": 0} if algorithm["kind"] == "dapo" else {})).metrics
    assert steps[0]["reward/mean"] < 0.4
    assert fmean(line["reward/mean"] for line in steps[-3:]) > 0.7


@pytest.mark.parametrize("kind", OFFLINE)
@pytest.mark.sampled(every=6)
def test_held_out_loss_falls_and_accuracy_rises(kind, runs, capsys):
    settings = {"algorithm": kind, "tuner": "full", "run.steps": 30, "data.rollout_batch_size": 4}
    result = runs.train(settings | runs.pairs())
    start, end = result.metrics[0], result.metrics[-1]
    assert end["val/loss"] < 0.8 * start["val/loss"]
    assert kind == "sft" or start["val/accuracy"] < 0.9 < end["val/accuracy"]
    assert load_config(result.dir).run.best_metric == "val/loss"
    assert f"Held out: loss {start['val/loss']:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize("tuner", TUNERS)
@pytest.mark.parametrize("kind", ["dpo", "reward_model", "ppo"])
@pytest.mark.sampled(every=11)
def test_every_tuner_trains(kind, tuner, runs):
    settings = {"tuner": {"kind": tuner} | TUNERS[tuner], "optim.lr": 1e-3, "run.steps": 4, "run.save_every": 2}
    if kind == "ppo":
        settings["algorithm"] = {"kind": kind, "critic": "head" if tuner in ("full", "lisa") else "adapter"}
    else:
        settings |= {"algorithm": kind} | runs.pairs()
    result = runs.train(settings)
    assert len({record(result.dir, step)["state"]["weights.safetensors"] for step in (2, 4)}) == 2
    assert result.metrics[-1]["grad_norm"] > 0
    if kind == "ppo":
        assert max(line["sampler/logprob_gap"] for line in result.metrics[1:]) < 1e-4
    else:
        assert result.metrics[-1]["val/loss"] < result.metrics[0]["val/loss"]


@pytest.mark.parametrize("tuner", ["lora", "vera", "boft"])
@pytest.mark.sampled(every=3)
def test_dropout_changes_training_alone_and_is_the_same_when_layers_are_recomputed(tuner, runs):
    def train(name, **changes):
        return runs.train({"algorithm": "dpo", "tuner": tuner, "run.eval_every": 1} | runs.pairs() | changes, name)

    plain, dropped = train("plain").metrics, train("dropped", **{"tuner.dropout": 0.5}).metrics
    again = train("recomputed", **{"tuner.dropout": 0.5, "optim.activation_checkpointing": True}).metrics
    assert dropped[0]["val/loss"] == plain[0]["val/loss"]
    assert dropped[3]["loss"] != pytest.approx(plain[3]["loss"], rel=1e-4)
    assert again[3]["val/loss"] == pytest.approx(dropped[3]["val/loss"], rel=1e-5)


@pytest.mark.parametrize("critic", ["head", "adapter"])
@pytest.mark.sampled(every=2)
def test_in_warm_up_only_the_critic_learns(critic, runs):
    def known_from_the_prompt(reply, task):
        return int(task.answer) % 2

    algorithm = {"kind": "ppo", "critic": {"kind": critic, "warmup_steps": 30, "lr": 3e-3}}
    settings = {"algorithm": algorithm, "run.steps": 31, "run.save_every": 30, "optim.weight_decay": 0.1}
    reward = {"reward": {"path": known_from_the_prompt, "in_process": True}, "data.rollout_batch_size": 8}
    result = runs.train(settings | reward | {"rollout.max_new_tokens": 1})
    assert result.metrics[1]["value/explained_variance"] == 0
    assert fmean(line["value/explained_variance"] for line in result.metrics[-4:]) > 0.8
    for step, moved in ((30, False), (31, True)):
        weights = load_file(result.dir / f"checkpoints/step-0000{step}/weights.safetensors")
        assert any(tensor.any() for name, tensor in weights.items() if "lora_B" in name) == moved


def test_a_value_adapter_shares_the_frozen_weights_and_no_trained_one(runs):
    plan = make_plan(runs.config({"algorithm": {"kind": "ppo", "critic": "adapter"}}))
    tuned = load_tuned(plan.config, plan.backend, training=True)
    policy, critic = tuned.policy, tuned.critic_body

    def places(model, trained):
        return {weight.data_ptr() for weight in model.parameters() if weight.requires_grad == trained}

    assert places(critic, False) == places(policy, False)
    assert places(critic, True).isdisjoint(places(policy, True))
    before = critic.states(tiny.random_groups(0))
    tiny.disturb(policy.trainable().values())
    assert torch.equal(critic.states(tiny.random_groups(0)), before)


def test_refilling_replaces_equal_groups_within_its_bound(runs):
    def only_some_tasks_vary(reply, task):
        return sum(map(ord, reply)) if task.prompt[0] == "0" else 1.0

    reward = {"reward": {"path": only_some_tasks_vary, "in_process": True}, "data.shuffle": False}
    result = runs.train({"algorithm": {"kind": "dapo", "refills": 1}, "data.rollout_batch_size": 3} | reward)
    # Rows 0 to 3 of the eight vary.
    assert [(line["groups/played"], line["groups/missing"]) for line in result.metrics[1:]] == [(3, 0), (5, 2), (3, 0)]
    second = [(episode["prompt"][0], episode["advantage"] is not None) for episode in episodes(result.dir, 2)]
    assert second == [("0", True)] * 4 + [("1", False)] * 16
    assert len({episode["reply"] for episode in episodes(result.dir, 2)}) > 16


def test_remax_subtracts_the_greedy_replys_reward(runs):
    files = {"data.val_files": runs.base["data"]["train_files"], "data.shuffle": False, "rollout.group_size": 1}
    result = runs.train({"algorithm": "remax", "data.rollout_batch_size": 8} | files)
    greedy = map(json.loads, (result.dir / "validation/step-000000.jsonl").read_text().splitlines())
    wanted = [own["reward"] - other["reward"] for own, other in zip(episodes(result.dir, 1), greedy, strict=True)]
    assert [episode["advantage"] for episode in episodes(result.dir, 1)] == wanted
    assert result.metrics[1]["baseline/greedy"] == pytest.approx(result.metrics[0]["val/reward"])


def test_a_users_functions_by_file_are_saved_with_the_run(runs, tmp_path):
    (tmp_path / "mine.py").write_text("def best(rewards):\n    return [r == max(rewards) for r in rewards]\n")
    result = etude.train(load_config(runs.config(), ["algorithm.advantage=mine.py:best"]))
    assert {episode["advantage"] for episode in episodes(result.dir, 1)} == {0, 1}
    assert load_config(result.dir).algorithm.advantage == f"{tmp_path}/mine.py:best"
    as_object = runs.train({"algorithm.advantage": lambda rewards: rewards}, "object").dir
    assert etude.load(as_object)
    with pytest.raises(etude.UserError, match="was a Python object"):
        etude.train(load_config(as_object, ["run.steps=4"]))


def test_a_loss_that_is_named_is_best_when_lowest(runs):
    watched = {"run.best_metric": "val/loss", "optim.schedule": {"kind": "plateau", "metric": "loss"}}
    config = make_plan(runs.config({"algorithm": "sft"} | watched)).config
    assert (config.run.best_mode, config.optim.schedule.mode) == ("min", "min")


def test_a_saved_config_takes_on_another_kinds_parts(runs):
    folder = runs.train({"algorithm.clip_low": 0.1}).dir
    parts = load_config(folder, ["algorithm.kind=dapo"]).algorithm.resolved
    assert (parts.clip_low, parts.clip_high, parts.refills) == (0.1, 0.28, 3)
    dpo = runs.train({"algorithm": load_config(folder, ["algorithm.kind=dpo"]).algorithm} | runs.pairs(), "dpo").dir
    assert load_config(dpo, ["algorithm.kind=simpo"]).algorithm.beta == 2
    assert make_plan(load_config(dpo, ["algorithm.kind=grpo"])).config.run.best_metric == "val/reward"


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("rollout.group_size=1", "algorithm.kind grpo compares a prompt's replies"),
        ("algorithm.kind=ppo algorithm.refills=1 rollout.group_size=1", "must be 2 or more"),
        ("algorithm.kind=ppo data.selection=informative rollout.group_size=1", "data.selection compares"),
        ("algorithm.kind=ppo algorithm.critic=adapter tuner=full", "this tuner trains them"),
        ("algorithm.kind=ppo algorithm.advantage=centred", "not a setting of algorithm.kind ppo"),
        ("algorithm.kind=ppo tuner.dropout=0.1", "not the one that sampled"),
        ("algorithm.kind=cispo algorithm.dual_clip=3", "dual_clip does nothing with the loss cispo"),
        ("algorithm.kind=rloo algorithm.ratio=mean", "ratio does nothing"),
        ("algorithm.cispo_cap=3", "cispo_cap does nothing"),
        ("algorithm.advantage=centered", "Did you mean centred?"),
        ("algorithm.kind=dpo algorithm.kl_coef=0.1", "not a setting of algorithm.kind dpo"),
        ("algorithm.kind=dpo algorithm.loss=ipo algorithm.label_smoothing=0.1", "no probability to smooth"),
        ("algorithm.kind=simpo algorithm.reference.decay=0.9", "not a setting of algorithm.kind simpo"),
        ("algorithm.kind=sft data.generator=arithmetic", "sft samples none"),
        ("algorithm.kind=orpo data.selection=informative", "orpo samples none"),
        ("algorithm.kind=kto data.rollout_batch_size=1", "another's reply"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(overrides, reason):
    with pytest.raises(etude.UserError, match=reason):
        load_config(None, ["model.path=any", "data.train_files=any.jsonl", *overrides.split()])
