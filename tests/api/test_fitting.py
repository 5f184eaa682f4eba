"""What `etude check` plans for a card and for main memory, with models of real sizes. No weights are made."""

import re

import pytest
import tiny
from transformers import AutoConfig

from etude.loading.plan import make_plan, plan_memory
from etude.model.memory import GB

SHAPES = {"0.5b": (896, 4864, 24, 14, 2), "8b": (4096, 12288, 36, 32, 8)}


@pytest.fixture
def model(tmp_path):
    def save(size):
        names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        sizes = dict(zip(names, SHAPES[size], strict=True), vocab_size=151936, max_position_embeddings=40960)
        AutoConfig.for_model("qwen2", **sizes).save_pretrained(tmp_path / size)
        tiny.tokenizer().save_pretrained(tmp_path / size)
        return str(tmp_path / size)

    return save


@pytest.mark.parametrize(
    ("size", "gigabytes", "settings", "remedy"),
    [
        ("8b", 16, [], "model.quantize=int8"),
        ("8b", 12, ["rollout.max_new_tokens=16384"], "model.quantize=nf4 rollout.max_new_tokens="),
        ("8b", 80, ["tuner=full"], "tuner=lora"),
        ("0.5b", 8, ["optim.activation_checkpointing=false", "optim.micro_batch_tokens=16384"], "=null"),
    ],
    ids=str,
)
@pytest.mark.sampled(every=2)
def test_a_run_that_does_not_fit_is_given_settings_that_each_make_it_fit(
    size, gigabytes, settings, remedy, model, command
):
    asked = ["check", f"model.path={model(size)}", *settings, "--memory", gigabytes]
    status, output, _ = command(*asked)
    assert status == 0 and "does not fit" in output and remedy in output
    for way in re.search(r"It would fit with (.*)\.$", output, re.M)[1].split(", or with "):
        assert "It fits" in command(*asked, *way.split())[1], way


@pytest.mark.parametrize(
    ("gigabytes", "changes", "merges", "recomputes", "offloads"),
    [
        (80, {}, True, False, False),
        (24, {}, False, True, False),
        (24, {"model.quantize": "nf4"}, False, False, False),
        (24, {"model.quantize": "nf4", "rollout.max_new_tokens": 32768}, False, True, True),
    ],
    ids=str,
)
@pytest.mark.sampled(every=3)
def test_a_card_saves_only_as_much_memory_as_it_must(gigabytes, changes, merges, recomputes, offloads, model, runs):
    usual = {"model.path": model("8b"), "model.dtype": "auto", "rollout.max_new_tokens": 1500}
    plan = make_plan(runs.config(usual | changes), card_gb=gigabytes)
    optim, engine = plan.config.optim, plan.config.rollout.engine
    assert (engine.merge_weights, optim.activation_checkpointing, optim.offload_activations) == (
        merges,
        recomputes,
        offloads,
    )
    assert plan.memory.estimate.peak <= 0.9 * gigabytes * GB


@pytest.mark.parametrize(
    ("size", "changes", "merges"),
    [("0.5b", {}, True), ("0.5b", {"model.quantize": "nf4"}, False), ("8b", {}, False)],
    ids=str,
)
def test_main_memory_decides_by_its_total_and_not_by_what_is_free(size, changes, merges, model, runs, monkeypatch):
    monkeypatch.setattr("etude.model.backend.Backend.memory", lambda backend: (GB, 24 * GB))
    plan = make_plan(runs.config({"model.path": model(size), "model.dtype": "bfloat16"} | changes))
    assert plan.config.rollout.engine.merge_weights is merges


@pytest.mark.parametrize(("tuner", "measured_gb"), [("full", 8.8), ("lora", 4.7)])
def test_the_estimate_covers_a_sharded_run_in_main_memory(tuner, measured_gb, runs, tmp_path, monkeypatch):
    """The figures are each process's peak in the step of `benchmarks/growth.py`, with SmolLM2-360M over two shards."""
    monkeypatch.setattr("etude.model.backend.Backend.memory", lambda backend: (23 * GB, 23 * GB))
    sizes = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "vocab_size": 49152}
    heads = {"num_attention_heads": 15, "num_key_value_heads": 5, "tie_word_embeddings": True}
    AutoConfig.for_model("llama", **sizes, **heads).save_pretrained(tmp_path / "360m")
    step = {"data.max_prompt_length": 100, "rollout.group_size": 8, "rollout.max_new_tokens": 16}
    sharded = {"model.path": str(tmp_path / "360m"), "tuner": tuner, "run.processes": 2, "run.shard": True}
    assert measured_gb < plan_memory(runs.config(step | sharded), None).estimate.peak / GB < 1.3 * measured_gb


def test_a_resume_keeps_the_choice_that_was_made_with_less_memory(runs, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("etude.model.backend.Backend.memory", lambda backend: (GB // 2, GB // 2))
        runs.train({"run.steps": 1})
    assert "merge_weights: false" in (runs.train({"run.steps": 2}).dir / "config.yaml").read_text()
