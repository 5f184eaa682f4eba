"""A mixture's experts, whose weights are stacked in one tensor. Tokens are sorted by expert, and multiplied in groups.

Low-rank updates are never merged while a run lasts, so the sampler needs no copy of the experts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from etude.kernels.ops import Ops
from etude.model.backend import matmul_dtype
from etude.model.toolkit import Map, unchanged

STACKS = ("gate_up_proj", "down_proj")


class StackUpdate(NamedTuple):
    """The update `multiplier x up @ down`, of [experts, outputs, rank] and [experts, rank, inputs] factors."""

    up: Tensor
    down: Tensor
    multiplier: float
    dropout: Map | None = None


def is_experts(module: nn.Module) -> bool:
    return "Expert" in type(module).__name__ and any(weight.dim() == 3 for weight in module.parameters(False))


def routers_of(network: nn.Module) -> list[nn.Module]:
    """Returns the routers of any mixture, which lie beside their experts."""
    blocks = [dict(module.named_children()) for module in network.modules()]
    return [block[name] for block in blocks if "experts" in block for name in ("gate", "router") if name in block]


def split_adapter(module: Any) -> tuple[Any, dict[str, StackUpdate]]:
    """Returns the transformers module inside a tuner's wrapper, and the LoRA factors of its weights, by name."""
    found: tuple[Any, dict[str, StackUpdate]] = (
        module.split_adapter() if hasattr(module, "split_adapter") else (module, {})
    )
    return found


def has_usual_form(base: Any) -> bool:
    """Returns whether a module of experts computes down(gate(gate_up(x))), which is all that `Experts` can do."""
    return bool(getattr(base, "has_gate", False)) and not getattr(base, "has_post_expert_norm", False)


def as_linear(base: Any, stack: Tensor) -> Tensor:
    """Views one of a module's stacks as [experts, outputs, inputs], or such a tensor as the module stores it."""
    return stack.mT if getattr(base, "is_transposed", False) else stack


class Experts:
    def __init__(self, module: Any, ops: Ops, store: Map = unchanged, store_experts: Map = unchanged) -> None:
        base, updates = split_adapter(module)
        if not has_usual_form(base):
            raise TypeError(f"{type(base).__name__} is not a stack of gated MLPs")
        self._ops, self._stacks = ops, [as_linear(base, store_experts(getattr(base, name))) for name in STACKS]
        self._updates = [
            update and update._replace(up=store(update.up), down=store(update.down))
            for update in map(updates.get, STACKS)
        ]
        self._biases = [store(getattr(base, f"{name}_bias")) for name in STACKS] if base.has_bias else None
        usual_gate = base._apply_gate.__name__ == "_default_apply_gate" and "SiLU" in type(base.act_fn).__name__
        self._gate: Map = (lambda gate_up: ops.gated(gate_up, False)) if usual_gate else base._apply_gate

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Returns the sum of each row's `chosen` experts' outputs times their `weights`. Both are [rows, top_k]."""
        count, weights = len(self._stacks[0]), weights.to(hidden.dtype)
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=hidden.device), right=True, out_int32=True)
        rows, places = order // chosen.shape[1], order.argsort().view_as(chosen)

        def spread(states: Tensor) -> Tensor:
            copies: Tensor = _Move.apply(states, rows, places, True)  # type: ignore[no-untyped-call]
            return copies

        def gated(gate_up: Tensor, factors: Tensor) -> Tensor:
            return self._gate(gate_up) * factors

        gate_up = self._product(0, ends, spread, hidden)
        if self._biases:
            gate_up = gate_up + functional.embedding(experts, self._biases[0]).to(hidden.dtype)
        outputs = self._product(1, ends, gated, gate_up, functional.embedding(order, weights.reshape(-1, 1)))
        summed: Tensor = _Move.apply(outputs, rows, places, False)  # type: ignore[no-untyped-call]
        if not self._biases:
            return summed
        every = weights.new_zeros(len(weights), count).scatter(1, chosen, weights)
        return torch.addmm(summed, every, self._biases[1].to(hidden.dtype))

    def _product(self, stack: int, ends: Tensor, make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
        """Multiplies the sorted rows `make(*sources)` by one of the stacks, with its update."""

        def times(weight: Tensor, update: StackUpdate | None, make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
            given = (weight, *(update[:3] if update else (None, None, 0.0)), *(one.detach() for one in sources))
            outputs: Tensor = _GroupedLinear.apply(self._ops, ends, make, make(*sources), *given)  # type: ignore[no-untyped-call]
            return outputs

        weight, update = self._stacks[stack], self._updates[stack]
        if update is None or update.dropout is None:
            return times(weight, update, make, *sources)
        inputs = make(*sources)
        reduced = times(update.down, None, unchanged, update.dropout(inputs)) * update.multiplier
        return times(weight, None, unchanged, inputs) + times(update.up, None, unchanged, reduced)


class _Move(torch.autograd.Function):
    """Copies each row to its places among the sorted rows, or sums those back. Each is the other's gradient.

    Both only gather, so their sums have a fixed order.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, rows: Tensor, places: Tensor, spreading: bool) -> Tensor:
        ctx.given = (rows, places, not spreading)
        if spreading:
            return states.index_select(0, rows)
        if states.is_cpu:
            return functional.embedding_bag(places, states, mode="sum")
        return functional.embedding(places, states).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(grad.contiguous(), *ctx.given), None, None, None  # type: ignore[no-untyped-call]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(matmul_dtype(tensor.device, tensor.dtype)).contiguous()


class _GroupedLinear(torch.autograd.Function):
    """Computes x Wᵀ + multiplier (x downᵀ) upᵀ by expert. The backward pass makes x again instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, ops: Ops, ends: Tensor, make: Callable[..., Tensor], inputs: Tensor, *rest: Any) -> Tensor:
        (weight, up, down, multiplier, *sources), wide, reduced = rest, _widened(inputs), None
        outputs = ops.grouped_matmul(wide, weight.mT, ends)
        if up is not None:
            reduced = ops.grouped_matmul(wide, down.mT, ends).mul_(multiplier)
            ops.grouped_matmul(reduced, up.mT, ends, outputs)
        ctx.save_for_backward(ends, weight, up, down, reduced, *sources)
        ctx.ops, ctx.make, ctx.multiplier = ops, make, multiplier
        return outputs.to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ends, weight, up, down, reduced, *sources), ops, wide = ctx.saved_tensors, ctx.ops, _widened(grad)
        in_inputs, in_weight, in_up, in_down = ctx.needs_input_grad[3:7]
        inputs = _widened(ctx.make(*sources)) if in_weight or in_down else None
        grad_reduced = None if up is None else ops.grouped_matmul(wide, up, ends).mul_(ctx.multiplier)
        grad_inputs = ops.grouped_matmul(wide, weight, ends) if in_inputs else None
        if in_inputs and up is not None:
            ops.grouped_matmul(grad_reduced, down, ends, grad_inputs)
        return (
            *(None, None, None),
            None if grad_inputs is None else grad_inputs.to(grad.dtype),
            ops.grouped_outer(wide, inputs, ends).to(weight.dtype) if in_weight else None,
            ops.grouped_outer(wide, reduced, ends).to(up.dtype) if in_up else None,
            ops.grouped_outer(grad_reduced, inputs, ends).to(down.dtype) if in_down else None,
            *[None] * (1 + len(sources)),
        )
