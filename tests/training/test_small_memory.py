"""Whole runs with quantised weights, with one copy of the weights, and with Adam's moments in 8 bits."""

import pytest
import tiny
import torch
import transformers
from tiny_runs import assert_same_within_rounding, cut_back, record
from torch.testing import assert_close

import etude
from etude.engines.cpu import weights as sampler_weights
from etude.errors import UserError
from etude.kernels.lazy import LazyWeight
from etude.loading.policies import load_trained, load_tuned
from etude.model.backend import choose_backend
from etude.runs.opening import open_run

CPU = choose_backend("cpu", "float32")
ONE_COPY = {"rollout.engine.merge_weights": False}
BRIEF = {"run.steps": 2, "run.save_every": 1, "data.val_files": None}
TUNERS = {
    "lora": {"rank": 2, "modules_to_save": ["layers.0.mlp.up_proj"]},
    "dora": {"rank": 2, "use_dora": True},
    "vera": {"kind": "vera", "rank": 4},
    "pissa": {"rank": 2, "init": "pissa"},
    "lora_ga": {"kind": "lora_ga", "rank": 2},
    "adalora": {"kind": "adalora", "init_r": 3, "target_r": 2, "tinit": 0, "tfinal": 0, "delta_t": 1},
    "boft": {"kind": "boft"},
    "fourierft": {"kind": "fourierft", "n_frequency": 20},
    "reft": {"kind": "reft"},
    "llama_pro": {"kind": "llama_pro", "num_new_blocks": 1},
}
PATHS = tiny.flat(tiny.random_groups(0))[:3]


def trained_network(run):
    config, checkpoint = open_run(run.dir)
    return load_trained(config, CPU, checkpoint).policy.network


@pytest.mark.parametrize("tuner", TUNERS)
@pytest.mark.sampled(every=10)
def test_a_tuner_samples_what_it_trains_resumes_exactly_and_exports(tuner, runs, command, tmp_path):
    changes = BRIEF | {"model.quantize": "nf4", "tuner": TUNERS[tuner], "algorithm.kl_coef": 0.1}
    run = runs.train(changes | ONE_COPY)
    assert run.metrics[-1]["sampler/logprob_gap"] < 1e-5 and run.metrics[-1]["kl"] > 0
    assert record(etude.train(cut_back(run.dir, 1)).dir) == record(run.dir)
    assert_same_within_rounding(runs.train(changes, "merged").dir, run.dir)
    if tuner != "reft":
        assert command("export", run.dir, tmp_path / "out")[0] == 0
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        assert_close(*(tiny.one_at_a_time(one, PATHS) for one in (exported, trained_network(run))), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"model.quantize": "int8", "model.dtype": "bfloat16"} | ONE_COPY,
        {"tuner": "full", "optim.optimizer": "adamw_8bit"},
        {"model.quantize": "nf4", "model.fast_path": False},
        {"model.quantize": "nf4", "algorithm": {"kind": "ppo", "critic": {"kind": "adapter"}}},
    ],
    ids=str,
)
@pytest.mark.thorough
def test_it_resumes_exactly_after_every_step(changes, runs):
    runs.assert_resumes_exactly(changes)


@pytest.mark.parametrize("family", ["llama-biased-scaled", "qwen3.5-moe"])
def test_without_merging_the_sampler_copies_no_frozen_weight(family, runs, monkeypatch, tmp_path):
    changes = BRIEF | {"model.path": tiny.save_model(tmp_path / "model", family), "tuner.rank": 2}
    merged = runs.train(changes, "merged")
    monkeypatch.setattr(sampler_weights, "plain_weights", None)
    assert_same_within_rounding(runs.train(changes | ONE_COPY).dir, merged.dir)


