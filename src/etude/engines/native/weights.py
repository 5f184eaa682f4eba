"""The sampler's own copy of the linear layers: adapters merged in, neighbours fused, and packed for the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etude.model.decoder import Projection
from etude.model.linear import PackedLinear


def fuse(layers: Sequence[Any], dtype: torch.dtype) -> Projection:
    """An adapter's `weight` is its merged weight, built in float32. The trainer's tensors are never written to."""
    weights = [layer.weight.to(dtype) for layer in layers]
    widths = [len(weight) for weight in weights]
    bias = None
    if any(layer.bias is not None for layer in layers):
        parts = zip(layers, weights, strict=True)
        bias = torch.cat([w.new_zeros(len(w)) if layer.bias is None else layer.bias.to(dtype) for layer, w in parts])
    product = PackedLinear(torch.cat(weights) if len(weights) > 1 else weights[0], bias)

    def project(inputs: Tensor) -> Sequence[Tensor]:
        return product(inputs).split_with_sizes(widths, dim=-1)

    return project
