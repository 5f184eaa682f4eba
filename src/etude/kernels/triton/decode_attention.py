"""Attention for one new token of each sequence, over the paged cache.

The rows of a group read their prefix together, once, and each row reads its own tokens. Both reads are split among
several programs, so that a small batch still fills the card. A second kernel merges the parts by their log-sum-exps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from etude.kernels.inputs import AttentionSpec, DecodeBatch, PagedCache, rows_per_group
from etude.kernels.triton.attention_span import (
    LOG2_E,
    UNSEEN,
    attend_span,
    base_2_scale,
    cache_layer,
    first_seen,
    head_sizes,
    keys_per_tile,
    load_heads,
    no_keys_yet,
    stages,
    store_heads,
)

_PREFIX_SPLITS = 4
_MOST_OWN_SPLITS = 8
_PROGRAMS_WANTED = 256


def attend_decode(
    qkv: Tensor, spec: AttentionSpec, batch: DecodeBatch, cache: PagedCache, layer: int, sinks: Tensor | None = None
) -> Tensor:
    rows, sizes = len(qkv), head_sizes(spec)
    own_splits = max(1, min(_MOST_OWN_SPLITS, _PROGRAMS_WANTED // (rows * spec.num_kv_heads)))
    queries, count = rows * spec.num_heads, own_splits + _PREFIX_SPLITS
    parts = qkv.new_empty(queries, count, spec.head_dim, dtype=torch.float32)
    log_sums = qkv.new_empty(queries, count, dtype=torch.float32)
    lanes = (max(16, triton.next_power_of_2(n * spec.group_size)) for n in (1, rows_per_group(spec, qkv.dtype)))
    _attend[rows * own_splits + len(batch.groups) * _PREFIX_SPLITS, spec.num_kv_heads](
        qkv, cache.addresses, layer, *batch, parts, log_sums, rows, own_splits, spec.window, base_2_scale(spec), *lanes,
        **sizes, PREFIX_SPLITS=_PREFIX_SPLITS, N=keys_per_tile(qkv), num_stages=stages(qkv),
    )  # fmt: skip
    outputs, together = qkv.new_empty(rows, spec.num_heads, spec.head_dim), max(1, 512 // sizes["BLOCK_D"])
    _merge[(triton.cdiv(queries, together),)](
        parts, log_sums, sinks, outputs, queries, count, HEADS=spec.num_heads, DIM=spec.head_dim,
        BLOCK_D=sizes["BLOCK_D"], QUERIES=together,
        PARTS_BLOCK=triton.next_power_of_2(_MOST_OWN_SPLITS + _PREFIX_SPLITS),
    )  # fmt: skip
    return outputs


@triton.jit
def _attend_part(
    QKV: tl.tensor, KEYS: tl.tensor, PAGE_TABLE: tl.tensor, PARTS: tl.tensor, LOG_SUMS: tl.tensor,
    OWN_LENGTHS: tl.tensor, first_row: tl.tensor, members: tl.tensor, depth_of_own: tl.tensor,
    start: tl.tensor, begin: tl.tensor, end: tl.tensor, step: tl.tensor, part: tl.tensor, count: tl.tensor,
    window: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, M: tl.constexpr, N: tl.constexpr, CAP: tl.constexpr,
) -> None:  # fmt: skip
    """Attends the rows' queries that read this program's key-value head to part of a span, and stores the result."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    lane = tl.arange(0, M)
    row, head, live = first_row + lane // GROUP, tl.program_id(1) * GROUP + lane % GROUP, lane < members * GROUP
    to = (row * HEADS + head) * count + part
    if begin < end:
        query = load_heads(QKV, (row * (HEADS + 2 * KV_HEADS) + head) * DIM, live, DIM, BLOCK_D)
        output, top, total = no_keys_yet(M, BLOCK_D)
        output, top, total = attend_span(
            output, top, total, query, depth_of_own + tl.load(OWN_LENGTHS + row, live, 1) - 1, KEYS, PAGE_TABLE,
            start, begin, end, step, window, scale, 2 * KV_HEADS * DIM, KV_HEADS * DIM, DIM, BLOCK_D, N, CAP,
        )  # fmt: skip
        store_heads(PARTS, to * DIM, live, output / total[:, None], DIM, BLOCK_D)
        tl.store(LOG_SUMS + to, top + tl.log2(total), live)
    else:
        tl.store(LOG_SUMS + to, tl.full([M], UNSEEN, tl.float32), live)