@pytest.mark.parametrize("start", ["run", "adapter"])
@pytest.mark.sampled(every=2)
def test_a_later_stage_keeps_what_a_quantised_one_learned_and_stays_small(start, runs, command, tmp_path):
    """Quantising the merged weights again would give back the base's own codes."""
    first = runs.train(BRIEF | {"model.quantize": "nf4"}, "first")
    changes = BRIEF | {"model.quantize": "nf4", "model.path": str(first.dir)}
    if start == "adapter":
        status, _, output = command("export", first.dir, tmp_path / "adapter", "--adapter")
        assert status == 0 and "Load the base in nf4" in output
        assert "load_in_4bit" in (tmp_path / "adapter/README.md").read_text()
        changes |= {"model.path": runs.base["model"]["path"], "model.adapter": str(tmp_path / "adapter")}
    network = load_tuned(runs.config(changes), CPU).policy.network
    assert sum(isinstance(weight, LazyWeight) for weight in network.parameters()) == 14
    with torch.no_grad():
        assert_close(tiny.one_at_a_time(network, PATHS), tiny.one_at_a_time(trained_network(first), PATHS))
    second = runs.train(changes | ONE_COPY, "second")
    assert second.metrics[-1]["sampler/logprob_gap"] < 1e-5
    assert command("export", second.dir, tmp_path / "out")[0] == 0


@pytest.mark.parametrize("fast_path", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_an_adapter_on_quantised_experts_exports_and_goes_on_training(fast_path, runs, command, tmp_path):
    changes = BRIEF | {"model.path": tiny.save_model(tmp_path / "base", "mixtral"), "model.quantize": "nf4"}
    first = runs.train(changes | {"tuner.rank": 2, "run.steps": 1}, "first")
    assert command("export", first.dir, tmp_path / "adapter", "--adapter")[0] == 0
    changes |= {"model.adapter": str(tmp_path / "adapter"), "tuner": "peft", "model.fast_path": fast_path}
    with torch.no_grad():
        networks = (load_tuned(runs.config(changes), CPU).policy.network, trained_network(first))
        assert_close(*(tiny.one_at_a_time(one, PATHS) for one in networks), atol=1e-4, rtol=0)
    last = runs.train(changes | {"run.steps": 1}, "second").metrics[-1]
    assert last["sampler/logprob_gap"] < 1e-5 < last["grad_norm"]
    assert command("export", tmp_path / "second", tmp_path / "out")[0] == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"tuner": "full"}, "trains them"), ({"run.shard": True}, "run.shard does not work with model.quantize")],
)
def test_what_cannot_be_quantised_is_refused(changes, cause, runs):
    with pytest.raises(UserError, match=cause):
        runs.config(changes | {"model.quantize": "nf4"})


@pytest.mark.parametrize("change", [{"model.quantize": "int8"}, {"optim.optimizer": "adamw_8bit"}], ids=str)
def test_a_run_keeps_its_format_and_its_optimizer(change, runs):
    runs.train(BRIEF)
    with pytest.raises(UserError, match=f"other settings: {next(iter(change))}"):
        runs.train(BRIEF | change | {"run.steps": 3})


def test_a_later_stage_cannot_change_the_format_and_its_card_names_it(runs, command, tmp_path):
    later = BRIEF | {"model.path": str(runs.train(BRIEF | {"model.quantize": "nf4"}, "first").dir)}
    with pytest.raises(etude.UserError, match="learned on weights in nf4"):
        runs.train(later | {"model.quantize": "int8"}, "refused")
    assert command("export", runs.train(later).dir, tmp_path / "out")[0] == 0
    assert "its weights were quantised to: nf4" in (tmp_path / "out/README.md").read_text()


def test_a_run_is_used_only_in_the_format_that_it_trained_in(runs, command):
    run = runs.train({"run.steps": 1})
    code, _, error = command("eval", run.dir, "model.quantize=nf4")
    assert code == 2 and "was trained with null" in error and "etude export" in error
    with pytest.raises(UserError, match="was trained with null"):
        etude.generate(run.dir, "out.jsonl", {"model": {"quantize": "int8"}})
