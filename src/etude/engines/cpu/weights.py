"""The sampler's linear layers: its own merged and packed copy, or the trainer's frozen weights with the adapters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from etude.kernels.cpu.products import PackedLinear, matmul, widens
from etude.kernels.lazy import dense
from etude.model.adapted import AdaptedLinear, joined_bias, plain_weights
from etude.model.decoder import Projection
from etude.model.toolkit import Map, unchanged


def fuse(layers: Sequence[Any], dtype: torch.dtype) -> Projection:
    """Returns the layers as one merged and packed projection. The trainer's tensors are never written to."""
    parts = [_merged(layer, dtype) for layer in layers]
    weights = [weight for weight, _ in parts]
    widths = [len(weight) for weight in weights]
    product = PackedLinear(torch.cat(weights) if len(weights) > 1 else weights[0], joined_bias(parts, dtype))

    def project(make: Callable[..., Tensor], *sources: Tensor) -> Sequence[Tensor]:
        outputs = product(make(*sources))
        return outputs.split_with_sizes(widths, dim=-1) if len(widths) > 1 else (outputs,)

    return project


def _merged(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Returns the layer's [outputs, inputs] weight with its adapter merged in, and its bias."""
    update = layer.low_rank() if isinstance(layer, AdaptedLinear) and layer.base.weight.is_cpu else None
    if update and layer.base_weight.dtype == dtype == torch.bfloat16:
        # The product sums in float32 and rounds once, so the weight needs no float32 copy.
        up, down = update.up.to(dtype), (update.down * update.multiplier).to(dtype)
        return matmul(up, down, dense(layer.base_weight).clone()), layer.base.bias
    weight, bias = plain_weights(layer)
    return dense(weight.to(dtype)), bias


def borrow(layers: Sequence[Any], dtype: torch.dtype) -> Projection:
    """Returns the layers as a projection that reads their frozen weights where they lie, quantised or not."""
    each = [_borrowed(layer, dtype) for layer in layers]

    def project(make: Callable[..., Tensor], *sources: Tensor) -> Sequence[Tensor]:
        inputs = make(*sources)
        return [layer(inputs) for layer in each]

    return project


def _borrowed(layer: Any, dtype: torch.dtype) -> Map:
    update = layer.low_rank() if (adapted := isinstance(layer, AdaptedLinear)) else None
    if adapted and update is None:
        own: Map = layer.unmerged(unchanged)
        return own
    base = layer.base if adapted else layer
    weight, bias = base.weight.detach().T, None if base.bias is None else base.bias.to(dtype)
    if update is None:
        return lambda inputs: matmul(inputs, weight, None if bias is None else bias.repeat(len(inputs), 1))
    down, up = PackedLinear((update.down * update.multiplier).to(dtype), None), PackedLinear(update.up.to(dtype), bias)
    return lambda inputs: matmul(inputs, weight, up(down(inputs)))


def readable_stack(stack: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the experts' own weights if the matmul can read them for inputs of `dtype`, and else a copy."""
    return stack if dtype == torch.float32 and widens(stack) else stack.to(dtype)
