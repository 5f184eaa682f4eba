"""Flash attention over runs of rows that share prefixes, for the update and for prefill.

A prefix is never copied. In the backward pass each tile of keys gathers its own gradient from all the rows that see it,
which is what lets the sums keep a fixed order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from etude.kernels.inputs import AttentionSpec, PagedCache, Runs
from etude.kernels.triton.attention_span import (
    LOG2_E,
    attend_span,
    base_2_scale,
    cache_layer,
    capped,
    dot,
    first_seen,
    head_sizes,
    keys_per_tile,
    load_heads,
    no_keys_yet,
    stages,
    store_heads,
    through_cap,
)


def attend_packed(qkv: Tensor, spec: AttentionSpec, runs: Runs, sinks: Tensor | None = None) -> Tensor:
    outputs: Tensor = _PackedAttention.apply(qkv.contiguous(), spec, runs, sinks)  # type: ignore[no-untyped-call]
    return outputs


def attend_prefill(
    qkv: Tensor, spec: AttentionSpec, runs: Runs, cache: PagedCache, layer: int, sinks: Tensor | None = None
) -> Tensor:
    outputs = qkv.new_empty(len(qkv), spec.num_heads, spec.head_dim)
    _launch(
        _forward, qkv, spec, runs, keys_per_tile(qkv), outputs, None, sinks, cache.addresses, layer, runs.page_table
    )
    return outputs


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, spec: AttentionSpec, runs: Runs, sinks: Tensor | None) -> Tensor:
        outputs = qkv.new_empty(len(qkv), spec.num_heads, spec.head_dim)
        log_sums = qkv.new_empty(len(qkv), spec.num_heads, dtype=torch.float32)
        _launch(_forward, qkv, spec, runs, keys_per_tile(qkv), outputs, log_sums, sinks, None, 0, None)
        ctx.save_for_backward(qkv, outputs, log_sums, sinks)
        ctx.spec, ctx.runs = spec, runs
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, outputs, log_sums, sinks), spec, runs = ctx.saved_tensors, ctx.spec, ctx.runs
        result, inner = torch.empty_like(qkv), max(16, keys_per_tile(qkv) // 2)
        known = (grad.contiguous(), log_sums, torch.empty_like(log_sums))
        _launch(_query_gradient, qkv, spec, runs, inner, *known, outputs, result)
        shares = qkv.new_empty(len(qkv), 2 * spec.num_kv_heads, spec.group_size, spec.head_dim)
        _launch(_key_gradient, qkv, spec, runs, inner, *known, runs.depths, shares)
        torch.sum(shares, dim=2, out=result[:, spec.num_heads :])
        if not ctx.needs_input_grad[3]:
            return result, None, None, None
        in_sinks = -(torch.exp2(sinks.float() * LOG2_E.value - log_sums) * known[2]).sum(0)
        return result, None, None, in_sinks.to(sinks.dtype)


def _launch(kernel: Any, qkv: Tensor, spec: AttentionSpec, runs: Runs, inner: int, *rest: Any) -> None:
    """Starts a program for each head of each tile of rows. It loops over `inner` other rows at a time."""
    tiles = runs.tiles(size := keys_per_tile(qkv))
    kernel[len(tiles), spec.num_heads](
        qkv, *rest, tiles, spec.window, base_2_scale(spec), **head_sizes(spec), M=size, N=inner, num_stages=stages(qkv)
    )


@triton.jit
def _tile(TILES: tl.tensor, M: tl.constexpr) -> Any:
    """Returns the rows of this program's tile, which of them are live, and the tile's fields as a `Run` has them."""
    tile, lane = TILES + tl.program_id(0) * 7, tl.arange(0, M)
    rows, length = tl.load(tile).to(tl.int64) + lane, tl.load(tile + 1)
    return rows, lane < length, length, tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)


@triton.jit(do_not_specialize=["layer", "window"])
def _forward(
    QKV: tl.tensor, OUT: tl.tensor, LOG_SUMS: tl.tensor, SINKS: tl.tensor, ADDRESSES: tl.tensor, layer: tl.tensor,
    PAGE_TABLE: tl.tensor, TILES: tl.tensor, window: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    CAP: tl.constexpr,
) -> None:  # fmt: skip
    rows, live, length, own_start, prefix, prefix_length, past = _tile(TILES, M)
    head, depths = tl.program_id(1), past + tl.arange(0, M)
    query = load_heads(QKV, (rows * (HEADS + 2 * KV_HEADS) + head) * DIM, live, DIM, BLOCK_D)
    STRIDE: tl.constexpr = (2 * KV_HEADS + (HEADS if PAGE_TABLE is None else 0)) * DIM
    if PAGE_TABLE is None:
        keys = QKV + (HEADS + head // (HEADS // KV_HEADS)) * DIM
    else:
        keys = cache_layer(ADDRESSES, layer, QKV) + head // (HEADS // KV_HEADS) * DIM
    output, top, total = no_keys_yet(M, BLOCK_D)
    output, top, total = attend_span(
        output, top, total, query, prefix_length + depths, keys, PAGE_TABLE, prefix,
        first_seen(prefix_length + past, window, N), prefix_length, N, window, scale,
        STRIDE, KV_HEADS * DIM, DIM, BLOCK_D, N, CAP,
    )  # fmt: skip
    output, top, total = attend_span(
        output, top, total, query, depths, keys, PAGE_TABLE, own_start, first_seen(past, window, N), past + length, N,
        window, scale, STRIDE, KV_HEADS * DIM, DIM, BLOCK_D, N, CAP,
    )  # fmt: skip
    if SINKS is not None:
        sink = tl.load(SINKS + head).to(tl.float32) * LOG2_E
        new_top = tl.maximum(top, sink)
        shrink = tl.exp2(top - new_top)
        output, top, total = output * shrink[:, None], new_top, total * shrink + tl.exp2(sink - new_top)
    store_heads(OUT, (rows * HEADS + head) * DIM, live, output / total[:, None], DIM, BLOCK_D)
    if LOG_SUMS is not None:
        tl.store(LOG_SUMS + rows * HEADS + head, top + tl.log2(total), live)


@triton.jit
def _query_gradient_from(
    result: tl.tensor, query: tl.tensor, grad: tl.tensor, log_sum: tl.tensor, delta: tl.tensor, depths: tl.tensor,
    KEYS: tl.tensor, start: tl.tensor, begin: tl.tensor, end: tl.tensor, window: tl.tensor, scale: tl.tensor,
    STRIDE: tl.constexpr, TO_VALUES: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, N: tl.constexpr,
    CAP: tl.constexpr,
) -> Any:  # fmt: skip
    """Adds what one span of keys gives to the queries' gradient. The arguments are those of `attend_span`."""
    lane = tl.arange(0, N)
    for first in range(begin, end, N):
        at, live = KEYS + (start + first).to(tl.int64) * STRIDE, first + lane < end
        keys = load_heads(at, lane * STRIDE, live, DIM, BLOCK_D)
        values = load_heads(at + TO_VALUES, lane * STRIDE, live, DIM, BLOCK_D)
        distance = depths[:, None] - (first + lane)[None, :]
        seen = live[None, :] & (distance >= 0) & (distance < window)
        scores = capped(dot(query, tl.trans(keys)) * scale, CAP)
        weights = tl.where(seen, tl.exp2(scores - log_sum[:, None]), 0)
        result += dot(through_cap(weights * (dot(grad, tl.trans(values)) - delta[:, None]), scores, CAP), keys)
    return result


