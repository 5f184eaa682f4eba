"""The trainer's linear layers on a GPU: one autograd node for all the layers that read an input, adapters included.

Adapters are not merged, so an update too small to change a bfloat16 weight still counts.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from etude.model.adapted import AdaptedLinear, LowRank, joined_bias
from etude.model.linear import apply_linear
from etude.model.toolkit import Map, unchanged


class Factors(NamedTuple):
    """The low-rank updates of several layers as one: `up` is [outputs, ranks] and block-diagonal."""

    up: Tensor
    down: Tensor
    """[ranks, inputs], with the multipliers in it."""


class Projections:
    """Is made anew for each forward pass. It prepares the adapters of all alike layers in a few launches."""

    def __init__(self, groups: Sequence[Sequence[Any]], dtype: torch.dtype, store: Map = unchanged) -> None:
        """Each group is the linear layers that read one input. The prepared factors are passed through `store`."""
        self._factors: dict[nn.Module, Factors | None] = {}
        """By a group's first layer. A group is missing if one of its layers must run its own code."""
        alike: dict[Any, dict[nn.Module, list[LowRank | None]]] = defaultdict(dict)
        for group in groups:
            updates = [layer.low_rank() if isinstance(layer, AdaptedLinear) else None for layer in group]
            if all(update or type(layer) is nn.Linear for layer, update in zip(group, updates, strict=True)):
                widths = tuple(layer.out_features for layer in group)
                alike[widths, *(low_rank and (low_rank.down.shape, low_rank.multiplier) for low_rank in updates)][
                    group[0]
                ] = updates
        for (widths, *_), members in alike.items():
            joined = (one and Factors(*map(store, one)) for one in _joined(list(members.values()), widths, dtype))
            self._factors |= zip(members, joined, strict=True)

    def __call__(self, layers: Sequence[Any]) -> Callable[[Tensor], Tensor]:
        if layers[0] not in self._factors:
            return lambda inputs: _side_by_side([apply_linear(layer, inputs) for layer in layers])
        bases = [layer.base if isinstance(layer, AdaptedLinear) else layer for layer in layers]
        factors = self._factors[layers[0]] or (None, None)

        def project(inputs: Tensor) -> Tensor:
            bias = joined_bias([(base.weight, base.bias) for base in bases], inputs.dtype)
            outputs: Tensor = _Projection.apply(inputs, *factors, bias, *(base.weight for base in bases))  # type: ignore[no-untyped-call]
            return outputs

        return project


def matmul_to(dtype: torch.dtype, left: Tensor, right: Tensor) -> Tensor:
    """Returns left @ right in `dtype`. If that is wider than the operands, the product is never rounded to theirs."""
    return torch.mm(left, right) if dtype == left.dtype else torch.mm(left, right, out_dtype=dtype)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def _joined(groups: list[list[LowRank | None]], widths: Sequence[int], dtype: torch.dtype) -> Sequence[Factors | None]:
    """Returns the factors of each group. The groups all have the same shapes, so they are joined at once."""
    ranks = [len(update.down) if update else 0 for update in groups[0]]
    ups, downs = [], []
    for place, column in enumerate(zip(*groups, strict=True)):
        if ranks[place]:
            margins = (sum(ranks[:place]), sum(ranks[place + 1 :]), sum(widths[:place]), sum(widths[place + 1 :]))
            ups.append(functional.pad(torch.stack([update.up for update in column]).to(dtype), margins))
            downs.append(torch.stack([update.down for update in column]) * column[0].multiplier)
    if not ups:
        return [None] * len(groups)
    return list(map(Factors, sum(ups[1:], ups[0]).unbind(), torch.cat(downs, dim=1).to(dtype).unbind()))


class _Projection(torch.autograd.Function):
    """Computes x [W1; W2; ...]ᵀ + (x downᵀ) upᵀ + bias, in the precision of x.

    The small terms are written first and the large products add to them, which spares a pass over the outputs.
    A float32 weight is cast again in the backward pass, where autograd would keep the cast copy.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, up: Tensor | None, down: Tensor | None, bias: Tensor | None, *weights: Tensor
    ) -> Tensor:
        widths, reduced = [len(weight) for weight in weights], None
        if up is not None and down is not None:
            outputs = functional.linear(reduced := inputs @ down.T, up, bias)
        else:
            outputs = inputs.new_empty(len(inputs), sum(widths)) if bias is None else bias.repeat(len(inputs), 1)
        for weight, part in zip(weights, outputs.split(widths, dim=1), strict=True):
            part.addmm_(inputs, weight.to(inputs.dtype).T, beta=0 if up is None and bias is None else 1)
        ctx.save_for_backward(inputs if any(ctx.needs_input_grad[1:]) else None, reduced, up, down, *weights)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, reduced, up, down, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
        parts = grad.split([len(weight) for weight in weights], dim=1)
        grad_reduced = None if up is None else grad @ up
        grad_inputs = grad_reduced @ down if needs[0] and up is not None else None
        for part, weight in zip(parts, weights, strict=True) if needs[0] else ():
            narrow = weight.to(grad.dtype)
            grad_inputs = part @ narrow if grad_inputs is None else grad_inputs.addmm_(part, narrow)
        return (
            grad_inputs,
            grad.T @ reduced if needs[1] else None,
            grad_reduced.T @ inputs if needs[2] and grad_reduced is not None else None,
            grad.sum(0) if needs[3] else None,
            *(
                matmul_to(weight.dtype, part.T, inputs) if needed else None
                for part, weight, needed in zip(parts, weights, needs[4:], strict=True)
            ),
        )
