"""Quantised weights, against bitsandbytes' own results and against plain tensors of the same values."""

import copy
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from etude.kernels import plain
from etude.kernels.cpu.ops import grouped_matmul
from etude.kernels.cpu.products import matmul
from etude.kernels.inputs import Codes
from etude.kernels.quantized import Quantized, quantize

PUBLISHED = Path(__file__).parents[1] / "published"


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def coded(kind, shape, dtype=torch.float32):
    if kind != "table":
        return quantize(normal(*shape).to(dtype), kind)
    count = normal(*shape).numel()
    data = torch.randint(256, (count,), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return Quantized.of(Codes(data, normal(-(-count // 48)).bfloat16(), normal(256), 48), shape, dtype)


def values_of(weight):
    return plain.dequantize(weight.codes, weight.numel(), weight.dtype).view(weight.shape)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_the_codes_are_those_that_bitsandbytes_writes(kind):
    weight = quantize(tiny.network(num_hidden_layers=1).model.layers[0].mlp.down_proj.weight, kind)
    theirs = load_file(PUBLISHED / kind / "model.safetensors")["model.layers.0.mlp.down_proj.weight"].flatten()
    if kind == "nf4":
        assert torch.equal(weight.codes.data, theirs)
    else:  # bitsandbytes multiplies in float16, which moves a few codes to their neighbours
        steps = (weight.codes.data.view(torch.int8).int() - theirs).abs()
        assert steps.max() <= 1 and steps.float().mean() < 0.03


@pytest.mark.parametrize(("kind", "error"), [("nf4", 0.1), ("int8", 0.01)])
def test_the_error_is_small_and_rows_of_zeros_stay_so(kind, error):
    weight = normal(2100, 512)  # more than is quantised at once
    weight[3] = 0
    found = quantize(weight, kind).read()
    assert error / 2 < (found - weight).norm() / weight.norm() < error and not found[3].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["nf4", "int8", "table"])
@pytest.mark.parametrize("shape", [(96, 576), (37, 101), (1, 3), (70, 4500), (4500, 70)], ids=str)
def test_the_kernels_read_and_multiply_as_plain_torch_does(shape, kind, dtype):
    weight = coded(kind, shape, dtype)
    values = values_of(weight)
    assert torch.equal(weight.read(), values)
    for rows in (1, 29):
        for right, plain_right in ((weight.T, values.T), (weight, values)):
            left, total = normal(rows, len(right)).to(dtype), normal(rows, right.shape[1]).to(dtype)
            wanted = total.double() + left.double() @ plain_right.double()
            gap = (matmul(left, right, total) - wanted).norm() / wanted.norm()
            assert gap < (1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("shape", [(3, 16, 32), (3, 5, 7)], ids=str)
def test_each_expert_multiplies_its_own_rows(shape):
    stack, left, ends = coded("nf4", shape), normal(9, shape[2]), torch.tensor([4, 4, 9], dtype=torch.int32)
    values = values_of(stack)
    assert_close(grouped_matmul(left, stack.mT, ends), torch.cat([left[:4] @ values[0].T, left[4:] @ values[2].T]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_casts_and_joins_stay_quantised(mode):
    weight, other = nn.Parameter(coded("nf4", (4, 64)), requires_grad=False), quantize(normal(4, 64) + 1, "nf4")
    changes = [
        lambda one, _: one.detach().T.to(torch.bfloat16),
        lambda one, two: torch.cat([torch.stack([one, two]), torch.stack([two, two])], dim=1)[1].mT,
        lambda one, _: copy.deepcopy(one),
    ]
    with mode():
        for change in changes:
            found = change(weight, other)
            assert isinstance(found, Quantized) and torch.equal(found.read(), change(weight.read(), other.read()))
        assert torch.equal(weight.flatten()[5:9], weight.read().flatten()[5:9])


def test_autograd_keeps_the_codes_and_no_plain_copy():
    weight, inputs, kept = coded("nf4", (8, 64)), normal(2, 3, 64).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        nn.functional.linear(inputs, weight).sum().backward()
    assert [type(tensor) for tensor in kept] == [Quantized]
    assert_close(inputs.grad[0, 0], weight.read().sum(0))


def test_a_write_is_refused_and_not_lost():
    with pytest.raises(TypeError, match="can only be read"):
        coded("int8", (4, 8)).add_(1)


def test_where_torch_multiplies_every_product_decodes_into_the_same_memory(monkeypatch):
    monkeypatch.setattr("etude.kernels.cpu.products._has_vectors_but_no_amx", lambda: False)
    large, small = (quantize(torch.randn(rows, 64), "nf4") for rows in (48, 16))
    left = torch.randn(5, 64)
    products = [matmul(left, weight.T) for weight in (large, small)]
    assert_close(products, [left @ weight.read().T for weight in (large, small)])
    assert large.read_for_now().data_ptr() == small.read_for_now().data_ptr()
