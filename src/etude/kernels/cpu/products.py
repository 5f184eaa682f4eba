"""Matrix multiplication. Etude's own kernel is used on the kinds of CPU where it measured faster than torch's."""

import platform
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from etude.kernels.cpu import amx
from etude.kernels.cpu.library import Kernels, kernels_for
from etude.kernels.lazy import dense
from etude.kernels.quantized import Quantized, c_arguments

_ROWS_WORTH_PACKING = {torch.float32: 48, torch.bfloat16: 8}
_PACKING_HINT_ROWS = 64
_FEW_ROWS, _DEEPEST_ON_AMX = 128, 2048
"""With more rows and more depth than these, oneDNN uses AMX better than Etude's kernel does."""


def matmul(left: Tensor, right: Tensor, total: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """Returns `left @ right` in the dtype of `left`, without a gradient.

    `left` is [rows, depth], and `right` is [depth, columns]. The result is added to `total`, or written to `out`, if
    one is given. A quantised `right` is decoded a few columns at a time, where the CPU suits Etude's kernel.
    """
    into = out if total is None else total
    if (kernels := _with_amx(left, right)) and (into is None or into.stride(1) == 1):
        into = left.new_empty(len(left), right.shape[1]) if into is None else into
        return amx.multiply(kernels, [(left, _for_amx(right))], into, add=total is not None)
    if isinstance(right, Quantized):
        kernels = kernels_for(left) if _has_vectors_but_no_amx() and len(left) else None
        name, operand = "multiply_codes", c_arguments(right.codes)
    else:
        right = dense(right)
        right = right if widens(right) and left.dtype == torch.float32 else right.to(left.dtype)
        # With few rows torch is faster, unless it would have to widen the whole of `right` first.
        worth_it = len(left) >= (_ROWS_WORTH_PACKING.get(left.dtype, 1) if right.dtype == left.dtype else 1)
        kernels, name, operand = own_products(right) if worth_it and right.stride(0) else None, "multiply", (right,)
    if not kernels or left.dtype != kernels.operand or (into is not None and into.stride(1) != 1):
        right = right.to(left.dtype)
        right = right.read_for_now() if isinstance(right, Quantized) else right
        return torch.mm(left, right, out=out) if total is None else total.addmm_(left, right)
    into = left.new_empty(len(left), right.shape[1]) if into is None else into
    assert left.shape[1] == len(right) and into.shape == (len(left), right.shape[1]) and into.dtype == left.dtype
    return _multiply(kernels, left, (*operand, *right.stride()), into, add=total is not None, name=name)


def sum_of_products(terms: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Returns the sum of `matmul(left, right)` over the terms, as [rows, columns]. With AMX it is one pass."""
    if all(each := [_with_amx(*term) for term in terms]) and (kernels := each[0]):
        into = terms[0][0].new_empty(len(terms[0][0]), terms[0][1].shape[1])
        return amx.multiply(kernels, [(left, _for_amx(right)) for left, right in terms], into, add=False)
    total = matmul(*terms[0])
    for left, right in terms[1:]:
        matmul(left, right, total)
    return total


class PackedLinear:
    """A linear layer for inference. On x86 its weight is repacked once, into the order in which it is read."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._bias, (self._outputs, self._inputs) = bias, weight.shape
        kernels = kernels_for(weight) if weight.numel() else None
        suits = kernels and kernels.operand == weight.dtype and (kernels.uses_amx or _has_vectors_but_no_amx())
        self._kernels = kernels if suits else None
        self._by_onednn = not self._kernels and _onednn_packs(weight)
        if self._kernels:
            panel, depth = self._kernels.panel, self._inputs + self._inputs % self._kernels.per_word
            depth = amx.padded(depth) if self._kernels.uses_amx else depth
            self._weight = weight.new_empty(-(-self._outputs // panel), depth, panel)
            self._weight[:, self._inputs // 2 * 2 :] = 0
            self._kernels("pack", weight, *weight.T.stride(), *weight.T.shape, self._weight, depth)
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
        rows, depth = inputs.shape
        assert depth == self._inputs and inputs.dtype == self._kernels.operand
        add = self._bias is not None
        outputs = inputs.new_empty(rows, self._outputs) if self._bias is None else self._bias.repeat(rows, 1)
        if self._kernels.uses_amx:
            return amx.multiply_packed(self._kernels, inputs, self._weight, outputs, add=add)
        return _multiply(self._kernels, inputs, (self._weight, 0, 0), outputs, add=add)


def own_products(right: Tensor) -> Kernels | None:
    """Returns the kernels if Etude's own matmul should be used for the matrix `right`, and otherwise None."""
    return kernels_for(right) if _suits_this_cpu() and right.numel() else None


def widens(right: Tensor) -> bool:
    """True if `right` is bfloat16 and the float32 matmul kernel can read it directly, without a converted copy."""
    kernels = own_products(right) if right.dtype == torch.bfloat16 else None
    return kernels is not None and kernels.operand == torch.float32


def _with_amx(left: Tensor, right: Tensor) -> Kernels | None:
    """Returns the kernels if they should multiply these two on AMX, and otherwise None."""
    kernels = kernels_for(left)
    if not (kernels and kernels.uses_amx and left.numel() and right.stride(0)):
        return None
    return kernels if len(left) <= _FEW_ROWS or (len(right) <= _DEEPEST_ON_AMX and left.stride(1) == 1) else None


def _for_amx(right: Tensor) -> Tensor:
    return right if isinstance(right, Quantized) else dense(right).to(torch.bfloat16)


def _multiply(
    kernels: Kernels, left: Tensor, right: tuple[Tensor | int, ...], into: Tensor, *, add: bool, name: str = "multiply"
) -> Tensor:
    (rows, depth), (step, stride), per_word = left.shape, left.stride(), kernels.per_word
    if depth % per_word:
        left = functional.pad(left, (0, 1))
    if stride != 1 or (step | depth) % per_word:
        left = left.contiguous()
    sums = into.float() if depth > kernels.deepest * per_word else into
    sizes = (rows, depth, into.shape[1], add, sums.dtype != torch.float32)
    kernels(name, left, left.stride(0) // per_word, *right, sums, sums.stride(0), *sizes)
    return into if sums is into else into.copy_(sums)


@cache
def _has_vectors_but_no_amx() -> bool:
    """True on a CPU with AVX2 or AVX-512 but no AMX, which is much faster and has a kernel of its own."""
    capability = torch.backends.cpu.get_cpu_capability()
    return capability == "AVX2" or (capability == "AVX512" and not torch.cpu._is_amx_tile_supported())


@cache
def _suits_this_cpu() -> bool:
    """True if Etude's matmul is the faster one on this CPU for weights that are not packed beforehand.

    With AVX-512 but no bfloat16 instructions, torch's libraries are faster.
    """
    with_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    return _has_vectors_but_no_amx() and (with_avx2 or bool(torch.cpu._is_avx512_bf16_supported()))


def _onednn_packs(weight: Tensor) -> bool:
    on_x86 = (
        weight.is_cpu and platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
    )
    return on_x86 and (weight.dtype != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
