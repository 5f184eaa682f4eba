"""A sequence that is far longer than a micro-batch keeps little for its gradient, and has the same gradient."""

import pytest
import tiny
import torch

LONG = tiny.random_groups(0, ((5, (40, 33)),))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("etude.model.policy.mlp_tokens", lambda device: 16)
    monkeypatch.setattr("etude.model.attention.plain._QUERIES_AT_ONCE", 7)


def kept_shapes(policy):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: shapes.append(one.shape) or one, lambda one: one):
        policy.logprobs(LONG, 1.0)
    return shapes


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt-oss", "qwen3.5-moe", "gpt2"])
def test_a_long_pass_equals_the_plain_one(family):
    tiny.assert_equals_plain_pass(tiny.tuned(family, micro_batch_tokens=8), LONG)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_long_pass_keeps_no_logits_and_no_mlp_activations(family):
    def kept_widths(budget):
        return {shape[-1] for shape in kept_shapes(tiny.tuned(family, micro_batch_tokens=budget)) if shape[0] > 70}

    inner = 48 if family == "llama" else 128
    assert inner in kept_widths(100) and not {inner, tiny.VOCABULARY} & kept_widths(8)


def test_a_model_that_changes_its_logits_in_an_unknown_way_keeps_its_own():
    policy = tiny.tuned("gpt2", micro_batch_tokens=8)
    policy.network.register_forward_hook(lambda network, inputs, outputs: outputs.logits.mul_(0.5) is None or None)
    tiny.assert_equals_plain_pass(policy, LONG)


def test_the_plain_pass_multiplies_by_one_copy_of_a_frozen_head():
    policy = tiny.tuned("gpt2")
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile:
        policy.policy(torch.ones(3, 6, dtype=torch.long), logits_to_keep=2)
    heads = [shape for event in profile.events() for shape in event.input_shapes if tiny.VOCABULARY in shape[1:]]
    assert heads and [3, 32, tiny.VOCABULARY] not in heads
