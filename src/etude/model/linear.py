"""Matrix products: one for training, and one from pre-packed weights for sampling."""

import platform
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from etude.model.backend import product_dtype

_PACKING_HINT_ROWS = 64


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear map in the precision of `inputs`, whatever the weight is stored in."""
    if inputs.dtype == weight.dtype == product_dtype(inputs.device, inputs.dtype):
        return functional.linear(inputs, weight, None if bias is None else bias.to(inputs.dtype))
    outputs: Tensor = _CastingProduct.apply(inputs, weight)  # type: ignore[no-untyped-call]
    return outputs if bias is None else outputs + bias.to(outputs.dtype)


class _CastingProduct(torch.autograd.Function):
    """Casts again in the backward pass, where autograd would keep a cast copy of every weight and input."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.input_dtype, ctx.dtype = inputs.dtype, product_dtype(inputs.device, inputs.dtype)
        return functional.linear(inputs.to(ctx.dtype), weight.to(ctx.dtype)).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        grad = grad.to(ctx.dtype)
        grad_inputs = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_inputs = (grad @ weight.to(ctx.dtype)).to(ctx.input_dtype)
        if ctx.needs_input_grad[1]:
            grad_weight = (grad.flatten(0, -2).T @ inputs.flatten(0, -2).to(ctx.dtype)).to(weight.dtype)
        return grad_inputs, grad_weight


def apply_linear(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Runs a plain linear layer through `linear`, and any other layer as it is."""
    outputs: Tensor = linear(inputs, layer.weight, layer.bias) if type(layer) is nn.Linear else layer(inputs)
    return outputs


class PackedLinear:
    """A linear map for inference. On x86 the weight is laid out once in the order that oneDNN reads it."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        on_x86 = weight.device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")
        self._packed = on_x86 and torch.backends.mkldnn.is_available()
        if self._packed and weight.dtype == torch.bfloat16:
            self._packed = torch.ops.mkldnn._is_mkldnn_bf16_supported()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKING_HINT_ROWS) if self._packed else weight
        self._bias = bias

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self._packed:
            return functional.linear(inputs, self._weight, self._bias)
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")
        return outputs
