import copy
import random

import pytest
import tiny
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from etude.kernels.inputs import AttentionSpec
from etude.model import linear, logprobs
from etude.model.attention.base import TreeAttention
from etude.model.attention.cpu_split import SplitAttention, attention_part, plain_attention_part
from etude.model.attention.plain import plain_attention
from etude.model.packing import Tree, pack, packed_length
from etude.model.routing import Routing
from etude.model.verify import why_model_is_not_fast
from etude.types import Trajectory

SPEC = AttentionSpec(4, 2, 8, 0.3)


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("family", [*tiny.FAST, *tiny.PLAIN])
def test_logprobs_and_gradients_equal_a_plain_pass(family, tuner):
    tiny.assert_equals_plain_pass(tiny.tuned(family, tuner), tiny.random_groups(0))


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
def test_activation_checkpointing_keeps_less_and_changes_nothing(family):
    def kept(policy):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            policy.logprobs(tiny.random_groups(0), 1.0)
        return sum(sizes)

    tiny.assert_equals_plain_pass(tiny.tuned(family, "lora", recompute=True), tiny.random_groups(0))
    assert kept(tiny.tuned(family, "lora", recompute=True)) < kept(tiny.tuned(family, "lora")) / 2


@pytest.mark.parametrize("seed", range(12))
def test_any_shapes_with_repeats_and_gaps_between_actions(seed):
    rng = random.Random(seed)

    def path(start):
        tokens = (*start, *(rng.randrange(1, 3) for _ in range(rng.randint(2, 9))))  # few tokens, so that starts agree
        return Trajectory(tokens, tuple(sorted(rng.sample(range(1, len(tokens)), rng.randint(1, len(tokens) - 1)))), ())

    starts = [[rng.randrange(tiny.VOCABULARY) for _ in range(rng.randint(0, 6))] for _ in range(3)]
    groups = [[path(start) for _ in range(rng.randint(1, 5))] for start in starts]
    groups[0].append(groups[0][0])
    tiny.assert_equals_plain_pass(tiny.tuned(rng.choice(["llama", "mistral"]), "lora"), groups)


def test_the_example_of_a_pack():
    group = [tiny.trajectory([1, 2, 3], [24, 25, 26]), tiny.trajectory([1, 2, 3], [21, 22])]
    packed = pack([group], torch.device("cpu"))
    inputs = tiny.policy(tiny.network()).lay_out(packed.spans)
    assert inputs.tokens.tolist() == [1, 2, 3, 24, 25, 21]
    assert inputs.positions.tolist() == [0, 1, 2, 3, 4, 3]
    assert packed.predictors.tolist() == [2, 3, 4, 2, 5]
    assert packed.actions.tolist() == [24, 25, 26, 21, 22]
    assert packed_length(group) == packed_length(group + group) == 6


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_final_token_that_equals_the_padding_is_still_scored(family):
    group = [tiny.trajectory([5, 6], [9, tiny.END]), tiny.trajectory([5, 6], [9, 8, 7, 6])]
    assert len(tiny.tuned(family, "lora").logprobs([group], 1.0)) == 6
    tiny.assert_equals_plain_pass(tiny.tuned(family, "lora"), [group])


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_logits_exist_only_a_chunk_at_a_time(tuner, monkeypatch):
    monkeypatch.setattr("etude.model.backend.LOGITS_PER_CHUNK", 5 * tiny.VOCABULARY)
    policy, groups, rows = tiny.tuned("llama", tuner), tiny.random_groups(0), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[1:] == (tiny.VOCABULARY,) and not function.is_view:
                rows.append(len(result))
            return result

    with Watch():
        policy.logprobs(groups, 1.0).sum().backward()
    assert max(rows) == 5
    tiny.assert_equals_plain_pass(policy, groups)


def test_temperature_scales_the_logits():
    picked = logprobs.pick_logprobs(torch.tensor([[0.0, 1.0]]), torch.tensor([1]), 0.5, banned=(), entropy=False)
    assert picked.exp().item() == pytest.approx(0.881, abs=1e-3)


@pytest.mark.parametrize("hardware", [True, False], ids=["native", "upcast"])
@pytest.mark.parametrize(
    ("family", "tuner"), [("llama", "lora"), ("gemma3", "full"), ("gpt2", "lora"), ("gpt2", "full")]
)
def test_bfloat16_stays_near_float32(family, tuner, hardware, monkeypatch):
    monkeypatch.setattr("etude.model.backend.has_fast_bfloat16", lambda device: hardware)
    narrow, groups = tiny.tuned(family, tuner, "bfloat16"), tiny.random_groups(0)
    wide = tiny.policy(copy.deepcopy(narrow.network).float(), fast=narrow.fast)
    ours, exact = narrow.logprobs(groups, 1.0), wide.logprobs(groups, 1.0)
    assert {parameter.dtype for parameter in narrow.trainable().values()} == {torch.float32}
    assert (ours - exact).abs().mean() < 0.05
    assert torch.cosine_similarity(tiny.gradient(narrow, ours), tiny.gradient(wide, exact), dim=0) > 0.99