@triton.jit(do_not_specialize=["window"])
def _query_gradient(
    QKV: tl.tensor, GRAD_OUT: tl.tensor, LOG_SUMS: tl.tensor, DELTAS: tl.tensor, OUT: tl.tensor, GRAD: tl.tensor,
    TILES: tl.tensor, window: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    CAP: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes DELTAS, each query's sum of output x gradient, which `_key_gradient` reads."""
    rows, live, length, own_start, prefix, prefix_length, past = _tile(TILES, M)
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    head, depths = tl.program_id(1), past + tl.arange(0, M)
    at, keys = rows * HEADS + head, QKV + (HEADS + head // (HEADS // KV_HEADS)) * DIM
    query = load_heads(QKV, rows * STRIDE + head * DIM, live, DIM, BLOCK_D)
    grad, log_sum = load_heads(GRAD_OUT, at * DIM, live, DIM, BLOCK_D), tl.load(LOG_SUMS + at, live, 0)
    delta = tl.sum(grad.to(tl.float32) * load_heads(OUT, at * DIM, live, DIM, BLOCK_D).to(tl.float32), 1)
    tl.store(DELTAS + at, delta, live)
    result = _query_gradient_from(
        tl.full([M, BLOCK_D], 0, tl.float32), query, grad, log_sum, delta, prefix_length + depths, keys, prefix,
        first_seen(prefix_length + past, window, N), prefix_length, window, scale,
        STRIDE, KV_HEADS * DIM, DIM, BLOCK_D, N, CAP,
    )  # fmt: skip
    result = _query_gradient_from(
        result, query, grad, log_sum, delta, depths, keys, own_start, first_seen(past, window, N), past + length,
        window, scale, STRIDE, KV_HEADS * DIM, DIM, BLOCK_D, N, CAP,
    )  # fmt: skip
    store_heads(GRAD, rows * STRIDE + head * DIM, live, result * (scale * 0.6931471805599453), DIM, BLOCK_D)


@triton.jit(do_not_specialize=["window"])
def _key_gradient(
    QKV: tl.tensor, GRAD_OUT: tl.tensor, LOG_SUMS: tl.tensor, DELTAS: tl.tensor, DEPTHS: tl.tensor, SHARES: tl.tensor,
    TILES: tl.tensor, window: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    CAP: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one query head's share of the gradient in a tile of keys and values. SHARES is [rows, 2, heads, DIM]."""
    rows, live, _, _, _, prefix_length, past = _tile(TILES, M)
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    head, lane, depths = tl.program_id(1), tl.arange(0, N), prefix_length + past + tl.arange(0, M)
    at = rows * STRIDE + (HEADS + head // (HEADS // KV_HEADS)) * DIM
    keys, values = load_heads(QKV, at, live, DIM, BLOCK_D), load_heads(QKV + KV_HEADS * DIM, at, live, DIM, BLOCK_D)
    grad_keys, grad_values = tl.full([M, BLOCK_D], 0, tl.float32), tl.full([M, BLOCK_D], 0, tl.float32)
    begin, end = tl.load(TILES + tl.program_id(0) * 7), tl.load(TILES + tl.program_id(0) * 7 + 6)
    for first in range(0, end - begin, N):
        row = (begin + first).to(tl.int64)
        asking, each = begin + first + lane < end, row * HEADS + head
        query = load_heads(QKV + row * STRIDE + head * DIM, lane * STRIDE, asking, DIM, BLOCK_D)
        grad = load_heads(GRAD_OUT + each * DIM, lane * (HEADS * DIM), asking, DIM, BLOCK_D)
        log_sum = tl.load(LOG_SUMS + each + lane * HEADS, asking, 0)
        delta = tl.load(DELTAS + each + lane * HEADS, asking, 0)
        distance = tl.load(DEPTHS + row + lane, asking, -1)[None, :] - depths[:, None]
        seen = (distance >= 0) & (distance < window)
        scores = capped(dot(keys, tl.trans(query)) * scale, CAP)
        weights = tl.where(seen, tl.exp2(scores - log_sum[None, :]), 0)
        grad_values += dot(weights, grad)
        grad_keys += dot(through_cap(weights * (dot(values, tl.trans(grad)) - delta[None, :]), scores, CAP), query)
    to = (rows * (2 * HEADS) + head) * DIM
    store_heads(SHARES, to, live, grad_keys * (scale * 0.6931471805599453), DIM, BLOCK_D)
    store_heads(SHARES + HEADS * DIM, to, live, grad_values, DIM, BLOCK_D)
