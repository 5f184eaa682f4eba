"""The gated delta rule, which `delta_step` in kernels/plain.py defines one token at a time.

A scan takes a chunk of tokens at a time. With G the running sum of the log-decays within a chunk, S the state before
it, and F[i, j] = exp(G[i] - G[j]) for j <= i, the rows that the tokens write to the state solve a triangular system:

    U = (I + strictly lower(strength K Kᵀ x F))⁻¹ strength (V - exp(G) K S)
    outputs = exp(G) Q S + (Q Kᵀ x F) U
    next S = exp(G[last]) S + (F[last] K)ᵀ U
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from etude.kernels.inputs import upload
from etude.kernels.ops import Ops
from etude.kernels.plain import unit_heads
from etude.model.recurrent.base import Segments

_CHUNK = 64
_FORGOTTEN = -30.0
"""A log-decay below this counts as a decay to 0, which keeps slow subnormal numbers out of the products."""


class DeltaRule:
    def __init__(self, index: int, shape: tuple[int, ...], ops: Ops) -> None:
        """Takes the state's shape: [heads, key_dim, value_dim]."""
        self.key, self.shape, self._ops = (index, "delta rule"), shape, ops

    def scan(self, segments: Segments, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The backward pass scans again, since the chunks' matrices are several times as large as the inputs."""
        scan = partial(_scan, segments.table(_chunks), states)
        if not torch.is_grad_enabled():
            return scan(*inputs)
        found: tuple[Tensor, Tensor] = checkpoint(scan, *inputs, use_reentrant=False, preserve_rng_state=False)
        return found

    def step(self, states: Tensor, reads: Tensor, writes: Tensor, *inputs: Tensor) -> Tensor:
        return self._ops.delta_step(states, reads, writes, *inputs)


class _Chunks(NamedTuple):
    """Lays out every run's first chunk, then every second one, and so on, each time with the longest run first."""

    size: int
    counts: list[int]
    """How many runs have a first chunk, a second one, and so on."""
    origins: Tensor
    """The state that each run starts from, from the longest run to the shortest."""
    ranks: Tensor
    """Each run's place in that order."""
    rows: Tensor
    """The row at each place of each chunk. Padding has the row after the last."""
    places: Tensor
    """Each row's place among the chunks."""


def _chunks(segments: Segments) -> _Chunks:
    lengths, (runs, offsets) = segments.lengths, segments.places()
    most = -(-int(lengths.max()) // _CHUNK)
    size, order = -(-int(lengths.max()) // most), np.argsort(-lengths, kind="stable")
    counts, ranks = (lengths > size * np.arange(most)[:, None]).sum(1), np.argsort(order)
    places = ((counts.cumsum() - counts)[offsets // size] + ranks[runs]) * size + offsets % size
    rows = np.full(counts.sum() * size, len(runs))
    rows[places] = np.arange(len(runs))
    return _Chunks(
        size, counts.tolist(), *(upload(one, segments.device) for one in (segments.origins[order], ranks, rows, places))
    )


def _scan(chunks: _Chunks, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Padding has strength 0 and log-decay 0, so it leaves the state as it is."""
    heads, size = states.shape[1], chunks.size

    def chunked(rows: Tensor) -> Tensor:
        padded = functional.embedding(chunks.rows, functional.pad(rows.flatten(1), (0, 0, 0, 1)))
        return padded.view(-1, size, heads, padded.shape[1] // heads).transpose(1, 2).contiguous()

    query, key, value, log_decay, strength = (one.float() for one in inputs)
    query, key = unit_heads(query, heads) * query.shape[2] ** -0.5, unit_heads(key, heads)
    query, key, value, log_decay, strength = map(chunked, (query, key, value, log_decay, strength))
    lower = torch.ones(size, size, device=states.device).tril()
    between = lower @ (log_decay * lower.tril(-1))  # G[i] - G[j] as a sum, which a difference would round
    fading, since_start = _decay(between) * lower, _decay(lower @ log_decay)
    system, identity = key @ key.mT * (fading * strength), torch.eye(size, device=states.device)
    mixing = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * strength.mT
    parts = (query, key, value, since_start, fading[:, :, -1, :, None], mixing, query @ key.mT * fading)

    state, outputs, ended = _rows_of(states, chunks.origins), [], []
    for q, k, v, decay, until_end, mix, read in zip(*(part.split(chunks.counts) for part in parts), strict=True):
        if len(q) < len(state):
            state, done = state.split([len(q), len(state) - len(q)])
            ended.append(done)
        written = mix @ torch.addcmul(v, k @ state, decay, value=-1)
        outputs.append(torch.addcmul(read @ written, q @ state, decay))
        state = torch.addcmul(k.mT @ (written * until_end), state, decay[:, :, -1:])
    by_row = _rows_of(torch.cat(outputs).transpose(1, 2).flatten(0, 1), chunks.places)
    return by_row.to(inputs[2].dtype), _rows_of(torch.cat([state, *reversed(ended)]), chunks.ranks)


def _decay(log_decay: Tensor) -> Tensor:
    return functional.threshold(log_decay, _FORGOTTEN, -torch.inf).exp()


def _rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    """Returns `tensor[rows]`. An embedding's gradient is summed in a fixed order."""
    return functional.embedding(rows, tensor.flatten(1)).view(-1, *tensor.shape[1:])
