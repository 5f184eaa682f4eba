"""Two real processes against one."""

import os
import shutil
import signal
import threading

import generators
import pytest
import tiny
import uneven_agent
from tiny_runs import EVERYTHING, assert_same_within_rounding, cut_back, record, saved_steps
from torch.testing import assert_close

import etude
from etude.config.loading import load_config
from etude.distributed.ranks import balanced
from etude.model.state_files import read_tensors
from etude.runs.folder import RunFolder

SHARD = {"run.shard": True}
UNEVEN = {"data.rollout_batch_size": 3, "optim.micro_batch_tokens": 20}
MOVING = EVERYTHING | {"run.steps": 4}
LAG = {"rollout.max_lag": 2, "rollout.max_new_tokens": 40, "rollout.stop": list("abcde"), "run.steps": 5}
LISA = {"tuner": {"kind": "lisa", "activated_layers": 1, "step_interval": 1}}
CASES = {
    "every part moving": MOVING | UNEVEN,
    "an idle rank": {"data.rollout_batch_size": 1},
    "skipped groups and refills": {"algorithm": "dapo", "rollout.group_size": 2},
    "several updates": {"algorithm": {"kind": "gspo", "minibatches": 2, "epochs": 2}, "data.rollout_batch_size": 6},
    "ppo": {"algorithm": {"kind": "ppo", "critic": {"kind": "adapter", "warmup_steps": 1}}} | UNEVEN,
    "lora_ga": {"tuner": {"kind": "lora_ga", "rank": 2}},
    "lisa": LISA,
    "the plain path": {"model.fast_path": False},
    "a curriculum": {"data.generator": {"kind": "arithmetic", "window": 1, "val_size": 4}, "data.solved_at": 0.1},
    "a user's generator": {"data.generator": f"{generators.__file__}:Remixing"},
    "a proposer": {"data.generator": {"kind": "proposer", "max_new_tokens": 4}, "data.train_files": None},
    "tools": {"rollout.tools": "calculator", "rollout.max_turns": 2},
    "an agent": {"rollout.agent": f"{uneven_agent.__file__}:run", "run.steps": 4},
    "lag with tools": {"rollout.max_lag": 1, "rollout.tools": "calculator", "rollout.max_turns": 2},
    "lag with lisa": {"rollout.max_lag": 1} | LISA,
    "sharded, in full": MOVING | UNEVEN | SHARD | {"tuner": "full"},
    "sharded, with an idle rank": SHARD | {"tuner": "full", "data.rollout_batch_size": 1},
    "sharded and recomputed": SHARD | {"tuner": "full", "optim.activation_checkpointing": True, "algorithm": "ppo"},
    "sharded lisa": UNEVEN | SHARD | LISA,
    "sharded lora": MOVING | UNEVEN | SHARD,
    "sharded llama_pro": SHARD | {"tuner": {"kind": "llama_pro", "num_new_blocks": 1}},
    "sharded vera": SHARD | {"tuner": {"kind": "vera", "rank": 4}},
    "sharded reft": SHARD | {"tuner": "reft"},
    "sharded dora": SHARD | {"tuner": {"rank": 2, "use_dora": True, "modules_to_save": ["lm_head"]}},
    "quantised": {"model.quantize": "nf4", "rollout.engine.merge_weights": False},
}


def assert_two_equal_one(pair, runs, changes):
    alone = runs.train(changes, "one")
    assert any(line.get("grad_norm") for line in alone.metrics)
    assert_same_within_rounding(pair(runs.config(changes, "two")), alone.dir)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(every=3)
def test_two_ranks_learn_what_one_does(case, pair, runs):
    assert_two_equal_one(pair, runs, CASES[case])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3.5-moe", UNEVEN | {"tuner": "full"}),
        ("gpt-oss", {"data.rollout_batch_size": 1, "optim.activation_checkpointing": True}),
        ("gemma4", UNEVEN | {"tuner": "full", "optim.activation_checkpointing": True}),
        ("gpt2", UNEVEN | {"algorithm.kl_coef": 0.1}),
        ("other-mixture", {"tuner": "full", "data.rollout_batch_size": 1, "optim.activation_checkpointing": True}),
        ("recurrent", UNEVEN | {"tuner": "full"}),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
@pytest.mark.sampled(every=3)
def test_other_families_shard_and_so_do_models_on_the_plain_path(family, changes, pair, runs):
    assert_two_equal_one(pair, runs, SHARD | changes | {"model.path": tiny.save_model(runs.folder / "model", family)})


