"""Log-probs and entropies from float32 logits, and their gradient, with no other tensor of the logits' size."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

NEVER = tl.constexpr(-1e30)
"""The scaled logit of a banned token. It is finite, so that 0 x -inf never arises."""


def chunk_size(logits: Tensor) -> int:
    """Returns how many logits of a row a program holds at a time."""
    return int(min(4096, triton.next_power_of_2(logits.shape[1])))


def logprobs(logits: Tensor, tokens: Tensor, temperature: float, cap: float | None) -> Tensor:
    (rows, vocabulary), found = logits.shape, logits.new_empty(3, len(logits))
    _logprobs[(rows,)](
        logits,
        tokens,
        found,
        rows,
        1 / temperature,
        VOCABULARY=vocabulary,
        CAP=cap,
        CHUNK=chunk_size(logits),
        num_warps=8,
    )
    return found


def logit_gradients(
    logits: Tensor,
    tokens: Tensor,
    temperature: float,
    cap: float | None,
    found: Tensor,
    grads: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    (rows, vocabulary), result, chunk = logits.shape, torch.empty_like(logits, dtype=dtype), chunk_size(logits)
    _logit_gradients[rows, triton.cdiv(vocabulary, chunk)](
        logits, tokens, found.contiguous(), None if grads is None else grads.contiguous(), result, rows,
        1 / temperature, VOCABULARY=vocabulary, CAP=cap, CHUNK=chunk, num_warps=8,
    )  # fmt: skip
    return result


@triton.jit
def scaled_logits(ROW: tl.tensor, ids: tl.tensor, sharpness: tl.tensor,
                  VOCABULARY: tl.constexpr, CAP: tl.constexpr) -> Any:  # fmt: skip
    """Loads logits, soft-caps them, and multiplies them by `sharpness`, which is 1 / temperature."""
    given = tl.load(ROW + ids, ids < VOCABULARY, NEVER)
    capped = given
    if CAP is not None:
        capped = CAP * (2 * tl.sigmoid(given * (2 / CAP)) - 1)
    return tl.where(given <= NEVER, NEVER, capped * sharpness)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["TOKENS"])
def _logprobs(
    LOGITS: tl.tensor, TOKENS: tl.tensor, FOUND: tl.tensor, rows: tl.tensor, sharpness: tl.tensor,
    VOCABULARY: tl.constexpr, CAP: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    row_logits = LOGITS + row.to(tl.int64) * VOCABULARY
    # The largest logit, the sum of exp(logit - top), and the sum of those terms times (logit - top).
    top, total, moment = tl.full([], NEVER, tl.float32), tl.full([], 0, tl.float32), tl.full([], 0, tl.float32)
    for first in range(0, VOCABULARY, CHUNK):
        logits = scaled_logits(row_logits, first + tl.arange(0, CHUNK), sharpness, VOCABULARY, CAP)
        new_top = tl.maximum(top, tl.max(logits))
        weights, shrink = tl.exp(logits - new_top), tl.exp(top - new_top)
        moment = (moment + total * (top - new_top)) * shrink + tl.sum(weights * (logits - new_top))
        top, total = new_top, total * shrink + tl.sum(weights)
    picked = scaled_logits(row_logits, tl.load(TOKENS + row), sharpness, VOCABULARY, CAP)
    tl.store(FOUND + row, picked - top - tl.log(total))
    tl.store(FOUND + rows + row, tl.log(total) - moment / total)
    tl.store(FOUND + 2 * rows + row, top + tl.log(total))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["TOKENS", "FOUND", "GRADS"])
def _logit_gradients(
    LOGITS: tl.tensor, TOKENS: tl.tensor, FOUND: tl.tensor, GRADS: tl.tensor, RESULT: tl.tensor, rows: tl.tensor,
    sharpness: tl.tensor, VOCABULARY: tl.constexpr, CAP: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """1 - p is formed before any rounding, because a confident token's gradient is all in that difference."""
    row, ids = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    start = row.to(tl.int64) * VOCABULARY
    logits = scaled_logits(LOGITS + start, ids, sharpness, VOCABULARY, CAP)
    every = logits - tl.load(FOUND + 2 * rows + row)
    probabilities = tl.exp(every)
    result = (ids == tl.load(TOKENS + row)).to(tl.float32) - probabilities
    if GRADS is not None:
        in_entropy = -probabilities * (every + tl.load(FOUND + rows + row))
        result = result * tl.load(GRADS + row) + in_entropy * tl.load(GRADS + rows + row)
    if CAP is not None:
        tanh = tl.maximum(logits / (sharpness * CAP), -1.0)
        result *= 1 - tanh * tanh
    tl.store(RESULT + start + ids, result * sharpness, ids < VOCABULARY)