@triton.jit(do_not_specialize=["layer", "rows", "own_splits", "window"])
def _attend(
    QKV: tl.tensor, ADDRESSES: tl.tensor, layer: tl.tensor, PAGE_TABLE: tl.tensor, OWN_START: tl.tensor,
    OWN_LENGTHS: tl.tensor, GROUPS: tl.tensor, PARTS: tl.tensor, LOG_SUMS: tl.tensor,
    rows: tl.tensor, own_splits: tl.tensor, window: tl.tensor, scale: tl.tensor,
    OWN_LANES: tl.constexpr, SHARED_LANES: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, PREFIX_SPLITS: tl.constexpr, N: tl.constexpr, CAP: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs each read part of one row's own tokens. The rest each read part of a group's prefix."""
    program, count = tl.program_id(0), own_splits + PREFIX_SPLITS
    keys = cache_layer(ADDRESSES, layer, QKV) + tl.program_id(1) * DIM
    if program < rows * own_splits:
        row, split = program // own_splits, program % own_splits
        length = tl.load(OWN_LENGTHS + row)
        _attend_part(
            QKV, keys, PAGE_TABLE, PARTS, LOG_SUMS, OWN_LENGTHS, row, 1, 0, tl.load(OWN_START + row),
            first_seen(length - 1, window, N) + split * N, length, own_splits * N, split, count, window, scale,
            HEADS, KV_HEADS, DIM, BLOCK_D, OWN_LANES, N, CAP,
        )  # fmt: skip
    else:
        index = program - rows * own_splits
        group, share = GROUPS + index // PREFIX_SPLITS * 4, index % PREFIX_SPLITS
        members, prefix_length = tl.load(group + 1), tl.load(group + 3)
        if members > 0:
            _attend_part(
                QKV, keys, PAGE_TABLE, PARTS, LOG_SUMS, OWN_LENGTHS, tl.load(group), members, prefix_length,
                tl.load(group + 2), first_seen(prefix_length, window, N) + share * N, prefix_length,
                PREFIX_SPLITS * N, own_splits + share, count, window, scale,
                HEADS, KV_HEADS, DIM, BLOCK_D, SHARED_LANES, N, CAP,
            )  # fmt: skip


@triton.jit(do_not_specialize=["queries", "count"])
def _merge(
    PARTS: tl.tensor, LOG_SUMS: tl.tensor, SINKS: tl.tensor, OUT: tl.tensor, queries: tl.tensor, count: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, QUERIES: tl.constexpr, PARTS_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A part with no weight is never read, since one that had no keys was never written."""
    query, part = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, PARTS_BLOCK)[None, :]
    at, inside = query[:, None] * count + part, (query[:, None] < queries) & (part < count)
    log_sums = tl.load(LOG_SUMS + at, inside, UNSEEN)
    top = tl.max(log_sums, 1)
    weights, dim = tl.exp2(log_sums - top[:, None]), tl.arange(0, BLOCK_D)[None, None, :]
    parts = tl.load(PARTS + at[:, :, None] * DIM + dim, (log_sums > UNSEEN)[:, :, None] & (dim < DIM), 0)
    total = tl.sum(weights, 1)
    if SINKS is not None:
        total += tl.exp2(tl.load(SINKS + query % HEADS).to(tl.float32) * LOG2_E - top)
    merged = tl.sum(parts * weights[:, :, None], 1) / total[:, None]
    store_heads(OUT, query * DIM, query < queries, merged, DIM, BLOCK_D)
