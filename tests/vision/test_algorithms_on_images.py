"""The same words go with every picture, so only looking tells which reply is the good one."""

import numpy as np
import pytest
from PIL import Image
from tiny_runs import write_rows
from tiny_vision import noise

from etude import UserError


@pytest.fixture
def pairs(runs, model_of):
    rows = []
    for index in range(8):
        shades = np.asarray(noise(index)) // 4 + 192 * (index % 2)
        Image.fromarray(shades.astype(np.uint8)).save(runs.folder / f"{index}.png")
        chosen, rejected = "a1" if index % 2 else "1a"
        rows.append({"prompt": "?", "image": f"{index}.png", "chosen": chosen, "rejected": rejected})
    write_rows(runs.folder / "train.jsonl", rows[:4])
    write_rows(runs.folder / "val.jsonl", rows[4:])
    return {"model.path": model_of("idefics3"), "data.rollout_batch_size": 4, "run.steps": 25, "run.eval_every": 25}


@pytest.mark.parametrize("kind", ["sft", "dpo", "simpo", "orpo", "kto"])
@pytest.mark.sampled(every=5)
def test_an_offline_algorithm_learns_from_the_picture(kind, runs, pairs):
    start, *_, end = runs.train(pairs | {"algorithm": kind}).metrics
    assert end["val/loss"] < 0.34 < start["val/loss"]  # none can pass log(2) / 2 without looking
    assert kind == "sft" or end["val/accuracy"] == 1


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.thorough
def test_a_reward_model_that_looks_teaches_ppo_to_look(fast, runs, pairs):
    settings = pairs | {"model.fast_path": fast}
    judge = runs.train(settings | {"algorithm": "reward_model"}, "judge")
    assert judge.metrics[-1]["val/accuracy"] == 1
    ppo = {"algorithm": {"kind": "ppo", "critic": "adapter", "entropy_coef": 0.01}, "reward": str(judge.dir)}
    result = runs.train(settings | ppo | {"rollout.max_new_tokens": 1, "run.steps": 12 if fast else 2})
    assert not any(line["reward/errors"] for line in result.metrics[1:])
    assert max(line["sampler/logprob_gap"] for line in result.metrics[1:]) < 1e-4
    assert not fast or result.metrics[-1]["val/reward"] > result.metrics[0]["val/reward"]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_later_turns_picture_is_in_no_earlier_turns_prompt(family, runs, pairs, model_of):
    turns = zip(["user", "assistant"] * 2, ["<image>p", "x", "<image>q", "a"], strict=True)
    row = {"messages": [{"role": role, "content": text} for role, text in turns], "images": ["0.png", "1.png"]}
    write_rows(runs.folder / "train.jsonl", [row])
    settings = {"model.path": model_of(family), "algorithm": "sft", "data.rollout_batch_size": 1}
    lines = runs.train(settings).metrics
    assert lines[1]["tokens/completion"] == 4 and lines[3]["loss"] < lines[1]["loss"]
    row["messages"][-1]["content"] = "<image>"
    write_rows(runs.folder / "train.jsonl", [row])
    with pytest.raises(UserError, match="a reply holds <image>"):
        runs.train(settings, "other")
