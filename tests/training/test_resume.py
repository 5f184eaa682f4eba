import json
import shutil
import sys
from pathlib import Path

import generators
import pytest
import tiny
from safetensors.torch import load_file
from tiny_runs import EVERYTHING, ROWS, record, saved_steps, write_rows

import etude
from etude.config.loading import load_config

# A new tuner, algorithm or task source joins with a line here.
CASES = {
    "full tuning": {"tuner": "full"},
    "bfloat16": {"model.dtype": "bfloat16"},
    "the plain path": {"model.fast_path": False},
    "kl in the reward, several updates": {"algorithm.kl_in": "reward", "algorithm.minibatches": 2},
    "cosine": {"optim.schedule": {"kind": "cosine", "warmup_steps": 2, "warmup_lr_init": 1e-3, "lr_min": 1e-4}},
    "files and adaptive levels": {
        "data.generator": {"kind": "arithmetic", "window": 2, "raise_at": 0.5, "lower_at": 0.4, "start_level": 3},
        "data.rollout_batch_size": 5,
        "data.solved_at": 0.3,
    },
    "a user's generator": {"data.generator": {"path": f"{generators.__file__}:Remixing", "pool_size": 5}},
    "choosing among rows": {"data.selection": "informative", "data.solved_at": 0.3, "rollout.group_size": 2},
    "sampling ahead, with made tasks": {"rollout.max_lag": 1, "data.generator": f"{generators.__file__}:Remixing"},
    "a proposer": {
        "data.generator": {"kind": "proposer", "max_new_tokens": 4, "val_size": 4, "pool_size": 6},
        "data.solved_at": 0.3,
        "data.train_files": None,
    },
}


def test_resume_is_exact_at_every_step_while_every_part_moves(runs):
    lines = runs.assert_resumes_exactly({}).metrics[1:]
    assert len({line["kl_coef"] for line in lines}) == 9
    assert len({line["lr"] for line in lines}) >= 5
    saved = runs.folder / "unbroken/checkpoints/step-000009"
    assert json.loads((saved / "schedule.json").read_text())["record"]["scale"] == 0.5
    assert load_file(saved / "algorithm.safetensors")
    assert all("lora_" in name for name in load_file(saved / "weights.safetensors"))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thorough
def test_resume_is_exact(case, runs):
    runs.assert_resumes_exactly(CASES[case])


KL = {"kl_coef": 0.1, "kl_target": 0.01, "reference": {"decay": 0.7, "every": 2}}
ONLINE = [
    *({"kind": kind} | KL for kind in ("dr_grpo", "cispo", "rloo", "reinforce_pp", "remax")),
    {"kind": "dapo", "entropy_coef": 0.01},
    {"kind": "gspo", "minibatches": 2},
    {"kind": "ppo", "critic": {"kind": "head"}} | KL,
    {"kind": "ppo", "critic": {"kind": "adapter", "warmup_steps": 2}},
]
OFFLINE = [
    *({"kind": kind} for kind in ("sft", "simpo", "orpo", "reward_model")),
    *({"kind": kind, "reference": KL["reference"]} for kind in ("dpo", "kto")),
]


@pytest.mark.parametrize("algorithm", ONLINE, ids=lambda algorithm: algorithm["kind"])
@pytest.mark.thorough
def test_each_online_algorithm_resumes_exactly(algorithm, runs):
    lines = runs.assert_resumes_exactly({"algorithm": algorithm, "rollout.group_size": 2}).metrics
    assert algorithm["kind"] != "dapo" or any(line["groups/played"] > 2 for line in lines[1:])


@pytest.mark.parametrize("algorithm", OFFLINE, ids=lambda algorithm: algorithm["kind"])
@pytest.mark.sampled(every=6)
def test_each_offline_algorithm_resumes_exactly_with_dropout(algorithm, runs):
    runs.assert_resumes_exactly({"algorithm": algorithm, "tuner.dropout": 0.2} | runs.pairs())


def test_extending_step_by_step_equals_one_long_run(runs):
    whole = record(runs.train(EVERYTHING, "whole").dir)
    for steps in (3, 4, 7, 9):
        pieces = record(runs.train(EVERYTHING | {"run.steps": steps}, "pieces").dir)
    del pieces["state"]["grader.json"], whole["state"]["grader.json"]  # it counts the extra evaluations
    assert pieces["state"] == whole["state"]
    for ours, theirs in zip(pieces["metrics"], whole["metrics"], strict=True):
        assert ours.items() >= theirs.items()  # each former last step keeps its evaluation


def test_an_extended_schedule_goes_on_as_the_longer_one_would(runs):
    schedule = {"optim.schedule": {"kind": "linear"}}
    runs.train(schedule | {"run.steps": 2})
    rates = [line["lr"] for line in runs.train(schedule | {"run.steps": 4}).metrics[1:]]
    assert rates == pytest.approx([3e-3, 1.5e-3, 1.5e-3, 0.75e-3])