@pytest.mark.parametrize("changes", [{"algorithm": "kto"}, {"algorithm": "dpo"} | SHARD | LISA], ids=str)
def test_offline_too(changes, pair, runs):
    assert_two_equal_one(pair, runs, runs.pairs() | UNEVEN | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"tuner": {"freeze_llm": True, "freeze_aligner": False}},
        {"tuner": {"freeze_llm": True, "freeze_aligner": False}} | SHARD,
        {"tuner": {"kind": "full", "freeze_aligner": False}} | SHARD,
        pytest.param({"model.fast_path": False} | SHARD, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_one_rank_has_a_picture_and_the_other_only_text(changes, pair, vision_runs):
    assert_two_equal_one(pair, vision_runs, changes | {"data.shuffle": False})


def test_a_run_resumes_exactly_with_as_many_processes_and_closely_with_another_number(pair, runs):
    changes = MOVING | SHARD | {"tuner": "full", "run.save_every": 2}
    unbroken = pair(runs.config(changes, "unbroken"))
    assert not list(unbroken.glob("checkpoints/.*"))
    for name in ("same", "fewer"):
        shutil.rmtree(shutil.copytree(unbroken, runs.folder / name) / "checkpoints/step-000004")
    assert record(pair(runs.config(changes, "same"))) == record(unbroken)
    assert_same_within_rounding(runs.train(changes, "fewer").dir, unbroken)
    runs.train(changes | {"run.steps": 2}, "more")
    assert_same_within_rounding(pair(runs.config(changes, "more")), unbroken)
    assert etude.load(unbroken)[0].lm_head.weight.isfinite().all()


@pytest.mark.parametrize("changes", [{"data.rollout_batch_size": 1}, SHARD | {"tuner": "full", "run.seed": 1}], ids=str)
def test_replies_that_span_updates_are_those_of_one_process_and_resume_with_any_number(changes, pair, runs):
    changes = LAG | changes
    alone = runs.train(changes, "one")
    assert any(line["sampler/lag"] % 1 for line in alone.metrics[1:])
    unbroken = pair(runs.config(changes | {"run.save_every": 1, "run.keep_last": 9}, "two"))
    assert_same_within_rounding(unbroken, alone.dir)
    same, fewer = cut_back(unbroken, 1), cut_back(unbroken, 2)
    assert record(pair(runs.config(changes, same.name))) == record(unbroken)
    assert_same_within_rounding(runs.train(changes, fewer.name).dir, unbroken)


def test_a_stop_request_ends_both_at_the_same_step(pair, runs):
    place = runs.folder / "run"

    def reward(reply, task):
        if (place / "status.json").exists():
            (place / "STOP").touch()
        return len(reply)

    folder = pair(runs.config({"reward": {"path": reward, "in_process": True}, "data.val_files": None} | SHARD))
    assert saved_steps(folder) == [1]


def test_work_is_balanced_by_its_cost():
    assert balanced([1, 9, 2, 3, 4], 2) == [[0, 1], [2, 3, 4]]
    assert balanced([5], 3) == [[0], [], []]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (SHARD | {"tuner": "lora_ga"}, "run.shard does not work with tuner.kind lora_ga"),
        ({"rollout.max_lag": 1, "algorithm.mismatch_cap": None}, "needs algorithm.mismatch_cap"),
        ({"tuner": "reft", "rollout.engine": {"kind": "vllm", "url": "http://127.0.0.1:1"}}, "vLLM cannot follow"),
        ({"rollout.engine": {"kind": "vllm", "url": "http://me:key@127.0.0.1"}}, "api_key_env"),
        ({"rollout.engine": "vllm"}, "rollout.engine.url is required"),
        ({"run.ray.address": "local"}, "starts no cluster"),
    ],
)
def test_what_cannot_work_is_refused_when_the_config_is_read(changes, said, runs):
    with pytest.raises(etude.UserError, match=said):
        runs.config(changes)


@pytest.mark.parametrize("during", ["reward", "sharded update"])
def test_sigterm_to_one_rank_makes_all_save_the_last_finished_step(during, pair, runs):
    leader, armed, folder = os.getpid(), runs.folder / "armed", runs.folder / "run"

    def disturb(place):
        if place == during and armed.exists() and RunFolder(folder).status().get("step") == 2:
            if os.getpid() == leader:
                signal.raise_signal(signal.SIGTERM)
            elif place == "reward":  # the other rank is busy for longer than any scheduler waits
                threading.Event().wait(120)
                folder.with_name("waited").touch()

    def reward(reply, task):
        disturb("reward")
        return len(set(reply))

    def loss(logprobs, old_logprobs, advantages):
        disturb("sharded update")
        return -logprobs * advantages

    changes = UNEVEN | SHARD | {"tuner": "full", "reward.path": reward, "algorithm.loss": loss}
    unbroken = pair(runs.config(changes, "unbroken"))
    armed.touch()
    assert saved_steps(pair(runs.config(changes))) == [2] and not (runs.folder / "waited").exists()
    armed.unlink()
    assert record(pair(runs.config(changes))) == record(unbroken)


def test_sharded_8_bit_moments_resume_exactly_and_with_another_number_of_processes(pair, runs):
    changes = SHARD | {"tuner": "full", "optim.optimizer": "adamw_8bit", "run.save_every": 1, "run.keep_last": 9}
    unbroken = pair(runs.config(changes))
    copy = cut_back(unbroken, 1)
    assert record(pair(load_config(copy))) == record(unbroken)
    alone = etude.train(cut_back(unbroken, 2)).dir
    ours, theirs = (read_tensors(run / "checkpoints/step-000003", "weights") for run in (alone, unbroken))
    assert_close(ours, theirs, atol=1e-5, rtol=0)
