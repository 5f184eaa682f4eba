"""Each Triton kernel against its plain twin, and what happens when one is wrong."""

import sys
from dataclasses import fields, replace

import pytest
import torch
from gpu.compile_kernels import SIZES

from etude.engines.interface import SamplingParams
from etude.engines.sampler import choose
from etude.kernels.checked import checked_ops, fault_of
from etude.kernels.inputs import AttentionSpec, SamplingBatch
from etude.kernels.ops import Ops
from etude.kernels.trials import ModelSizes, Trials
from etude.kernels.triton import TRITON_OPS

CUDA = torch.device("cuda")
NAMES = [one.name for one in fields(Ops)]
SMALL = ModelSizes(32, 48, 44, AttentionSpec(2, 1, 8, 0.3), experts=2, delta_heads=(1, 1, 4, 4), quantized=True)
RAGGED = ModelSizes(72, 1100, 9000, AttentionSpec(6, 2, 24, 0.2), gelu=True, norms_heads=True, cap=3.0)
RAGGED = replace(RAGGED, experts=5, delta_heads=(2, 6, 12, 40), quantized=True)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.thorough)], ids=str)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(every=5)
def test_a_kernel_equals_its_twin_at_sizes_that_fill_no_tile(name, dtype, card):
    assert fault_of(name, TRITON_OPS, Trials(RAGGED, dtype, CUDA), dtype) is None


@pytest.mark.parametrize("name", ["attend_packed", "attend_prefill", "attend_decode"])
@pytest.mark.sampled(every=2)
def test_attention_with_sinks_and_a_cap_equals_its_twin(name, card):
    sizes = replace(SMALL, attention=replace(SMALL.attention, cap=1.5), sinks=True)
    assert fault_of(name, TRITON_OPS, Trials(sizes, torch.float32, CUDA), torch.float32) is None


@pytest.mark.card
@pytest.mark.parametrize(
    ("size", "dtype"), [*((size, torch.bfloat16) for size in SIZES), ("0.6b", torch.float32)], ids=str
)
def test_every_kernel_equals_its_twin_and_repeats_at_a_real_models_sizes(size, dtype, card):
    assert checked_ops(SIZES[size], dtype, CUDA) == TRITON_OPS
    trials = Trials(SIZES[size], dtype, CUDA)
    for name in NAMES:
        assert all(map(torch.equal, *(trials.run(name, getattr(TRITON_OPS, name)) for _ in range(2)))), name


@pytest.mark.parametrize("sample", [TRITON_OPS.sample, Ops().sample], ids=["triton", "twin"])
@pytest.mark.parametrize(
    "cut", [{}, {"top_k": 50}, {"top_k": 10**6}, {"top_p": 0.9}, {"min_p": 0.02}, {"top_k": 7, "top_p": 0.7}], ids=str
)
def test_draws_over_several_chunks_are_those_of_the_cpu(cut, sample, card):
    logits = (3 * torch.randn(4, 9000, generator=torch.Generator().manual_seed(0))).bfloat16().float()  # with ties
    logits[:, :3] = logits[:, -3:] = -torch.inf
    sampling, uniforms = SamplingParams(1, 0.8, **cut), torch.tensor([0.0, 0.31, 0.62, 0.93])
    settings = torch.tensor([(0.8, sampling.top_k or 0, sampling.top_p, sampling.min_p)] * 4)
    found = sample(logits.to(CUDA), SamplingBatch(settings.to(CUDA), uniforms.to(CUDA), sampling.cuts), None).cpu()
    torch.testing.assert_close(found, torch.stack(choose(logits, sampling, uniforms)), atol=1e-4, rtol=0)


def test_a_uniform_of_one_never_draws_a_token_that_has_no_weight(card):
    logits = torch.full((1, 9000), -torch.inf).index_fill_(1, torch.tensor([5, 4100]), 1.0).to(CUDA)
    batch = SamplingBatch(torch.tensor([[1.0, 0, 1, 0]]).to(CUDA), torch.ones(1).to(CUDA), cuts=False)
    assert TRITON_OPS.sample(logits, batch, 3.0)[0].item() == 4100


@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_that_is_wrong_in_a_few_places_is_noticed_even_in_bfloat16(name, plain_kernels):
    def wrong(*given):
        outputs = getattr(Ops(), name)(*given)
        first = outputs[0] if isinstance(outputs, tuple) else outputs
        few = 40 if name == "dequantize" else 1  # whose values are not in rows
        first = torch.cat([first[:few] * 0, first[few:]])
        return (first, *outputs[1:]) if isinstance(outputs, tuple) else first

    trials = Trials(SMALL, torch.bfloat16, CUDA)
    assert fault_of(name, Ops(), trials, torch.bfloat16) is None
    assert "other numbers" in fault_of(name, Ops(**{name: wrong}), trials, torch.bfloat16)


def test_kernels_that_fail_or_differ_are_replaced_and_one_line_says_so(card, monkeypatch, notes):
    def fails(*given):
        raise RuntimeError("out of resource: shared memory")

    def with_a_wrong_gradient(gate_up, gelu):
        return Ops().gated(2 * gate_up - gate_up.detach(), gelu)

    broken = Ops(add_norm=TRITON_OPS.add_norm, gated=with_a_wrong_gradient, attend_decode=fails)
    monkeypatch.setattr("etude.kernels.triton.TRITON_OPS", broken)
    chosen = checked_ops.__wrapped__(SMALL, torch.float32, CUDA)
    assert chosen == replace(Ops(), add_norm=TRITON_OPS.add_norm) and not chosen.can_be_recorded
    [line] = notes.messages[1:]
    assert "gated, attend_decode" in line and "other numbers" in line


def test_without_triton_everything_is_plain(monkeypatch, notes):
    monkeypatch.setitem(sys.modules, "etude.kernels.triton", None)
    assert checked_ops.__wrapped__(SMALL, torch.float32, CUDA) == Ops() and "need Triton" in notes.text


@pytest.mark.parametrize("cap", [None, 30.0])
@pytest.mark.sampled(every=2)
def test_no_draw_of_the_start_up_trial_lands_where_rounding_could_decide_it(cap):
    def likeliest_only(logits, batch, cap):
        drawn = Ops().sample(logits, batch, cap)
        assert drawn[1].min() > -5
        return drawn

    for vocabulary in range(151660, 151675):
        Trials(replace(SMALL, vocabulary=vocabulary, cap=cap), torch.float32, torch.device("cpu")).run(
            "sample", likeliest_only
        )
