"""The arguments that the Triton kernels and their plain twins both take.

Queries, keys and values travel together as `qkv`, of shape [rows, query heads + 2 x key-value heads, head_dim].
A sequence has two parts: a prefix, which it may share with others, and its own tokens, which follow the prefix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

PAGE_SIZE = 64
"""Tokens in a page of the cache."""
NO_WINDOW = 1 << 30


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Makes a tensor of `values` on the device, without waiting for the work that is queued there."""
    host = torch.as_tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" and host.is_cpu else host.to(device)


@dataclass(frozen=True)
class AttentionSpec:
    """The sizes and settings of one layer's attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int = NO_WINDOW
    """A query sees this many tokens, its own included."""
    cap: float | None = None
    """If set, a score s becomes cap x tanh(s / cap), as in Gemma 2."""

    @property
    def group_size(self) -> int:
        """How many query heads read each key-value head."""
        return self.num_heads // self.num_kv_heads


class Codes(NamedTuple):
    """Quantised values. Value i is `table[code i] x scales[i // block]`, computed in float32."""

    data: Tensor
    """The codes, as [bytes] in uint8. With 4 bits, a byte's first code is its upper half."""
    scales: Tensor
    table: Tensor | None
    """What each code stands for, as [16] or [256] in float32. With None, a code is a signed byte."""
    block: int

    @property
    def bits(self) -> int:
        return 4 if self.table is not None and len(self.table) == 16 else 8

    def to(self, device: torch.device) -> "Codes":
        table = None if self.table is None else self.table.to(device)
        return Codes(self.data.to(device), self.scales.to(device), table, self.block)


class Norm(NamedTuple):
    """An RMS norm, which multiplies by `gain + offset`. Gemma stores its gains less one."""

    gain: Tensor
    eps: float
    offset: float = 0.0


class Rotary(NamedTuple):
    """The rotary embedding of each row. Both are [rows, head_dim / 2], in float32."""

    cos: Tensor
    sin: Tensor


class PagedCache:
    """Keys and values, as a [slots, 2 x key-value heads, head_dim] tensor for each layer. A page is a run of slots.

    Kernels find a layer through `addresses`, which never moves. So the memory can grow, or be handed back between
    steps, and a CUDA graph that reads the cache stays valid.
    """

    def __init__(self, specs: Sequence[AttentionSpec], dtype: torch.dtype, device: torch.device) -> None:
        """Takes the sizes of each layer that attends."""
        self._no_slots = [
            torch.empty(0, 2 * one.num_kv_heads, one.head_dim, dtype=dtype, device=device) for one in specs
        ]
        self.layers = list(self._no_slots)
        self.addresses = torch.zeros(len(specs), dtype=torch.int64, device=device)

    @property
    def pages(self) -> int:
        return len(self.layers[-1]) // PAGE_SIZE

    def grow(self, pages: int) -> None:
        """Makes room for that many pages, and keeps what is stored. If memory runs out, the old pages stay valid."""
        try:
            for index, old in enumerate(self.layers):
                if len(old) < pages * PAGE_SIZE:
                    new = old.new_empty(pages * PAGE_SIZE, *old.shape[1:])
                    new[: len(old)] = old
                    self.layers[index] = new
        finally:
            self.addresses.copy_(upload([layer.data_ptr() for layer in self.layers], self.addresses.device))

    def free(self) -> None:
        self.layers = list(self._no_slots)


class Run(NamedTuple):
    """Consecutive rows of `qkv` that are consecutive tokens of one sequence.

    `own_start` and `prefix` say where the keys of the sequence's two parts begin. In a pack that is a row of
    `qkv`, and in the cache it is an index into the page table.
    """

    start: int
    length: int
    own_start: int
    prefix: int = 0
    prefix_length: int = 0
    past: int = 0
    """How many of the sequence's own tokens come before the run. They are already in the cache."""
    seen_until: int = 0
    """In a pack, the row after the last one that attends to this run."""


class Runs:
    """The runs that make up all the rows of one forward pass. Every layer reads the same tables."""

    def __init__(self, runs: Sequence[Run], device: torch.device, page_table: Sequence[int] = ()) -> None:
        self.runs, self._device = runs, device
        self.page_table = upload(page_table, device, torch.int32) if page_table else None
        self._tiles: dict[int, Tensor] = {}

    def tiles(self, size: int) -> Tensor:
        """Cuts the runs into runs of at most `size` rows, and returns their fields as a [tiles, 7] tensor."""
        if size not in self._tiles:
            tiles = [
                (run.start + at, min(size, run.length - at), *run[2:5], run.past + at, run.seen_until)
                for run in self.runs
                for at in range(0, run.length, size)
            ]
            self._tiles[size] = upload(np.array(tiles, np.int32), self._device)
        return self._tiles[size]

    @cached_property
    def depths(self) -> Tensor:
        """For each row, how many tokens come before it in its sequence: [rows]."""
        each = [np.arange(run.length, dtype=np.int32) + run.prefix_length + run.past for run in self.runs]
        return upload(np.concatenate(each), self._device)


class DecodeBatch(NamedTuple):
    """Where the sequences of a decoding step are in the cache. Each has one row, and all tensors are int32."""

    page_table: Tensor
    """[entries]: the pages of every prefix and of every sequence's own tokens, one list after another."""
    own_start: Tensor
    """[rows]: where each row's own pages begin in the page table."""
    own_lengths: Tensor
    """[rows]: how many own tokens each row has, the new one included."""
    groups: Tensor
    """[groups, 4]: a first row, a number of rows, and the start and length of the prefix that they share.

    Every row is in one group, of at most `rows_per_group` rows. Unused groups have no rows."""


def rows_per_group(spec: AttentionSpec, dtype: torch.dtype) -> int:
    """How many rows of a decoding step can read a prefix together."""
    return max(1, (64 if dtype.itemsize == 2 else 32) // spec.group_size)


class SamplingBatch(NamedTuple):
    """How each row of a decoding step is sampled. Both tensors are float32."""

    settings: Tensor
    """[rows, 4]: the temperature (0 is greedy), top-k (0 keeps all), top-p and min-p."""
    uniforms: Tensor
    """[rows]: a random number in [0, 1) for each."""
    cuts: bool
    """Whether any row uses top-k, top-p or min-p."""
