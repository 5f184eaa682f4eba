"""The defaults that a card's memory decides, for models of real sizes. No weights are made."""

import pytest
import tiny
import torch
from transformers import AutoConfig

from etude.loading.plan import make_plan
from etude.model.memory import GB

SHAPES = {"1.5b": (1536, 8960, 12, 2, True), "7b": (3584, 18944, 28, 4, False)}


def plan_for(gpu_runs, monkeypatch, size, gigabytes, changes):
    width, inner, heads, kv_heads, tied = SHAPES[size]
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 28, "vocab_size": 151936}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "tie_word_embeddings": tied}
    AutoConfig.for_model("qwen2", **sizes).save_pretrained(folder := gpu_runs.folder / size)
    tiny.tokenizer().save_pretrained(folder)
    monkeypatch.setattr("etude.model.backend.Backend.memory", lambda backend: (gigabytes * GB, gigabytes * GB))
    work = {"data.rollout_batch_size": 32, "rollout.group_size": 8, "rollout.max_new_tokens": 1024}
    return make_plan(gpu_runs.config({"model.path": str(folder), "model.dtype": "bfloat16"} | work | changes))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("size", "gigabytes", "changes", "recomputes", "fewest_tokens"),
    [
        ("1.5b", 24, {}, False, 4096),
        ("1.5b", 80, {}, False, 16384),
        ("1.5b", 24, {"rollout.max_new_tokens": 8192}, True, 16384),
        ("1.5b", 24, {"rollout.max_new_tokens": 8192, "optim.activation_checkpointing": False}, False, 4096),
        ("1.5b", 80, {"tuner": "full"}, False, 16384),
        ("7b", 80, {}, False, 6144),
        ("7b", 40, {"rollout.max_new_tokens": 2048}, True, 4096),
    ],
    ids=str,
)
@pytest.mark.sampled(every=2)
def test_the_defaults_fit_the_card_and_use_it(
    size, gigabytes, changes, recomputes, fewest_tokens, gpu_runs, monkeypatch
):
    plan = plan_for(gpu_runs, monkeypatch, size, gigabytes, changes)
    optim = plan.config.optim
    assert optim.activation_checkpointing is recomputes and optim.micro_batch_tokens >= fewest_tokens
    assert plan.cache_tokens > 50_000
    if "optim.activation_checkpointing" not in changes:
        assert plan.memory.estimate.peak <= 0.9 * gigabytes * GB


@pytest.mark.emulated
@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_the_estimate_covers_what_a_pass_keeps_for_its_gradient(family, card):
    from etude.model.memory import footprint

    policy, kept = tiny.tuned(family, device="cuda"), {}

    def note(tensor):
        if tensor.dim() > 1 and len(tensor) == 20:
            kept[id(tensor.untyped_storage())] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        policy.logprobs([[tiny.trajectory([5], [6] * 20)]], 1.0)
    found = sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) / 20
    estimated = footprint(policy.network.config, policy.backend, fast=True, recompute=policy.recompute)
    assert 0.5 < found / estimated.activations <= 1
