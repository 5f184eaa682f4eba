from functools import cache

import pytest
import tiny
import torch
from tiny_runs import assert_same_within_rounding
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from etude.engines.native.graphs import CudaRecorder
from etude.model.attention import plain_attention
from etude.model.attention_cuda import FusedAttention, fused_attention_works, tree_mask
from etude.model.packing import Tree

TREES = [
    Tree(range(7), (range(7, 12), range(12, 13), range(13, 22))),
    Tree(range(22, 25)),
    Tree(range(25, 26), (range(26, 30),)),
]
CUDA = {"model.device": "cuda"}


def states(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(30, heads, 16, generator=generator).to(device).requires_grad_() for heads in (4, 2, 2)]


@pytest.mark.parametrize("window", [None, 4])
def test_the_fused_kernels_mask_gives_plain_attention(window):
    rows = torch.arange(30)
    mask = tree_mask(TREES, window, torch.device("cpu"))(0, 0, rows[:, None], rows[None])
    masked = functional.scaled_dot_product_attention(*(x.transpose(0, 1) for x in states()), mask, enable_gqa=True)
    assert_close(masked.transpose(0, 1), plain_attention(*states(), TREES, 0.25, window))


def test_a_fused_kernel_that_cannot_be_built_is_passed_over(monkeypatch, notes):
    def no_compiler():
        raise RuntimeError("no compiler")

    monkeypatch.setattr("etude.model.attention_cuda._kernel", no_compiler)
    assert not fused_attention_works.__wrapped__(plain_attention, 4, 2, 16, torch.float32, torch.device("cpu"))
    assert "no compiler" in notes.text


def test_trying_the_fused_kernel_does_not_disturb_a_layer_that_is_recomputed(monkeypatch):
    monkeypatch.setattr(
        FusedAttention, "__call__", lambda self, *given: plain_attention(*given[:3], self._trees, *given[3:])
    )
    works, inputs = cache(fused_attention_works.__wrapped__), torch.ones(3, requires_grad=True)

    def layer(states):
        return states.exp().exp() * works(plain_attention, 4, 2, 16, torch.float32, torch.device("cpu"))

    checkpoint(layer, inputs, use_reentrant=False).sum().backward()
    assert inputs.grad.all()


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 4])
def test_the_fused_kernel_equals_plain_attention(window):
    inputs = states("cuda")
    outputs = FusedAttention(TREES)(*inputs, 0.25, window), plain_attention(*inputs, TREES, 0.25, window)
    fused, plain = ((output, *torch.autograd.grad(output.square().sum(), inputs)) for output in outputs)
    assert_close(fused, plain, atol=1e-2, rtol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-2), ("bfloat16", 0.1)])
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_run_uses_graphs_and_the_fused_kernel_and_its_sampler_agrees(tuner, dtype, gap, runs, notes):
    model = tiny.save_model(runs.folder / "model", hidden_size=64)
    lines = runs.train(CUDA | {"model.path": model, "tuner": tuner, "model.dtype": dtype}).metrics[1:]
    assert max(line["sampler/logprob_gap"] for line in lines) < gap and any(line["grad_norm"] for line in lines)
    assert CudaRecorder._works and "slower kernel" not in notes.text


@pytest.mark.gpu
@pytest.mark.parametrize("shard", [False, True])
def test_two_gpus_learn_what_one_does(shard, runs):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    changes = CUDA | {"tuner": "full"}
    two = runs.train(changes | {"run.processes": 2, "run.shard": shard}, "two")
    assert_same_within_rounding(two.dir, runs.train(changes).dir)
