"""Matrix products. Etude's own is for float32 on CPUs whose best is AVX2, where it beats the libraries'."""

import platform
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from etude.kernels.library import Kernels, kernels_for

PANEL = 16
_ROWS_WORTH_PACKING = 48
_PACKING_HINT_ROWS = 64


def product(left: Tensor, right: Tensor, total: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`left @ right` in the precision of `left`, added to `total` or written to `out` if there is one. No gradient."""
    into = out if total is None else total
    fits = left.dtype == torch.float32 and len(left) >= _ROWS_WORTH_PACKING and left.stride(1) == 1 and right.stride(0)
    if not (fits and (into is None or into.stride(1) == 1) and (kernels := own_products(right))):
        right = right.to(left.dtype)
        return torch.mm(left, right, out=out) if total is None else total.addmm_(left, right)
    into = left.new_empty(len(left), right.shape[1]) if into is None else into
    assert left.shape[1] == len(right) and into.shape == (len(left), right.shape[1]) and into.dtype == left.dtype
    sizes = (len(left), *right.shape, total is not None)
    kernels("multiply", left, left.stride(0), right, *right.stride(), into, into.stride(0), *sizes)
    return into


class PackedLinear:
    """A linear map for inference. On x86 the weight is laid out once in the order in which it is read."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._bias, (self._outputs, self._inputs) = bias, weight.shape
        self._kernels = own_products(weight) if weight.dtype == torch.float32 else None
        self._by_onednn = not self._kernels and _onednn_packs(weight)
        if self._kernels:
            self._weight = weight.new_empty(-(-self._outputs // PANEL), self._inputs, PANEL)
            self._kernels("pack", weight, *weight.T.stride(), *weight.T.shape, self._weight)
        elif self._by_onednn:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKING_HINT_ROWS)
        else:
            self._weight = weight

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._by_onednn:
            outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")
            return outputs
        if not self._kernels:
            return functional.linear(inputs, self._weight, self._bias)
        inputs, (rows, depth), columns = inputs.contiguous(), inputs.shape, self._outputs
        assert depth == self._inputs and inputs.dtype == torch.float32
        outputs = inputs.new_empty(rows, columns)
        self._kernels("multiply", inputs, depth, self._weight, 0, 0, outputs, columns, rows, depth, columns, False)
        return outputs if self._bias is None else outputs.add_(self._bias)


def own_products(right: Tensor) -> Kernels | None:
    return kernels_for(right) if _suits_this_cpu() and right.numel() else None


@cache
def _suits_this_cpu() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def _onednn_packs(weight: Tensor) -> bool:
    on_x86 = (
        weight.is_cpu and platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
    )
    return on_x86 and (weight.dtype != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
