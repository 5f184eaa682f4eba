"""The inner loop that all attention kernels share: a tile of queries against one span of keys, by an online softmax.

Scores are kept in base 2. A query's depth is the number of tokens before it in its sequence.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from etude.kernels.inputs import PAGE_SIZE, AttentionSpec

PAGE = tl.constexpr(PAGE_SIZE)
UNSEEN = tl.constexpr(-1e30)
"""The score of a masked key. It is finite, so that a span which is wholly masked gets weight 0 and not NaN."""
LOG2_E = tl.constexpr(math.log2(math.e))


def base_2_scale(spec: AttentionSpec) -> float:
    return spec.scale * math.log2(math.e)


def head_sizes(spec: AttentionSpec) -> dict[str, Any]:
    """Returns a layer's compile-time sizes, and its cap in base 2. A product of tiles needs sides of 16 or more."""
    block = max(16, triton.next_power_of_2(spec.head_dim))
    sizes = {"HEADS": spec.num_heads, "KV_HEADS": spec.num_kv_heads, "DIM": spec.head_dim, "BLOCK_D": block}
    return sizes | {"CAP": spec.cap and spec.cap * math.log2(math.e)}


def keys_per_tile(qkv: Tensor) -> int:
    """Keeps a kernel within 99 KB of shared memory in bfloat16, and within a T4's 64 KB in float32."""
    fitting = (8192 if qkv.element_size() == 2 else 2048) // triton.next_power_of_2(qkv.shape[2])
    return int(max(16, min(PAGE_SIZE, fitting)))


def stages(qkv: Tensor) -> int:
    """Returns how many tiles of keys are loaded at a time."""
    return 2 if qkv.element_size() == 2 else 1


@triton.jit
def cache_layer(ADDRESSES: tl.tensor, layer: tl.tensor, LIKE: tl.tensor) -> Any:
    """Returns a pointer to one layer of the paged cache, with the element type of LIKE."""
    return tl.multiple_of(tl.load(ADDRESSES + layer).to(tl.pointer_type(LIKE.dtype.element_ty)), 16)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> Any:
    """Multiplies in the precision of `right`, and sums in float32. Triton's default would round float32 to TF32."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def capped(scores: tl.tensor, CAP: tl.constexpr) -> Any:
    """Returns CAP x tanh(scores / CAP), or with no cap the scores themselves."""
    if CAP is not None:
        scores = CAP * (2 / (1 + tl.exp(scores * (-2 / CAP))) - 1)
    return scores


@triton.jit
def through_cap(grad: tl.tensor, scores: tl.tensor, CAP: tl.constexpr) -> Any:
    """Turns a gradient in scores that `capped` gave into the gradient in those that it took."""
    if CAP is not None:
        grad *= 1 - scores * scores / (CAP * CAP)
    return grad


@triton.jit
def load_heads(STATES: tl.tensor, offsets: tl.tensor, live: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> Any:
    """Loads the heads that begin at `offsets` as a [heads, BLOCK_D] tile, with zeros where they are not `live`."""
    dim = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(STATES + offsets[:, None] + dim, live[:, None] & (dim < DIM), 0)


@triton.jit
def store_heads(STATES: tl.tensor, offsets: tl.tensor, live: tl.tensor, values: tl.tensor,
                DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> None:  # fmt: skip
    dim = tl.arange(0, BLOCK_D)[None, :]
    tl.store(STATES + offsets[:, None] + dim, values, live[:, None] & (dim < DIM))


@triton.jit
def first_seen(depth: tl.tensor, window: tl.tensor, N: tl.constexpr) -> Any:
    """Returns the start of the first tile of keys that a query at `depth` can see."""
    return tl.maximum(depth - window + 1, 0) // N * N


@triton.jit
def no_keys_yet(M: tl.constexpr, BLOCK_D: tl.constexpr) -> Any:
    """Returns the weighted sum of values, the largest score and the sum of weights, before any key is seen."""
    return tl.full([M, BLOCK_D], 0, tl.float32), tl.full([M], UNSEEN, tl.float32), tl.full([M], 1e-30, tl.float32)


@triton.jit
def attend_span(
    output: tl.tensor, top: tl.tensor, total: tl.tensor, query: tl.tensor, depths: tl.tensor,
    KEYS: tl.tensor, PAGE_TABLE: tl.tensor, start: tl.tensor, begin: tl.tensor, end: tl.tensor, step: tl.tensor,
    window: tl.tensor, scale: tl.tensor,
    STRIDE: tl.constexpr, TO_VALUES: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, N: tl.constexpr,
    CAP: tl.constexpr,
) -> Any:  # fmt: skip
    """Adds the tiles of keys in range(begin, end, step) to the running softmax. `depths` count from the span's start.

    The span begins at row `start` of KEYS or, with a page table, at that entry of the table.
    """
    lane = tl.arange(0, N)
    for first in range(begin, end, step):
        if PAGE_TABLE is None:
            row = (start + first).to(tl.int64)
        else:
            row = (tl.load(PAGE_TABLE + start + first // PAGE) - first // PAGE).to(tl.int64) * PAGE + first
        live, distance = first + lane < end, depths[:, None] - (first + lane)[None, :]
        keys = load_heads(KEYS + row * STRIDE, lane * STRIDE, live, DIM, BLOCK_D)
        seen = live[None, :] & (distance >= 0) & (distance < window)
        scores = tl.where(seen, capped(dot(query, tl.trans(keys)) * scale, CAP), UNSEEN)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = load_heads(KEYS + row * STRIDE + TO_VALUES, lane * STRIDE, live, DIM, BLOCK_D)
        output = output * shrink[:, None] + dot(weights, values)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
    return output, top, total
