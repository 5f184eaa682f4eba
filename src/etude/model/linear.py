"""The trainer's linear layers, in the precision of their inputs whatever their weights are stored in."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from etude.kernels.cpu.products import matmul, sum_of_products, widens
from etude.kernels.lazy import LazyWeight
from etude.model.adapted import AdaptedLinear
from etude.model.backend import matmul_dtype, return_freed_memory
from etude.model.experts import is_experts


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _Product.apply if torch.is_grad_enabled() else _product
    rows: Tensor = product(inputs.flatten(0, -2), weight)
    outputs = rows.view(*inputs.shape[:-1], len(weight))
    return outputs if bias is None else outputs + bias.to(outputs.dtype)


def apply_linear(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Runs a plain linear layer through `linear`, and any other layer as it is."""
    outputs: Tensor = linear(inputs, layer.weight, layer.bias) if type(layer) is nn.Linear else layer(inputs)
    return outputs


def apply_linears(layers: Sequence[Any], make: Callable[..., Tensor], *sources: Tensor) -> Sequence[Tensor]:
    """Applies several layers to `make(*sources)`.

    If all are frozen with low-rank updates, that is one autograd node.
    """
    inputs = make(*sources)
    updates = [layer.low_rank() if isinstance(layer, AdaptedLinear) else None for layer in layers]
    if not all(updates) or any(weight.requires_grad for layer in layers for weight in layer.base.parameters()):
        return [apply_linear(layer, inputs) for layer in layers]
    ups, downs = zip(*((update.up, update.down * update.multiplier) for update in updates if update), strict=True)
    weights, kept = [layer.base_weight for layer in layers], [source.detach() for source in sources]
    outputs = _LowRankProducts.apply(make, len(layers), inputs, torch.cat(downs), *ups, *weights, *kept)  # type: ignore[no-untyped-call]
    biases = (layer.base.bias for layer in layers)
    return [
        output if bias is None else output + bias.to(output.dtype) for output, bias in zip(outputs, biases, strict=True)
    ]


@torch.no_grad()
def narrow_frozen_weights(network: nn.Module) -> None:
    """Holds a float32 weight in bfloat16 where that is exact, as it is for most published models.

    Etude's own products widen a weight as they read it, so this halves the memory and changes no number.
    """
    others = (module for module in network.modules() if type(module) not in (nn.Linear, nn.Embedding))
    read_by_others = {weight for module in others for weight in module.parameters(False)}
    stacks = {weight for module in filter(is_experts, network.modules()) for weight in module.parameters(False)}
    for weight in network.parameters():
        multiplied = (weight.dim() == 2 and weight not in read_by_others) or (weight.dim() == 3 and weight in stacks)
        frozen = not (weight.requires_grad or isinstance(weight, LazyWeight))
        if multiplied and frozen and weight.dtype == torch.float32 and widens(weight[:1].bfloat16()):
            narrow = weight.to(torch.bfloat16)
            if all(map(torch.equal, weight.split(1024), map(Tensor.float, narrow.split(1024)))):
                weight.data = narrow
    return_freed_memory()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(matmul_dtype(tensor.device, tensor.dtype))


def _product(inputs: Tensor, weight: Tensor) -> Tensor:
    return matmul(_widened(inputs), weight.T).to(inputs.dtype)


class _Product(torch.autograd.Function):
    """A matmul that casts again in the backward pass, where autograd would keep a cast copy of each operand."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (inputs, weight), wide = ctx.saved_tensors, _widened(grad)
        return (
            matmul(wide, weight).to(grad.dtype) if ctx.needs_input_grad[0] else None,
            matmul(wide.T, inputs).to(weight.dtype) if ctx.needs_input_grad[1] else None,
        )


class _LowRankProducts(torch.autograd.Function):
    """Computes x Wᵀ + (x downᵀ) upᵀ for each layer. The backward pass makes x again instead of keeping it."""

    @staticmethod
    def forward(
        ctx: Any, make: Callable[..., Tensor], count: int, inputs: Tensor, down: Tensor, *rest: Tensor
    ) -> tuple[Tensor, ...]:
        ups, weights, wide = rest[:count], rest[count : 2 * count], _widened(inputs)
        reduced = matmul(wide, down.T)
        ctx.make, ctx.count = make, count
        ctx.save_for_backward(reduced, down, *rest)
        parts = zip(weights, ups, reduced.split([up.shape[1] for up in ups], dim=1), strict=True)
        return tuple(sum_of_products([(wide, base.T), (low, up.T)]).to(inputs.dtype) for base, up, low in parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (reduced, down, *rest), count = ctx.saved_tensors, ctx.count
        ups, weights, inputs = rest[:count], rest[count : 2 * count], ctx.make(*rest[2 * count :])
        wide = [_widened(grad).contiguous() for grad in grads]
        grad_reduced = torch.cat([matmul(grad, up) for grad, up in zip(wide, ups, strict=True)], dim=1)
        parts = zip(wide, reduced.split([up.shape[1] for up in ups], dim=1), ups, strict=True)
        grad_ups = [matmul(layer_reduced.T, grad).T.to(up.dtype) for grad, layer_reduced, up in parts]
        grad_inputs = None
        if ctx.needs_input_grad[2]:
            grad_inputs = sum_of_products([(grad_reduced, down), *zip(wide, weights, strict=True)])
        grad_down = matmul(grad_reduced.T, inputs).to(down.dtype)
        unneeded = [None] * (len(rest) - count)
        return (
            None,
            None,
            grad_inputs if grad_inputs is None else grad_inputs.to(inputs.dtype),
            grad_down,
            *grad_ups,
            *unneeded,
        )
