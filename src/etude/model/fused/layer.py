"""One decoder layer, which the trainer and the sampler share. Llama's takes ten launches, and Gemma 3's twelve."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from etude.kernels.inputs import AttentionSpec, Norm, Rotary
from etude.kernels.ops import Ops
from etude.model.architectures.base import LayerSpec
from etude.model.decoder import scaled
from etude.model.recompute import in_chunks
from etude.model.toolkit import Map, PassState, Toolkit, unchanged

GELU = "gelu_pytorch_tanh"

Project: TypeAlias = Callable[[Sequence[nn.Module]], Map]
"""Turns linear layers that read the same input into one function, which gives their outputs side by side."""
Attend: TypeAlias = Callable[[Tensor, AttentionSpec, Rotary | None, tuple[Norm, Norm] | None, Tensor | None], Tensor]
"""Norms and rotates the heads of `qkv`, and returns their attention, with any sinks, as [rows, heads, head_dim]."""


def fused_toolkit(
    ops: Ops,
    project: Project,
    embedding: Callable[[nn.Module], Map],
    store: Map = unchanged,
    store_experts: Map = unchanged,
) -> Toolkit:
    def linear(layers: Sequence[Any]) -> Callable[[Tensor], Sequence[Tensor]]:
        joined, widths = project(layers), [layer.out_features for layer in layers]
        return lambda inputs: joined(inputs).split(widths, dim=1)

    def norm(given: Norm) -> Map:
        kept = given._replace(gain=store(given.gain))
        return lambda states: ops.add_norm(states.flatten(0, -2), None, kept)[1].view(states.shape)

    return Toolkit(ops, linear, norm, embedding, store, store_experts)


class FusedLayer:
    def __init__(self, parts: LayerSpec, project: Project, toolkit: Toolkit) -> None:
        def kept(norm: Norm) -> Norm:
            return norm._replace(gain=toolkit.store(norm.gain))

        self.parts, self._ops, linears = parts, toolkit.ops, parts.linears
        self._qkv, self._out = map(project, linears[:2])
        self._widths: list[Any] = [layer.out_features for layer in linears.qkv]
        self._mlp = list(map(project, linears[2:])) if linears.down else None
        norms = [kept(norm) if norm else None for norm in parts.norms]
        self._before_attention, self._before_mlp, self._after_attention, self._after_mlp = norms
        head_norms = parts.attention and parts.attention.head_norms
        self._head_norms = (kept(head_norms[0]), kept(head_norms[1])) if head_norms else None
        self._edit = None if parts.output_edit is None else parts.output_edit.prepared(toolkit.store)

    def __call__(
        self,
        rotary: Rotary | None,
        attend: Attend,
        state: PassState,
        rows: Tensor | None,
        hidden: Tensor,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Takes and returns the states as one or two [rows, width] terms, whose sum is left to the next norm.

        With `rows`, only those are returned.
        """
        parts = self.parts
        residual, normed = self._summed(hidden, residual, self._before_attention)
        mixed = self._mixed(self._qkv(normed), rotary, attend, state)
        if rows is not None and not parts.needs_every_token:
            (residual, mixed), rows = _only(rows, residual, mixed), None
        residual, normed = self._summed(self._term(self._out(mixed), self._after_attention), residual, self._before_mlp)
        fed = in_chunks(self._dense_mlp, normed, state.mlp_tokens) if self._mlp else None
        fed = parts.mixture(normed, state.routing, fed) if parts.mixture else fed
        assert fed is not None
        terms: tuple[Tensor, ...] = (self._term(fed, self._after_mlp), residual)
        if parts.finish or self._edit:
            total = parts.finish(terms[0] + residual, state) if parts.finish else terms[0] + residual
            terms = (self._edit(total) if self._edit else total,)
        return terms if rows is None else _only(rows, *terms)

    def _mixed(self, qkv: Tensor, rotary: Rotary | None, attend: Attend, state: PassState) -> Tensor:
        if self.parts.recurrent:
            return self.parts.recurrent(qkv.split(self._widths, dim=1), state.recur)
        attention, gate = self.parts.attention, None
        assert attention is not None
        if attention.prepare_qkv:
            heads = attention.prepare_qkv(qkv.split(self._widths, dim=1), state)
            qkv, gate = torch.cat(heads[:3], dim=1), heads.gate
        spec, turning = attention.spec, rotary if attention.rotates else None
        attended = attend(qkv.unflatten(1, (-1, spec.head_dim)), spec, turning, self._head_norms, attention.sinks)
        return attended.flatten(1) if gate is None else attended.flatten(1) * gate.sigmoid()

    def _summed(self, hidden: Tensor, residual: Tensor | None, norm: Norm | None) -> tuple[Tensor, Tensor]:
        if norm is not None:
            return self._ops.add_norm(hidden, residual, norm)
        total = hidden if residual is None else hidden + residual
        return total, total

    def _term(self, output: Tensor, norm: Norm | None) -> Tensor:
        return scaled(self._summed(output, None, norm)[1], self.parts.branch_scale)

    def _dense_mlp(self, normed: Tensor) -> Tensor:
        assert self._mlp is not None
        return self._mlp[1](self._gated(self._mlp[0](normed)))

    def _gated(self, gate_up: Tensor) -> Tensor:
        if (name := self.parts.activation_name) in ("silu", GELU):
            return self._ops.gated(gate_up, name == GELU)
        gate, up = gate_up.chunk(2, dim=1)
        return self.parts.activation(gate) * up


def _only(rows: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
    """Picks rows as an embedding does, whose gradient is summed in a fixed order, unlike that of `index_select`."""
    return tuple(functional.embedding(rows, one) for one in states)
