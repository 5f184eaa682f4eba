"""One decoding step of the gated delta rule, which reads and writes each state once."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def delta_step(states: Tensor, reads: Tensor, writes: Tensor, *inputs: Tensor) -> Tensor:
    query, key, value, log_decay, strength = (one.contiguous() for one in inputs)
    outputs, (heads, key_dim, value_dim) = torch.empty_like(value), states.shape[1:]
    columns = min(32, triton.next_power_of_2(value_dim))
    _delta_step[len(value), heads, triton.cdiv(value_dim, columns)](
        states, reads, writes, query, key, value, log_decay, strength, outputs, key_dim**-0.5,
        KEY_HEADS=key.shape[1], HEADS=heads, KEY_DIM=key_dim, VALUE_DIM=value_dim,
        BLOCK_K=triton.next_power_of_2(key_dim), BLOCK_V=columns,
    )  # fmt: skip
    return outputs


@triton.jit
def _delta_step(
    STATES: tl.tensor, READS: tl.tensor, WRITES: tl.tensor, QUERY: tl.tensor, KEY: tl.tensor, VALUE: tl.tensor,
    LOG_DECAY: tl.tensor, STRENGTH: tl.tensor, OUT: tl.tensor, scale: tl.tensor, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """A program updates some columns of one head's state, which do not depend on the other columns."""
    row, head = tl.program_id(0), tl.program_id(1)
    down, across, line = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V), row * HEADS + head
    shared = (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + down
    query = tl.load(QUERY + shared, down < KEY_DIM, 0).to(tl.float32)
    key = tl.load(KEY + shared, down < KEY_DIM, 0).to(tl.float32)
    query *= tl.rsqrt(tl.sum(query * query, 0) + 1e-6) * scale
    key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
    at = (head * KEY_DIM + down[:, None]) * VALUE_DIM + across[None, :]
    inside = (down[:, None] < KEY_DIM) & (across[None, :] < VALUE_DIM)
    state = tl.load(STATES + tl.load(READS + row) * (HEADS * KEY_DIM * VALUE_DIM) + at, inside, 0)
    state *= tl.exp(tl.load(LOG_DECAY + line).to(tl.float32))
    value = tl.load(VALUE + line * VALUE_DIM + across, across < VALUE_DIM, 0).to(tl.float32)
    change = (value - tl.sum(state * key[:, None], 0)) * tl.load(STRENGTH + line).to(tl.float32)
    state += key[:, None] * change[None, :]
    tl.store(STATES + tl.load(WRITES + row) * (HEADS * KEY_DIM * VALUE_DIM) + at, state, inside)
    tl.store(OUT + line * VALUE_DIM + across, tl.sum(state * query[:, None], 0), across < VALUE_DIM)
