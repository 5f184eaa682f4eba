"""The residual sum and the RMS norm that follows it, in one pass over each row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from etude.kernels.inputs import Norm


def add_norm(hidden: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    outputs: tuple[Tensor, Tensor] = _AddNorm.apply(hidden, residual, *norm)  # type: ignore[no-untyped-call]
    return outputs


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, residual: Tensor | None, gain: Tensor, *settings: float) -> Any:
        hidden, residual = hidden.contiguous(), _contiguous(residual)
        total, normed = torch.empty_like(hidden), torch.empty_like(hidden)
        _launch(_add_norm, hidden, residual, gain, total, normed, *settings)
        ctx.save_for_backward(total, gain)
        ctx.set_materialize_grads(False)
        ctx.settings = settings
        return total, normed

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor | None, grad_normed: Tensor | None) -> tuple[Tensor | None, ...]:
        (total, gain), grad, grad_gain = ctx.saved_tensors, grad_total, None
        if grad_normed is not None:
            grad = torch.empty_like(total)
            grads = (grad_normed.contiguous(), _contiguous(grad_total))
            _launch(_add_norm_backward, total, gain, *grads, grad, *ctx.settings)
            if ctx.needs_input_grad[2]:
                grad_gain = functional.rms_norm(total.float(), gain.shape, eps=ctx.settings[0]).mul_(grad_normed).sum(0)
        return grad, grad if ctx.needs_input_grad[1] else None, grad_gain, None, None


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _launch(kernel: Any, first: Tensor, *rest: Any) -> None:
    rows, width = first.shape
    block = triton.next_power_of_2(width)
    together = max(1, 2048 // block)
    kernel[(triton.cdiv(rows, together),)](
        first, *rest, rows, WIDTH=width, BLOCK=block, ROWS=together, num_warps=4 if block <= 2048 else 8
    )


@triton.jit
def _tile(GAIN: tl.tensor, offset: tl.tensor, rows: tl.tensor,
          WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr) -> Any:  # fmt: skip
    """Returns the offsets of this program's [ROWS, BLOCK] elements, their mask, and the gains."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(GAIN + column, column < WIDTH, 0).to(tl.float32) + offset
    return row * WIDTH + column, (row < rows) & (column < WIDTH), gain


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    HIDDEN: tl.tensor, RESIDUAL: tl.tensor, GAIN: tl.tensor, TOTAL: tl.tensor, NORMED: tl.tensor,
    eps: tl.tensor, offset: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    at, inside, gain = _tile(GAIN, offset, rows, WIDTH, BLOCK, ROWS)
    total = tl.load(HIDDEN + at, inside, 0)
    if RESIDUAL is not None:
        total = (total.to(tl.float32) + tl.load(RESIDUAL + at, inside, 0).to(tl.float32)).to(TOTAL.dtype.element_ty)
    tl.store(TOTAL + at, total, inside)
    wide = total.to(tl.float32)
    tl.store(NORMED + at, wide * tl.rsqrt(tl.sum(wide * wide, 1) / WIDTH + eps)[:, None] * gain, inside)


@triton.jit(do_not_specialize=["rows"])
def _add_norm_backward(
    TOTAL: tl.tensor, GAIN: tl.tensor, GRAD_NORMED: tl.tensor, GRAD_TOTAL: tl.tensor, GRAD: tl.tensor,
    eps: tl.tensor, offset: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    at, inside, gain = _tile(GAIN, offset, rows, WIDTH, BLOCK, ROWS)
    total = tl.load(TOTAL + at, inside, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(total * total, 1) / WIDTH + eps)[:, None]
    unit, grad = total * scale, tl.load(GRAD_NORMED + at, inside, 0).to(tl.float32) * gain
    grad = scale * (grad - unit * (tl.sum(grad * unit, 1) / WIDTH)[:, None])
    if GRAD_TOTAL is not None:
        grad += tl.load(GRAD_TOTAL + at, inside, 0).to(tl.float32)
    tl.store(GRAD + at, grad, inside)
