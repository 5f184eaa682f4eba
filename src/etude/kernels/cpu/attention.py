"""Attention over packed sequences. It uses Etude's own matmul kernel, so it is only for the CPUs which that suits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etude.kernels.cpu.library import Kernels


class Runs:
    """Describes packed sequences to the kernel.

    A run is the rows of one prefix or of one branch that follows it. Each run is padded to a whole number of panels,
    the matmul kernel's unit of columns.
    """

    def __init__(self, trees: Sequence[tuple[range, Sequence[range]]], panel: int) -> None:
        """Takes the row ranges of each prefix and its branches. Together they must cover every row, in order."""
        runs: list[tuple[int, int, int, int]] = []
        blocks: list[tuple[int, int]] = []
        places: list[int] = []
        self._panel, self.padded, self.longest = panel, 0, 0
        for prefix, branches in trees:
            parent = len(runs)
            for run in (prefix, *branches):
                blocks += [(len(runs), offset) for offset in range(0, len(run), panel)]
                runs.append((run.start, len(run), -1 if run is prefix else parent, self.padded))
                places += range(self.padded, self.padded + len(run))
                self.padded += self._whole_panels(len(run))
            seen = self._whole_panels(len(prefix)) + self._whole_panels(max(map(len, branches), default=0))
            self.longest = max(self.longest, seen)
        self.runs, self.blocks, self.places = torch.tensor(runs), torch.tensor(blocks), torch.tensor(places)

    def arguments(self, query: Tensor, key: Tensor, scale: float, passes: int) -> tuple[Tensor | int | float, ...]:
        """Returns the arguments that both kernels end with, including their scratch memory.

        `query` is [rows, heads, head_dim], and `key` is [rows, num_kv_heads, head_dim]. `passes` sizes the scratch
        memory: 1 for the forward pass, and 2 for the backward pass.
        """
        (rows, heads, width), num_kv_heads, threads = query.shape, key.shape[1], torch.get_num_threads()
        assert rows == len(self.places) == len(key) and width % 2 == 0 and heads % num_kv_heads == 0
        wide = self._whole_panels(width)
        laid_out = torch.empty(passes + 1, num_kv_heads, self.padded, wide, dtype=torch.float32)
        scratch = laid_out.new_empty(threads, passes + 1, self._panel * heads // num_kv_heads, self.longest + wide)
        sizes = (len(self.blocks), self.padded, self.longest, heads, num_kv_heads, width)
        return self.runs, self.blocks, *sizes, float(scale), laid_out, scratch, threads

    def _whole_panels(self, length: int) -> int:
        return -(-length // self._panel) * self._panel


class PackAttention(torch.autograd.Function):
    """Causal attention over packed sequences, in which each branch also attends to its prefix.

    The query and the output are [rows, heads, head_dim]. The key and the value are [rows, num_kv_heads, head_dim].
    """

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, runs: Runs, scale: float, *states: Tensor) -> Tensor:
        query, key, value = (one.to(states[0].dtype).contiguous() for one in states)
        output, logsumexp = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        kernels("attend", query, key, value, output, logsumexp, *runs.arguments(query, key, scale, passes=1))
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.kernels, ctx.runs, ctx.scale = kernels, runs, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, runs, threads = ctx.saved_tensors, ctx.runs, torch.get_num_threads()
        query, key = saved[:2]
        lanes = threads // math.gcd(threads, key.shape[1])
        totals = torch.zeros(lanes, 2, key.shape[1], runs.padded, key.shape[2], dtype=torch.float32)
        grad_query, arguments = torch.empty_like(query), runs.arguments(query, key, ctx.scale, passes=2)
        ctx.kernels("attend_gradient", *saved, grad.contiguous(), grad_query, totals, lanes, *arguments)
        grad_key, grad_value = totals.sum(0).transpose(1, 2).index_select(1, runs.places).to(query.dtype)
        return None, None, None, grad_query, grad_key, grad_value