def test_a_moved_folder_resumes_by_its_name_alone(runs, command, notes):
    whole = runs.train({"run.steps": 5, "run.eval_every": 1}, "whole")
    moved = shutil.move(runs.train({"run.eval_every": 1}).dir, runs.folder / "else where")
    assert command("train", moved, "run.steps=5", "run.keep_last=1")[0] == 0
    assert record(moved) == record(whole.dir)
    assert "run.keep_last was 2, and is now 1" in notes.text
    assert not (runs.folder / "run").exists()


def test_a_finished_run_is_left_as_it_is_and_says_so(runs, notes):
    first = runs.finished()
    config = (first.dir / "config.yaml").read_text()
    assert runs.train({"run.steps": 1}).metrics == runs.train({"optim.lr": 0.5}).metrics == first.metrics
    assert (first.dir / "config.yaml").read_text() == config
    assert json.loads((first.dir / "status.json").read_text())["steps"] == 3
    assert "already ended at step 3, so nothing is trained (optim.lr was 0.003, and is now 0.5)" in notes.text


def test_a_run_used_as_a_template_does_not_give_its_tuners_defaults_to_another(runs):
    folder = runs.train({"optim.lr": None, "algorithm": "sft"} | runs.pairs()).dir
    assert load_config(folder).optim.lr == 3e-4
    assert load_config(folder, ["tuner.kind=full"]).optim.lr is None
    assert load_config(folder, ["optim.lr=3e-4", "tuner.kind=full"]).optim.lr == 3e-4
    assert load_config(folder, ["tuner.kind=vera"]).tuner == runs.config({"tuner": "vera"}).tuner
    assert load_config(folder, ["tuner.rank=8"]).tuner == load_config(folder).tuner


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"tuner.rank": 4}, "tuner.rank was 8, and is now 4"),
        ({"tuner": "full"}, "tuner.kind"),
        ({"run.seed": 1}, "run.seed"),
        ({"model.dtype": "bfloat16"}, "model.dtype"),
        ({"data.system_prompt": "think"}, "content of the tasks"),
        ({"data.train_files": "val.jsonl"}, "data.train_files"),
    ],
)
@pytest.mark.sampled(every=2)
def test_a_different_run_is_refused_by_name_and_nothing_is_touched(change, named, runs):
    folder = runs.finished().dir
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    with pytest.raises(etude.UserError, match=named):
        runs.train({"run.steps": 5} | change)
    assert {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()} == before


def test_content_decides_and_not_a_files_name(runs, tmp_path):
    model = {"model.path": tiny.save_model(tmp_path / "model")}
    runs.train(model)
    shutil.copy("train.jsonl", "renamed.jsonl")
    assert runs.train(model | {"data.train_files": "renamed.jsonl", "run.steps": 4}).step == 4
    assert runs.train({"model.path": str(shutil.copytree("model", "moved")), "run.steps": 5}).step == 5
    tiny.save_model(tmp_path / "model", seed=1)
    with pytest.raises(etude.UserError, match=r"weights at model\.path"):
        runs.train(model)
    write_rows(tmp_path / "train.jsonl", [*ROWS[:7], ROWS[7] | {"answer": 99}])
    with pytest.raises(etude.UserError, match="content of the tasks"):
        runs.train(model)


@pytest.mark.parametrize("mode", ["max", "min"])
def test_the_last_few_checkpoints_and_the_best_are_kept(mode, runs):
    changes = {"run.steps": 9, "run.save_every": 1, "run.best_metric": "entropy", "run.best_mode": mode}
    result = runs.train(changes)
    best = {"max": max, "min": min}[mode](result.metrics[1:], key=lambda line: line["entropy"])
    assert saved_steps(result.dir) == sorted({best["step"], 8, 9})


def test_early_stopping_counts_across_a_resume(runs, notes):
    changes = {"run.eval_every": 1, "run.early_stop_patience": 3, "run.best_metric": "lr"}
    runs.train(changes)
    assert runs.train(changes | {"run.steps": 50}).step == 4
    assert "Ended early" in notes.text


def test_a_change_of_rendering_that_the_first_prompt_hides_is_refused(runs):
    (template := runs.folder / "mine.jinja").write_text(tiny.TEMPLATE)
    changes = {"data.chat_template": str(template), "data.overlong": "truncate", "data.max_prompt_length": 60}
    runs.train(changes)
    with pytest.raises(etude.UserError, match="How tasks are rendered"):
        runs.train(changes | {"data.max_prompt_length": 7})
    template.write_text(tiny.TEMPLATE.replace("m.content", "m.content.replace('3', 'three')"))
    with pytest.raises(etude.UserError, match="How tasks are rendered"):
        runs.train(changes)


@pytest.mark.skipif(sys.platform != "linux", reason="reads this process's mappings")
@pytest.mark.parametrize("changes", [{"algorithm": "ppo"}, {"tuner": "adalora"}], ids=str)
def test_a_resumed_run_lets_go_of_its_checkpoints_files(changes, runs):
    mapped = []

    def reward(reply, task):
        mapped[:] = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(runs.folder) in line]
        return len(reply)

    changes = changes | EVERYTHING | {"reward.path": reward, "data.val_files": None, "optim.schedule": "constant"}
    for steps in (2, 3):
        runs.train(changes | {"run.steps": steps})
    assert mapped == []
