"""Sums of bfloat16 matrix products on Intel's AMX."""

from array import array
from collections.abc import Sequence

from torch import Tensor

from etude.kernels.cpu.library import Kernels
from etude.kernels.quantized import Quantized, c_arguments

STEP = 32
"""How many values of the depth AMX sums at a time. A packed weight's depth is padded to a multiple of this."""
_NO_CODES = (0,) * 5


def multiply(kernels: Kernels, terms: Sequence[tuple[Tensor, Tensor]], into: Tensor, *, add: bool) -> Tensor:
    """Writes the sum of `left @ right` over the terms to `into` [rows, columns], or adds it, and returns `into`.

    Each `left` is [rows, depth], and each `right` [depth, columns], plain or quantised. All are bfloat16.
    """
    fields: list[Tensor | int] = []
    for left, right in terms:
        assert (len(left), right.shape[1]) == into.shape and left.shape[1] == len(right)
        assert left.dtype == into.dtype == kernels.operand and (
            isinstance(right, Quantized) or right.dtype == left.dtype
        )
        rows = left if left.stride(1) == 1 else left.contiguous()
        values, codes = (0, c_arguments(right.codes)) if isinstance(right, Quantized) else (right, _NO_CODES)
        fields += (rows, rows.stride(0), len(right), values, *right.stride(), *codes)
    return _run(kernels, fields, len(terms), sum(padded(len(right)) for _, right in terms), into, add)


def multiply_packed(kernels: Kernels, left: Tensor, panels: Tensor, into: Tensor, *, add: bool) -> Tensor:
    """Does the same for one term, whose right side is already packed as [panels, padded depth, panel width]."""
    rows = left if left.stride(1) == 1 else left.contiguous()
    return _run(kernels, [rows, rows.stride(0), rows.shape[1], panels, 0, 0, *_NO_CODES], 1, panels.shape[1], into, add)


def padded(depth: int) -> int:
    return -(-depth // STEP) * STEP


def _run(kernels: Kernels, fields: list[Tensor | int], count: int, depth: int, into: Tensor, add: bool) -> Tensor:
    """`fields` are those of `count` times `struct term` in `amx.c`, and `depth` is their padded depths' sum."""
    terms = array("q", [one if type(one) is int else one.data_ptr() for one in fields])  # type: ignore[union-attr]
    sums = into.float() if depth > kernels.amx_deepest else into
    kernels("multiply_terms", terms.buffer_info()[0], count, sums, sums.stride(0), *into.shape, add, sums is into)
    return into if sums is into else into.copy_(sums)
