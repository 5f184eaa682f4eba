"""One decoder layer in ten launches, which the trainer and the sampler share. Gemma 3's two more norms make twelve."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor, nn
from torch.nn import functional

from etude.kernels.inputs import AttentionSpec, Norm, Rotary
from etude.kernels.ops import Ops
from etude.model.architectures.base import LayerSpec
from etude.model.decoder import unchanged

GELU = "gelu_pytorch_tanh"

Project: TypeAlias = Callable[[Sequence[nn.Module]], Callable[[Tensor], Tensor]]
"""Turns linear layers that read the same input into one function, which gives their outputs side by side."""
Attend: TypeAlias = Callable[[Tensor, AttentionSpec, Rotary | None, tuple[Norm, Norm] | None], Tensor]
"""Norms and rotates the heads of `qkv`, and returns their attention as [rows, heads, head_dim]."""


class FusedLayer:
    def __init__(
        self, parts: LayerSpec, ops: Ops, project: Project, keep: Callable[[Tensor], Tensor] = unchanged
    ) -> None:
        """`keep` is given every weight that is not a linear layer's, and returns the tensor to read in its place."""

        def kept(norm: Norm) -> Norm:
            return norm._replace(gain=keep(norm.gain))

        self.spec, self._rotates, self._ops = parts.attention, parts.rotates, ops
        self._activation_name, self._activation = parts.activation_name, parts.activation
        self._qkv, self._out, self._gate_up, self._down = map(project, parts.linears)
        norms = [kept(norm) if norm else None for norm in parts.norms]
        self._before_attention, self._before_mlp, self._after_attention, self._after_mlp = norms
        self._head_norms = (kept(parts.head_norms[0]), kept(parts.head_norms[1])) if parts.head_norms else None
        self._edit = None if parts.output_edit is None else parts.output_edit.prepared(keep)

    def __call__(
        self, rotary: Rotary, attend: Attend, rows: Tensor | None, hidden: Tensor, residual: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Takes and returns the states as one or two [rows, width] terms, whose sum is left to the next norm.

        With `rows`, the others are attended to but not computed further.
        """
        residual, normed = self._ops.add_norm(hidden, residual, self._before_attention)
        qkv = self._qkv(normed).unflatten(1, (-1, self.spec.head_dim))
        attended = attend(qkv, self.spec, rotary if self._rotates else None, self._head_norms).flatten(1)
        if rows is not None:  # an embedding's gradient is summed in a fixed order, and index_select's is not
            residual, attended = functional.embedding(rows, residual), functional.embedding(rows, attended)
        hidden = self._normed(self._out(attended), self._after_attention)
        residual, normed = self._ops.add_norm(hidden, residual, self._before_mlp)
        hidden = self._normed(self._down(self._gated(self._gate_up(normed))), self._after_mlp)
        return (hidden, residual) if self._edit is None else (self._edit(hidden + residual),)

    def _normed(self, hidden: Tensor, norm: Norm | None) -> Tensor:
        return hidden if norm is None else self._ops.add_norm(hidden, None, norm)[1]

    def _gated(self, gate_up: Tensor) -> Tensor:
        if self._activation_name in ("silu", GELU):
            return self._ops.gated(gate_up, self._activation_name == GELU)
        gate, up = gate_up.chunk(2, dim=1)
        return self._activation(gate) * up
