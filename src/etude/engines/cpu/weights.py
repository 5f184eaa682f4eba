"""The sampler's own copy of the linear layers: adapters merged in, neighbours fused, and packed for the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from etude.kernels.cpu.products import PackedLinear, widens
from etude.model.adapted import joined_bias, plain_weights
from etude.model.decoder import Projection


def fuse(layers: Sequence[Any], dtype: torch.dtype) -> Projection:
    """Returns the layers as one merged and packed projection. The trainer's tensors are never written to."""
    parts = [(weight.to(dtype), bias) for weight, bias in map(plain_weights, layers)]
    weights = [weight for weight, _ in parts]
    widths = [len(weight) for weight in weights]
    product = PackedLinear(torch.cat(weights) if len(weights) > 1 else weights[0], joined_bias(parts, dtype))

    def project(make: Callable[..., Tensor], *sources: Tensor) -> Sequence[Tensor]:
        outputs = product(make(*sources))
        return outputs.split_with_sizes(widths, dim=-1) if len(widths) > 1 else (outputs,)

    return project


def readable_stack(stack: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the experts' own weights if the matmul can read them for inputs of `dtype`, and else a copy."""
    return stack if dtype == torch.float32 and widens(stack) else stack.to(dtype)
