"""Reads quantised values. `Codes` in `kernels/inputs.py` says how they are stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from etude.kernels.inputs import Codes

_AT_ONCE = 2048


def dequantize(codes: Codes, count: int, dtype: torch.dtype) -> Tensor:
    values = codes.scales.new_empty(count, dtype=dtype)
    _dequantize[triton.cdiv(count, _AT_ONCE),](OUT=values, count=count, N=_AT_ONCE, **code_arguments(codes))
    return values


def code_arguments(codes: Codes) -> dict[str, Any]:
    return {"DATA": codes.data, "SCALES": codes.scales, "TABLE": codes.table, "BITS": codes.bits, "BLOCK": codes.block}


@triton.jit
def load_values(
    DATA: tl.tensor, SCALES: tl.tensor, TABLE: tl.tensor, places: tl.tensor, inside: tl.tensor,
    BITS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the values at these places in float32, and 0 where they are not `inside`."""
    if BITS == 4:
        code = (tl.load(DATA + places // 2, inside, 0).to(tl.int32) >> (4 - places % 2 * 4).to(tl.int32)) & 15
    else:
        code = tl.load(DATA + places, inside, 0).to(tl.int32)
    values = ((code ^ 128) - 128).to(tl.float32) if TABLE is None else tl.load(TABLE + code)
    return values * tl.load(SCALES + places // BLOCK, inside, 0).to(tl.float32)


@triton.jit
def _dequantize(
    DATA: tl.tensor, SCALES: tl.tensor, TABLE: tl.tensor, OUT: tl.tensor, count: tl.tensor,
    BITS: tl.constexpr, BLOCK: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)
    tl.store(OUT + places, load_values(DATA, SCALES, TABLE, places, places < count, BITS, BLOCK), places < count)