def test_an_upcast_product_equals_the_bfloat16_one(monkeypatch):
    monkeypatch.setattr("etude.model.backend.has_fast_bfloat16", lambda device: False)
    torch.manual_seed(0)
    inputs, weight = torch.randn(9, 64).bfloat16(), torch.randn(16, 64).bfloat16()
    assert_close(linear.linear(inputs, weight), inputs @ weight.T)


@pytest.mark.parametrize("backend", [TreeAttention, SplitAttention])
def test_the_kernels_for_other_devices_equal_those_for_the_cpu(backend):
    torch.manual_seed(0)
    trees = [Tree(range(4), (range(4, 9), range(9, 10))), Tree(range(10, 13))]
    states = [torch.randn(13, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    split, plain = (
        backend(trees)(*states, SPEC, None),
        plain_attention(*states, trees, SPEC, None),
    )
    assert_close(split, plain)
    grad = torch.randn_like(split)
    assert_close(torch.autograd.grad(split, states, grad), torch.autograd.grad(plain, states, grad))

    part = (torch.randn(3, 2, 4, 8), torch.randn(3, 2, 6, 8), torch.randn(3, 2, 6, 8), torch.randn(3, 1, 4, 6), 0.3)
    assert_close(attention_part(*part), plain_attention_part(*part))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("backend", [TreeAttention, SplitAttention])
def test_the_attention_gradient_holds_over_many_blocks_and_large_scores(backend, dtype, tolerance, monkeypatch):
    monkeypatch.setattr("etude.model.backend.has_fast_bfloat16", lambda device: True)
    torch.manual_seed(0)
    trees = [Tree(range(600), (range(600, 750), range(750, 890)))]
    # A shared offset of 3 puts the scores near 40, where bfloat16 has steps of 0.25.
    states = [(torch.randn(890, heads, 16) + offset).to(dtype) for heads, offset in ((4, 3), (2, 3), (2, 0))]
    narrow, exact = ([state.to(kind).requires_grad_() for state in states] for kind in (dtype, torch.float64))
    grad = torch.randn(890, 4, 16).to(dtype)
    ours = torch.autograd.grad(backend(trees)(*narrow, SPEC, None), narrow, grad)
    plain = torch.autograd.grad(plain_attention(*exact, trees, SPEC, None), exact, grad.double())
    for found, wanted in zip(ours, plain, strict=True):
        assert (found - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize("family", tiny.FAST)
def test_the_listed_families_pass_the_check_at_load(family):
    assert why_model_is_not_fast(tiny.policy(tiny.network(family))) is None


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3.5-moe"])
def test_in_bfloat16_a_mixture_is_checked_under_its_own_routing(family, monkeypatch):
    policy, replayed, choose = tiny.tuned(family, dtype="bfloat16"), [], Routing.choose
    monkeypatch.setattr(Routing, "choose", lambda one, *rest: replayed.append(one.replayed) or choose(one, *rest))
    assert why_model_is_not_fast(policy) is None and replayed[0].min() >= 0


@pytest.mark.parametrize("family", tiny.PLAIN)
def test_other_models_are_given_a_reason(family):
    assert why_model_is_not_fast(tiny.policy(tiny.network(family)))


def test_a_model_that_computes_something_else_fails_the_check():
    model = tiny.network()
    model.model.layers[0].register_forward_hook(lambda layer, inputs, output: output * 1.2)
    assert "differs from the model's own pass" in why_model_is_not_fast(tiny.policy(model))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_starts_as_the_base_and_merges_to_the_same_map(family):
    base, model, groups = tiny.network(family), tiny.network(family), tiny.flat(tiny.random_groups(0))
    tiny.attach(model, {"rank": 2})
    assert torch.equal(tiny.one_at_a_time(model, groups), tiny.one_at_a_time(base, groups))
    tiny.disturb(parameter for parameter in model.parameters() if parameter.requires_grad)
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            base.get_submodule(name).weight.data = layer.weight.detach()
    assert_close(tiny.one_at_a_time(model, groups), tiny.one_at_a_time(base, groups), atol=1e-4, rtol=1e-4)
