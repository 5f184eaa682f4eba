"""SwiGLU and GeGLU. Both activations are x sigmoid(z): z is x for SiLU, and a cubic in x for the tanh form of GELU."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def gated(gate_up: Tensor, gelu: bool) -> Tensor:
    outputs: Tensor = _Gated.apply(gate_up.contiguous(), gelu)  # type: ignore[no-untyped-call]
    return outputs


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, gelu: bool) -> Tensor:
        outputs = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        _launch(gate_up, None, outputs, gelu)
        ctx.save_for_backward(gate_up)
        ctx.gelu = gelu
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        _launch(gate_up, grad.contiguous(), result := torch.empty_like(gate_up), ctx.gelu)
        return result, None


def _launch(gate_up: Tensor, grad: Tensor | None, result: Tensor, gelu: bool) -> None:
    rows, inner = len(gate_up), gate_up.shape[1] // 2
    block = min(1024, triton.next_power_of_2(inner))
    grid = (triton.cdiv(rows, 1024 // block), triton.cdiv(inner, block))
    _gated[grid](gate_up, grad, result, rows, INNER=inner, BLOCK=block, ROWS=1024 // block, GELU=gelu)


@triton.jit(do_not_specialize=["rows"])
def _gated(
    GATE_UP: tl.tensor, GRAD: tl.tensor, RESULT: tl.tensor, rows: tl.tensor,
    INNER: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, GELU: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the output or, given the gradient in the output, the gradient in GATE_UP."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = row * (2 * INNER) + column, (row < rows) & (column < INNER)
    gate = tl.load(GATE_UP + at, inside, 0).to(tl.float32)
    up = tl.load(GATE_UP + at + INNER, inside, 0).to(tl.float32)
    if GELU:
        sigmoid = tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
        slope = 1.5957691216057308 * gate * (1 + 3 * 0.044715 * gate * gate)  # x dz/dx
    else:
        sigmoid, slope = tl.sigmoid(gate), gate
    if GRAD is None:
        tl.store(RESULT + row * INNER + column, gate * sigmoid * up, inside)
    else:
        grad = tl.load(GRAD + row * INNER + column, inside, 0).to(tl.float32)
        tl.store(RESULT + at, grad * up * sigmoid * (1 + slope * (1 - sigmoid)), inside)
        tl.store(RESULT + at + INNER, grad * gate * sigmoid, inside)
