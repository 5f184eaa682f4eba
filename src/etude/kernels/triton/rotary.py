"""The norm and the rotary embedding of queries and keys, and the write to the cache, in one pass over `qkv`.

A line is one head of one row. It is read as two halves, since the rotation pairs element i with i + head_dim / 2.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from etude.kernels.inputs import AttentionSpec, Norm, PagedCache, Rotary
from etude.kernels.triton.attention_span import cache_layer


def rotate(qkv: Tensor, spec: AttentionSpec, rotary: Rotary | None, norms: tuple[Norm, Norm] | None) -> Tensor:
    gains = [norm.gain for norm in norms or ()]
    outputs: Tensor = _Rotate.apply(qkv.contiguous(), spec, rotary, norms, *gains)  # type: ignore[no-untyped-call]
    return outputs


def rotate_and_store(
    qkv: Tensor,
    spec: AttentionSpec,
    rotary: Rotary | None,
    norms: tuple[Norm, Norm] | None,
    cache: PagedCache,
    layer: int,
    slots: Tensor,
) -> Tensor:
    qkv = qkv.contiguous()
    _launch(_rotate, qkv, spec, rotary, norms, outputs := torch.empty_like(qkv), cache.addresses, layer, slots)
    return outputs


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, spec: AttentionSpec, rotary: Rotary | None, norms: Any, *gains: Tensor
    ) -> Tensor:
        _launch(_rotate, qkv, spec, rotary, norms, outputs := torch.empty_like(qkv), None, 0, None)
        if norms:  # a rotation alone is undone without its input
            ctx.save_for_backward(qkv, *gains)
        ctx.spec, ctx.rotary, ctx.norm_settings = spec, rotary, norms[0][1:] if norms else None
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        spec, grad = ctx.spec, grad.contiguous()
        qkv, *gains = ctx.saved_tensors or (grad,)
        norms: Any = tuple(Norm(gain, *ctx.norm_settings) for gain in gains)
        shares = torch.empty_like(grad, dtype=torch.float32) if any(ctx.needs_input_grad[4:]) else None
        _launch(_rotate_backward, qkv, spec, ctx.rotary, norms, grad, result := torch.empty_like(grad), shares)
        if shares is None:
            return result, None, None, None, *(None for _ in gains)
        by_head = shares.sum(0).split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads])
        return result, None, None, None, by_head[0].sum(0), by_head[1].sum(0)


def _launch(
    kernel: Any, qkv: Tensor, spec: AttentionSpec, rotary: Rotary | None, norms: tuple[Norm, Norm] | None, *rest: Any
) -> None:
    lines, block = qkv.shape[0] * qkv.shape[1], triton.next_power_of_2(spec.head_dim // 2)
    norming = (norms[0].gain, norms[1].gain, *norms[0][1:]) if norms else (None, None, 0.0, 0.0)
    kernel[(triton.cdiv(lines, 1024 // block),)](
        qkv, *(rotary or (None, None)), *norming, *rest, lines,
        HEADS=spec.num_heads, KV_HEADS=spec.num_kv_heads, HALF=spec.head_dim // 2, BLOCK=block, LINES=1024 // block,
    )  # fmt: skip


@triton.jit
def _lines(lines: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
           HALF: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr) -> Any:  # fmt: skip
    """Returns this program's rows, heads and columns, the offsets of its lines' first halves, and two masks."""
    line, column = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, BLOCK)[None, :]
    row, head = line // (HEADS + 2 * KV_HEADS), line % (HEADS + 2 * KV_HEADS)
    return row, head, column, line.to(tl.int64) * (2 * HALF) + column, line < lines, (line < lines) & (column < HALF)


@triton.jit
def _halves(STATES: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> Any:
    return tl.load(STATES, inside, 0).to(tl.float32), tl.load(STATES + HALF, inside, 0).to(tl.float32)


@triton.jit
def _gains(QUERY_GAIN: tl.tensor, KEY_GAIN: tl.tensor, offset: tl.tensor, is_query: tl.tensor, column: tl.tensor,
           HALF: tl.constexpr) -> Any:  # fmt: skip
    query_a, query_b = _halves(QUERY_GAIN + column, column < HALF, HALF)
    key_a, key_b = _halves(KEY_GAIN + column, column < HALF, HALF)
    return tl.where(is_query, query_a, key_a) + offset, tl.where(is_query, query_b, key_b) + offset


@triton.jit(do_not_specialize=["layer", "lines"])
def _rotate(
    QKV: tl.tensor, COS: tl.tensor, SIN: tl.tensor, QUERY_GAIN: tl.tensor, KEY_GAIN: tl.tensor, eps: tl.tensor,
    offset: tl.tensor, OUT: tl.tensor, ADDRESSES: tl.tensor, layer: tl.tensor, SLOTS: tl.tensor, lines: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    row, head, column, at, live, inside = _lines(lines, HEADS, KV_HEADS, HALF, BLOCK, LINES)
    given_a, given_b = _halves(QKV + at, inside, HALF)
    a, b = given_a, given_b
    if QUERY_GAIN is not None:
        gain_a, gain_b = _gains(QUERY_GAIN, KEY_GAIN, offset, head < HEADS, column, HALF)
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + eps)[:, None]
        a, b = a * scale * gain_a, b * scale * gain_b
    if COS is not None:
        cos, sin = tl.load(COS + row * HALF + column, inside, 0), tl.load(SIN + row * HALF + column, inside, 0)
        a, b = a * cos - b * sin, b * cos + a * sin
    is_value = head >= HEADS + KV_HEADS
    a, b = tl.where(is_value, given_a, a), tl.where(is_value, given_b, b)
    tl.store(OUT + at, a, inside)
    tl.store(OUT + at + HALF, b, inside)
    if SLOTS is not None:
        slot = tl.load(SLOTS + row, live, 0).to(tl.int64)
        to = cache_layer(ADDRESSES, layer, QKV) + (slot * (2 * KV_HEADS) + head - HEADS) * (2 * HALF) + column
        tl.store(to, a, inside & (head >= HEADS))
        tl.store(to + HALF, b, inside & (head >= HEADS))


@triton.jit(do_not_specialize=["lines"])
def _rotate_backward(
    QKV: tl.tensor, COS: tl.tensor, SIN: tl.tensor, QUERY_GAIN: tl.tensor, KEY_GAIN: tl.tensor, eps: tl.tensor,
    offset: tl.tensor, GRAD_OUT: tl.tensor, GRAD: tl.tensor, GAIN_SHARES: tl.tensor, lines: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    """GAIN_SHARES, if given, receives each line's share of the gradient in its gain, for the caller to sum."""
    row, head, column, at, _, inside = _lines(lines, HEADS, KV_HEADS, HALF, BLOCK, LINES)
    given_a, given_b = _halves(GRAD_OUT + at, inside, HALF)
    a, b = given_a, given_b
    if COS is not None:
        cos, sin = tl.load(COS + row * HALF + column, inside, 0), tl.load(SIN + row * HALF + column, inside, 0)
        a, b = a * cos + b * sin, b * cos - a * sin
    if QUERY_GAIN is not None:
        unit_a, unit_b = _halves(QKV + at, inside, HALF)
        scale = tl.rsqrt(tl.sum(unit_a * unit_a + unit_b * unit_b, 1) / (2 * HALF) + eps)[:, None]
        unit_a, unit_b = unit_a * scale, unit_b * scale
        if GAIN_SHARES is not None:
            tl.store(GAIN_SHARES + at, a * unit_a, inside)
            tl.store(GAIN_SHARES + at + HALF, b * unit_b, inside)
        gain_a, gain_b = _gains(QUERY_GAIN, KEY_GAIN, offset, head < HEADS, column, HALF)
        a, b = a * gain_a, b * gain_b
        along = (tl.sum(a * unit_a + b * unit_b, 1) / (2 * HALF))[:, None]
        a, b = scale * (a - unit_a * along), scale * (b - unit_b * along)
    is_value = head >= HEADS + KV_HEADS
    tl.store(GRAD + at, tl.where(is_value, given_a, a), inside)
    tl.store(GRAD + at + HALF, tl.where(is_value, given_b, b), inside)
