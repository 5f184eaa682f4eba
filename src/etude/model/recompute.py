"""Trades time for memory in the backward pass, so that one long sequence fits."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from etude.model.backend import return_freed_memory

T = TypeVar("T")

LONG_PASS = 2
"""A pass with more than this many micro-batches' worth of rows is always recomputed."""


def mlp_tokens(device: torch.device) -> int:
    """Returns how many rows of a recomputed pass go through an MLP at a time. A default micro-batch has no more."""
    return 16384 if device.type == "cuda" else 2048


class Recompute(NamedTuple):
    layers: bool = False
    """Whether only each layer's input is kept for the backward pass, which computes the rest again."""
    offload: bool = False
    """Whether those inputs wait in main memory."""

    def __call__(self, layer: Callable[..., T]) -> Callable[..., T]:
        return partial(self._checkpointed, layer) if self.layers and torch.is_grad_enabled() else layer

    def _checkpointed(self, layer: Callable[..., T], *inputs: Any, **options: Any) -> T:
        if inputs and inputs[0].is_cpu and inputs[0].shape[:-1].numel() > mlp_tokens(inputs[0].device):
            layer = partial(_after_returning_memory, layer)
        with save_on_cpu(pin_memory=True) if self.offload else nullcontext():
            outputs: T = checkpoint(layer, *inputs, use_reentrant=False, **options)
        return outputs


KEEP_ALL = Recompute()


def _after_returning_memory(layer: Callable[..., T], *inputs: Any, **options: Any) -> T:
    """glibc seldom reuses the gaps between large tensors that are kept, so each layer would take fresh memory."""
    return_freed_memory()
    return layer(*inputs, **options)


def in_chunks(work: Callable[[Tensor], Tensor], hidden: Tensor, rows: int | None) -> Tensor:
    """Returns `work(hidden)` for [rows, width] states, while holding the activations of only so many `rows`."""
    if rows is None or len(hidden) <= rows:
        return work(hidden)
    return torch.cat(list(map(Recompute(layers=True)(work), hidden.split(rows))))
