"""The products of a mixture's experts. Each program finds its expert on the device, so the host never waits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from etude.kernels.lazy import dense
from etude.kernels.quantized import Quantized
from etude.kernels.triton.codes import code_arguments, load_values

_TILE = 64


def grouped_matmul(left: Tensor, right: Tensor, ends: Tensor, total: Tensor | None = None) -> Tensor:
    rows, (experts, depth, columns) = len(left), right.shape
    outputs = left.new_empty(rows, columns) if total is None else total
    tall, wide = 16 if rows <= 16 * experts else _TILE, _side(columns)
    if isinstance(right, Quantized):
        weights = code_arguments(right.codes)
    else:
        right = dense(right)
        weights = {"DATA": right, "SCALES": None, "TABLE": None, "BITS": 0, "BLOCK": 0}
    # Each expert may end in part of a tile, and programs that find no tile do nothing.
    _grouped_matmul[rows // tall + min(rows, experts), triton.cdiv(columns, wide)](
        left.contiguous(), ends, outputs, *right.stride(), **weights, EXPERTS=experts, DEPTH=depth, COLUMNS=columns,
        ADD=total is not None, BLOCK_E=triton.next_power_of_2(experts), M=tall, N=wide,
        K=min(_side(depth), 128 // right.element_size()), num_stages=2,
    )  # fmt: skip
    return outputs


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    height, width = left.shape[1], right.shape[1]
    outputs = left.new_empty(len(ends), height, width, dtype=torch.float32)
    _grouped_outer[len(ends), triton.cdiv(height, _side(height)), triton.cdiv(width, _side(width))](
        left.contiguous(), right.contiguous(), ends, outputs,
        HEIGHT=height, WIDTH=width, M=_side(height), N=_side(width), K=32, num_stages=2,
    )  # fmt: skip
    return outputs


def _side(size: int) -> int:
    return int(max(16, min(_TILE, triton.next_power_of_2(size))))


@triton.jit
def _grouped_matmul(
    LEFT: tl.tensor, ENDS: tl.tensor, OUT: tl.tensor,
    expert_step: tl.tensor, depth_step: tl.tensor, column_step: tl.tensor,
    DATA: tl.tensor, SCALES: tl.tensor, TABLE: tl.tensor, BITS: tl.constexpr, BLOCK: tl.constexpr,
    EXPERTS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, ADD: tl.constexpr,
    BLOCK_E: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    each, tile = tl.arange(0, BLOCK_E), tl.program_id(0)
    ends, starts = tl.load(ENDS + each, each < EXPERTS, 0), tl.load(ENDS + each - 1, (each > 0) & (each < EXPERTS), 0)
    tiles = (ends - starts + M - 1) // M
    before = tl.cumsum(tiles, 0) - tiles
    own = (before <= tile) & (tile < before + tiles)
    end = tl.sum(tl.where(own, ends, 0), 0)
    if end > 0:
        rows = tl.sum(tl.where(own, starts + (tile - before) * M, 0), 0).to(tl.int64) + tl.arange(0, M)[:, None]
        columns, lane = tl.program_id(1) * N + tl.arange(0, N)[None, :], tl.arange(0, K)
        tops = tl.sum(tl.where(own, each, 0), 0).to(tl.int64) * expert_step + columns * column_step
        result, inside = tl.full([M, N], 0, tl.float32), (rows < end) & (columns < COLUMNS)
        for first in range(0, DEPTH, K):
            along = first + lane
            inputs = tl.load(LEFT + rows * DEPTH + along[None, :], (rows < end) & (along[None, :] < DEPTH), 0)
            places, there = tops + along[:, None] * depth_step, (along[:, None] < DEPTH) & (columns < COLUMNS)
            if BITS:
                factors = load_values(DATA, SCALES, TABLE, places, there, BITS, BLOCK)
            else:
                factors = tl.load(DATA + places, there, 0)
            result += tl.dot(inputs, factors.to(inputs.dtype), input_precision="ieee")
        if ADD:
            result += tl.load(OUT + rows * COLUMNS + columns, inside, 0).to(tl.float32)
        tl.store(OUT + rows * COLUMNS + columns, result, inside)


@triton.jit
def _grouped_outer(
    LEFT: tl.tensor, RIGHT: tl.tensor, ENDS: tl.tensor, OUT: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(0)
    start, end = tl.load(ENDS + expert - 1, expert > 0, 0), tl.load(ENDS + expert)
    down, across = tl.program_id(1) * M + tl.arange(0, M)[:, None], tl.program_id(2) * N + tl.arange(0, N)[None, :]
    result = tl.full([M, N], 0, tl.float32)
    for first in range(0, end - start, K):
        rows = (start + first).to(tl.int64) + tl.arange(0, K)
        left = tl.load(LEFT + rows[None, :] * HEIGHT + down, (rows[None, :] < end) & (down < HEIGHT), 0)
        right = tl.load(RIGHT + rows[:, None] * WIDTH + across, (rows[:, None] < end) & (across < WIDTH), 0)
        result += tl.dot(left, right, input_precision="ieee")
    tl.store(OUT + (expert.to(tl.int64) * HEIGHT + down) * WIDTH + across, result, (down < HEIGHT) & (across < WIDTH))
