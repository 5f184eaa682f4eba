"""Draws a token from each row of logits by inverting their cumulative sum: first over chunks, then within one.

Top-k, top-p and min-p each come down to a least logit that is kept. That is found by bisection, so nothing is sorted.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from etude.kernels.inputs import SamplingBatch
from etude.kernels.triton.logits import NEVER, chunk_size, scaled_logits

_UNDERFLOW = tl.constexpr(104.0)
"""A logit that is this far below the largest has weight 0 in float32."""


def sample(logits: Tensor, batch: SamplingBatch, cap: float | None) -> Tensor:
    (rows, vocabulary), chunk = logits.shape, chunk_size(logits)
    chunks = triton.cdiv(vocabulary, chunk)
    sizes = {"VOCABULARY": vocabulary, "CAP": cap, "CHUNK": chunk, "CHUNKS": chunks}
    sums, drawn, kept = logits.new_empty(rows, chunks, 3), logits.new_empty(3, rows), None
    _reduce[rows, chunks](logits, batch.settings, sums, **sizes)
    sizes["BLOCK"] = triton.next_power_of_2(chunks)
    if batch.cuts:
        kept = logits.new_empty(rows, chunks + 1)
        _cut[(rows,)](logits, batch.settings, sums, kept, **sizes, num_warps=16)
    _draw[(rows,)](logits, batch.settings, sums, kept, batch.uniforms, drawn, rows, **sizes)
    return drawn


@triton.jit
def _row(LOGITS: tl.tensor, SETTINGS: tl.tensor, VOCABULARY: tl.constexpr) -> Any:
    """Returns this program's row, its logits and 1 / temperature. A greedy row is scored at temperature 1."""
    row = tl.program_id(0)
    temperature = tl.load(SETTINGS + row * 4)
    return row, LOGITS + row.to(tl.int64) * VOCABULARY, 1 / tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def _reduce(
    LOGITS: tl.tensor, SETTINGS: tl.tensor, SUMS: tl.tensor,
    VOCABULARY: tl.constexpr, CAP: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a chunk's largest logit, its sum of exp(logit - top), and the sum of those terms times (logit - top)."""
    row, row_logits, sharpness = _row(LOGITS, SETTINGS, VOCABULARY)
    logits = scaled_logits(row_logits, tl.program_id(1) * CHUNK + tl.arange(0, CHUNK), sharpness, VOCABULARY, CAP)
    top, to = tl.max(logits), SUMS + (row * CHUNKS + tl.program_id(1)) * 3
    weights = tl.exp(logits - top)
    tl.store(to, top)
    tl.store(to + 1, tl.sum(weights))
    tl.store(to + 2, tl.sum(weights * (logits - top)))


@triton.jit
def _least_reaching(
    ROW: tl.tensor, sharpness: tl.tensor, top: tl.tensor, low: tl.tensor, wanted: tl.tensor,
    BY_MASS: tl.constexpr, VOCABULARY: tl.constexpr, CAP: tl.constexpr, CHUNK: tl.constexpr,
) -> Any:  # fmt: skip
    """Returns the largest logit, from `low` up, at or above which there are `wanted` tokens, or that much weight.

    Each round moves a bound to the nearest logit beyond the middle, so it takes few rounds where logits are sparse.
    """
    high = top
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        amount = tl.full([CHUNK], 0, tl.float32)
        above, below = amount + high, amount + low
        for first in range(0, VOCABULARY, CHUNK):
            logits = scaled_logits(ROW, first + tl.arange(0, CHUNK), sharpness, VOCABULARY, CAP)
            if BY_MASS:
                amount += tl.where(logits >= middle, tl.exp(logits - top), 0.0)
            else:
                amount += (logits >= middle).to(tl.float32)
            above = tl.where((logits >= middle) & (logits < above), logits, above)
            below = tl.where((logits < middle) & (logits > below), logits, below)
        enough = tl.sum(amount) >= wanted
        low, high = tl.where(enough, tl.min(above), low), tl.where(enough, high, tl.max(below))
    return low


@triton.jit
def _cut(
    LOGITS: tl.tensor, SETTINGS: tl.tensor, SUMS: tl.tensor, KEPT: tl.tensor,
    VOCABULARY: tl.constexpr, CAP: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the weight that the cuts leave in each chunk of a row, and then the least logit that they keep."""
    row, row_logits, sharpness = _row(LOGITS, SETTINGS, VOCABULARY)
    chunk, within, settings = tl.arange(0, BLOCK), tl.arange(0, CHUNK), SETTINGS + row * 4
    top_k, top_p, min_p = tl.load(settings + 1), tl.load(settings + 2), tl.load(settings + 3)
    top = tl.max(tl.load(SUMS + (row * CHUNKS + chunk) * 3, chunk < CHUNKS, NEVER))
    least = top - _UNDERFLOW
    if top_k > 0:
        least = _least_reaching(row_logits, sharpness, top, least, top_k, False, VOCABULARY, CAP, CHUNK)
    if top_p < 1:
        mass = tl.full([CHUNK], 0, tl.float32)
        for first in range(0, VOCABULARY, CHUNK):
            logits = scaled_logits(row_logits, first + within, sharpness, VOCABULARY, CAP)
            mass += tl.where(logits >= least, tl.exp(logits - top), 0.0)
        least = _least_reaching(row_logits, sharpness, top, least, top_p * tl.sum(mass), True, VOCABULARY, CAP, CHUNK)
    if min_p > 0:
        least = tl.maximum(least, top + tl.minimum(tl.log(min_p), 0.0))
    for index in range(CHUNKS):
        kept = scaled_logits(row_logits, index * CHUNK + within, sharpness, VOCABULARY, CAP)
        tl.store(KEPT + row * (CHUNKS + 1) + index, tl.sum(tl.where(kept >= least, tl.exp(kept - top), 0.0)))
    tl.store(KEPT + row * (CHUNKS + 1) + CHUNKS, least)


@triton.jit
def _first_above(weights: tl.tensor, target: tl.tensor, index: tl.tensor) -> Any:
    """Inverts a cumulative sum. It never picks an entry of weight 0, even if rounding puts the target past the end."""
    last = tl.max(tl.where(weights > 0, index, 0))
    return tl.min(tl.where((tl.cumsum(weights) > target) & (weights > 0), index, last))


@triton.jit(do_not_specialize=["rows"])
def _draw(
    LOGITS: tl.tensor, SETTINGS: tl.tensor, SUMS: tl.tensor, KEPT: tl.tensor, UNIFORMS: tl.tensor, DRAWN: tl.tensor,
    rows: tl.tensor, VOCABULARY: tl.constexpr, CAP: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, row_logits, sharpness = _row(LOGITS, SETTINGS, VOCABULARY)
    chunk, greedy = tl.arange(0, BLOCK), tl.load(SETTINGS + row * 4) == 0
    at, inside = SUMS + (row * CHUNKS + chunk) * 3, chunk < CHUNKS
    tops = tl.load(at, inside, NEVER)
    top = tl.max(tops)
    shrink = tl.exp(tops - top)
    sums = tl.load(at + 1, inside, 0) * shrink
    total = tl.sum(sums)
    entropy = tl.log(total) - tl.sum(tl.load(at + 2, inside, 0) * shrink + sums * (tops - top)) / total
    least = top - _UNDERFLOW
    if KEPT is not None:
        sums, least = tl.load(KEPT + row * (CHUNKS + 1) + chunk, inside, 0), tl.load(KEPT + row * (CHUNKS + 1) + CHUNKS)
    # A greedy row keeps only its largest logits, and takes the first of them.
    sums, least = tl.where(greedy, (tops == top).to(tl.float32), sums), tl.where(greedy, top, least)
    target = tl.where(greedy, 0.0, tl.load(UNIFORMS + row) * tl.sum(sums))
    chosen = _first_above(sums, target, chunk)
    ids = chosen * CHUNK + tl.arange(0, CHUNK)
    logits = scaled_logits(row_logits, ids, sharpness, VOCABULARY, CAP)
    weights = tl.where((logits >= least) & (ids < VOCABULARY), tl.exp(logits - top), 0.0)
    token = _first_above(weights, target - tl.sum(tl.where(chunk < chosen, sums, 0.0)), ids)
    tl.store(DRAWN + row, token.to(tl.float32))
    tl.store(DRAWN + rows + row, tl.sum(tl.where(ids == token, logits, 0.0)) - top - tl.log(total))
    tl.store(DRAWN + 2 * rows + row, entropy)
