"""The trainer's fused pass against transformers' own, in log-probs and gradients."""

from itertools import cycle

import pytest
import tiny
import torch
from torch.testing import assert_close

from etude.model.quantization import make_plain

TUNERS = {
    "lora on some layers": {"rank": 2, "target_modules": ["q_proj", "v_proj", "down_proj"]},
    "lora on the head": {"rank": 2, "target_modules": ["k_proj", "lm_head"]},
    "dora": {"rank": 2, "use_dora": True},
    "adalora": {"kind": "adalora", "init_r": 3, "target_r": 2},
    "vera": {"kind": "vera", "rank": 4},
    "boft": "boft",
    "fourierft": {"kind": "fourierft", "n_frequency": 20, "scaling": 30},
    "reft": "reft",
    "llama_pro": {"kind": "llama_pro", "num_new_blocks": 1},
}


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("family", tiny.FAMILIES_ON_KERNELS)
@pytest.mark.sampled(every=15)
def test_each_family_equals_the_plain_pass(family, tuner, card):
    policy = tiny.tuned(family, tuner, device="cuda")
    assert policy.fused
    tiny.assert_equals_plain_pass(policy, tiny.random_groups(0, [(7, (9, 1, 3)), (1, (3,))]))


@pytest.mark.parametrize(("family", "tuner"), list(zip(tiny.FAMILIES_ON_TORCH_OPS, cycle(["lora", "full"]))))
@pytest.mark.sampled(every=5)
def test_each_family_on_torch_ops_equals_the_plain_pass(family, tuner, plain_kernels):
    policy = tiny.tuned(family, tuner, device="cuda", recompute=tuner == "full")
    tiny.assert_equals_plain_pass(policy, tiny.random_groups(0, [(7, (9, 1, 3))]))


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "tuner"), [("gpt-oss", "full"), ("gemma2", "lora"), ("qwen3.5-moe", "lora")])
def test_the_kernels_of_experts_sinks_and_caps_equal_the_plain_pass_with_no_wait(family, tuner, card):
    policy, groups = tiny.tuned(family, tuner, device="cuda"), tiny.random_groups(0, [(7, (9, 1, 3))])
    tiny.assert_equals_plain_pass(policy, groups)
    if card is not None:
        card.clear()
        policy.logprobs(groups, 1.0).sum().backward()
        assert card["launches"] and not card["waits"]


@pytest.mark.parametrize("tuner", TUNERS)
@pytest.mark.sampled(every=5)
def test_each_tuner_equals_the_plain_pass(tuner, plain_kernels):
    tiny.assert_equals_plain_pass(tiny.tuned("qwen2", TUNERS[tuner], device="cuda"), tiny.random_groups(0))


@pytest.mark.thorough
def test_runs_of_several_tiles_and_recomputed_layers_equal_the_plain_pass(card):
    policy = tiny.tuned("qwen2", device="cuda", recompute=True)
    tiny.assert_equals_plain_pass(policy, tiny.random_groups(0, [(70, (67, 3))]))


def test_an_activation_that_has_no_kernel_is_the_models_own(plain_kernels):
    network = tiny.network(hidden_act="relu").to("cuda")
    tiny.attach(network, "full")
    tiny.assert_equals_plain_pass(tiny.policy(network, device="cuda"), tiny.random_groups(0))


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.sampled(every=2)
def test_entropies_bans_and_a_biased_head_equal_the_plain_pass_over_several_chunks(tuner, card):
    network = tiny.network("gemma3", tie_word_embeddings=False).to("cuda")
    network.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, tiny.VOCABULARY).to("cuda"), requires_grad=False)
    tiny.attach(network, tuner)
    policy, groups, found = tiny.policy(network, device="cuda"), tiny.random_groups(3, [(5, (4, 3)), (2, (6,))]), []
    policy.banned = tuple(set(range(tiny.VOCABULARY)) - {token for path in tiny.flat(groups) for token in path.tokens})
    vars(policy.backend)["logits_per_chunk"] = 5 * tiny.VOCABULARY
    tiny.disturb(policy.trainable().values(), 0.02)
    for policy.fast in (True, False):
        values = torch.cat(policy.forward(groups, 0.7, entropy=True)[:2])
        found.append((values, tiny.gradient(policy, values)))
    assert_close(found[0], found[1], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.sampled(every=2)
def test_bfloat16_stays_near_float32(tuner, card):
    groups = tiny.random_groups(0, [(7, (9, 12))])
    narrow, wide = (tiny.tuned("qwen3", tuner, dtype, device="cuda") for dtype in ("bfloat16", "float32"))
    found, wanted = narrow.logprobs(groups, 1.0), wide.logprobs(groups, 1.0)
    assert found.dtype == torch.float32 and (found - wanted).abs().mean() < 0.05
    found, wanted = tiny.gradient(narrow, found), tiny.gradient(wide, wanted)
    assert (found - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
@pytest.mark.sampled(every=2)
def test_quantised_weights_give_what_a_plain_model_of_the_same_values_does(family, card):
    small, plain = (tiny.tuned(family, device="cuda", quantize="nf4") for _ in range(2))
    groups = tiny.random_groups(0, [(7, (9, 3))])
    ours, theirs = small.logprobs(groups, 1.0), tiny.one_at_a_time(make_plain(plain.network), tiny.flat(groups))
    assert (ours - theirs).abs().max() < 1e-4
    ours, theirs = tiny.gradient(small, ours), tiny.gradient(plain, theirs)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_a_long_pass_keeps_only_one_input_a_layer_and_keeps_that_in_main_memory(plain_kernels, monkeypatch):
    monkeypatch.setattr("etude.model.policy.mlp_tokens", lambda device: 8)
    policy, groups, kept = tiny.tuned(device="cuda", recompute=True, offload=True), tiny.random_groups(0), []

    def watched(**options):
        hooks = torch.autograd.graph.save_on_cpu(**options)
        pack = hooks.pack_hook
        hooks.pack_hook = lambda tensor: kept.append(pack(tensor)) or kept[-1]
        return hooks

    monkeypatch.setattr("etude.model.recompute.save_on_cpu", watched)
    tiny.assert_equals_plain_pass(policy, groups)
    inputs = [tensor for _, tensor in kept if tensor.numel()]
    assert [(tensor.device.type, *tensor.shape) for tensor in inputs] == [("cpu", policy.cost(groups), 32)] * 2
