"""Decides how each of a network's weights is held: quantised, or as plain numbers."""

from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from etude.kernels.lazy import LazyWeight, assign, dense
from etude.kernels.quantized import Format, Quantized, quantize
from etude.model.adapted import LINEAR_TYPES
from etude.model.backend import return_freed_memory
from etude.model.deferred import Deferred
from etude.model.experts import is_experts, routers_of
from etude.model.vision.parts import parts_of


def quantizable(network: Any) -> dict[Tensor, bool]:
    """Maps each frozen weight that `model.quantize` applies to, to whether it is stored as [inputs, outputs].

    They are the language model's linear layers and experts. Its embeddings, head and routers lose too much by it.
    """
    spared = {part for one in (*routers_of(network), network.get_output_embeddings()) for part in one.modules()}
    found: dict[Tensor, bool] = {}
    for module, part in parts_of(network).items():
        if part == "llm" and module not in spared and (type(module) in LINEAR_TYPES or is_experts(module)):
            transposed = isinstance(module, Conv1D) or bool(getattr(module, "is_transposed", False))
            dimensions = 3 if is_experts(module) else 2
            found |= {one: transposed for one in module.parameters(False) if one.dim() == dimensions}
    return {weight: transposed for weight, transposed in found.items() if not weight.requires_grad}


@torch.no_grad()
def read_weights(network: Any, device: torch.device, kind: Format | None, *, keep_quantized: bool = True) -> None:
    """Brings the weights into the device's memory one at a time, quantised as `kind` if that is given.

    A weight that was published quantised stays so with `keep_quantized`, unless `kind` has fewer bits.
    """
    chosen = quantizable(network)
    for weight in network.parameters():
        values = (weight.stored() if isinstance(weight, Deferred) else weight.data).to(device)
        is_small = isinstance(values, Quantized) and (values.codes.bits == 4 or kind != "nf4")
        if weight in chosen and kind and not is_small:
            values = quantize(dense(values).mT, kind).mT if chosen[weight] else quantize(dense(values), kind)
        elif not (weight in chosen and keep_quantized and isinstance(values, Quantized)):
            values = dense(values).contiguous()
        assign(weight, values)
    return_freed_memory()


def is_quantized(network: Any) -> bool:
    """True if any weight is quantised, or is made from a quantised one when it is read."""
    return any(isinstance(weight, LazyWeight) for weight in network.parameters())


@torch.no_grad()
def make_plain(module: Any) -> Any:
    """Turns every lazy weight into plain numbers, and returns the module."""
    for weight in module.parameters():
        if isinstance(weight, LazyWeight):
            assign(weight, weight.read().contiguous())
    return module


def widened_when_read(network: Any) -> Any:
    """Makes the network compute in float32, with no float32 copy of its linear layers and experts."""
    large = quantizable(network)
    for weight in network.parameters():
        values = weight.data
        assign(weight, Deferred.computed(values.float, values, torch.float32) if weight in large else values.float())
    return network
