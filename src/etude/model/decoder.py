"""One forward pass for all the fast families, shared by the trainer and the sampler.

It reads the layers of a transformers model, and leaves two things to its caller: how linear layers are run (as they
are, or merged and packed) and what attention and recurrent layers look at (a pack, or a cache). Hidden states are
[rows, width].
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from etude.distributed.shards import Shards
from etude.kernels.cpu.ops import CPU_OPS
from etude.kernels.cpu.rows import rms_norm, rotate, swiglu
from etude.kernels.inputs import AttentionSpec, Norm
from etude.model.architectures import architecture_of
from etude.model.architectures.base import ARCHITECTURES, AttentionParts, Heads, LayerSpec
from etude.model.inputs import Inputs, with_images
from etude.model.linear import apply_linears
from etude.model.recompute import KEEP_ALL, Recompute, in_chunks
from etude.model.rotary import RotaryKind, longest_with_fixed_frequencies, rotary_kinds, rotary_of
from etude.model.toolkit import Map, PassState, Toolkit, unchanged
from etude.model.vision.parts import FAST_VISION_FAMILIES

Projection: TypeAlias = Callable[..., Sequence[Tensor]]
"""Applies linear layers to `make(*sources)`. The backward pass may call `make` again instead of keeping its result."""
Projector: TypeAlias = Callable[[Sequence[nn.Module]], Projection]
"""Turns linear layers that read the same input into one function that gives all their outputs."""
Attend: TypeAlias = Callable[["AttentionLayer", Tensor, Tensor, Tensor], Tensor]
Rotation: TypeAlias = tuple[Tensor, Tensor]

RECURRENT_LAYER_TYPES = {"conv", "linear_attention"}


def why_config_is_not_fast(config: Any, *, images: bool = False, longest: int | None = None) -> str | None:
    """Returns why a model with this config cannot take the fast path, or None if the config shows no reason.

    `longest` is the most tokens that a sequence can have, if there is such a limit.
    """
    text = config.get_text_config()
    if images and config.model_type not in FAST_VISION_FAMILIES:
        return f"with images, {config.model_type} is not one of the fast families"
    if text.model_type not in ARCHITECTURES:
        return f"{text.model_type} is not one of the fast families"
    if (limit := longest_with_fixed_frequencies(config)) is not None and (longest is None or longest > limit):
        past = f" past {limit} tokens, which this run's limits allow" if limit else ""
        return f"its rotary frequencies change with the length{past}"
    if getattr(text, "use_bidirectional_attention", False) in (True, "all"):
        return "its attention is not causal"
    if set(getattr(text, "layer_types", None) or [""]) <= RECURRENT_LAYER_TYPES:
        return "it has no attention layer"
    return ARCHITECTURES[text.model_type](text).why_not_fast()


def run_each(layers: Sequence[nn.Module]) -> Projection:
    return partial(apply_linears, layers)


class AttentionLayer(NamedTuple):
    """Holds what a pack or a cache must know of a layer to attend for it."""

    number: int
    """Its place among the layers that attend."""
    spec: AttentionSpec
    sinks: Tensor | None


class _Attention:
    def __init__(self, number: int, parts: AttentionParts) -> None:
        self.layer, self._parts = AttentionLayer(number, parts.spec, parts.sinks), parts
        self._query_norm, self._key_norm = map(_norm, parts.head_norms or (None, None))

    def __call__(self, projected: Sequence[Tensor], rotation: Rotation, attend: Attend, state: PassState) -> Tensor:
        parts = self._parts
        heads = parts.prepare_qkv(projected, state) if parts.prepare_qkv else Heads(*projected)
        query, key, value = (one.unflatten(-1, (-1, parts.spec.head_dim)) for one in heads[:3])
        query, key = self._query_norm(query), self._key_norm(key)
        if parts.rotates:
            query, key = rotate(query, *rotation), rotate(key, *rotation)
        attended = attend(self.layer, query, key, value).flatten(1)
        return attended if heads.gate is None else attended * heads.gate.sigmoid()


class Block:
    def __init__(self, number: int, parts: LayerSpec, project: Projector) -> None:
        """`number` is how many of the layers before this one attend."""
        self.parts, self.attention = parts, parts.attention and _Attention(number, parts.attention)
        self._qkv, self._out = map(project, parts.linears[:2])
        self._mlp = list(map(project, parts.linears[2:])) if parts.linears.down else None
        self._gated = swiglu if parts.activation_name == "silu" else lambda gate, up: parts.activation(gate) * up
        self._before_attention, self._before_mlp, self._after_attention, self._after_mlp = map(_norm, parts.norms)
        self._edit: Map = unchanged if parts.output_edit is None else parts.output_edit.prepared()

    def __call__(self, hidden: Tensor, rotation: Any, attend: Attend, rows: Tensor | None, state: PassState) -> Tensor:
        parts, projected = self.parts, self._qkv(self._before_attention, hidden)
        if self.attention:
            mixed = self.attention(projected, rotation, attend, state)
        else:
            assert parts.recurrent is not None
            mixed = parts.recurrent(projected, state.recur)
        if rows is not None and not parts.needs_every_token:
            hidden, mixed, rows = hidden.index_select(0, rows), mixed.index_select(0, rows), None
        hidden = hidden.add(self._after_attention(self._out(unchanged, mixed)[0]), alpha=parts.branch_scale)
        hidden = hidden.add(self._after_mlp(self._feed_forward(hidden, state)), alpha=parts.branch_scale)
        if parts.finish:
            hidden = parts.finish(hidden, state)
        return self._edit(hidden if rows is None else hidden.index_select(0, rows))

    def _feed_forward(self, hidden: Tensor, state: PassState) -> Tensor:
        dense = in_chunks(self._dense_mlp, hidden, state.mlp_tokens) if self._mlp else None
        if self.parts.mixture:
            return self.parts.mixture(self._before_mlp(hidden), state.routing, dense)
        assert dense is not None
        return dense

    def _dense_mlp(self, hidden: Tensor) -> Tensor:
        assert self._mlp is not None
        gate_up = self._mlp[0](self._before_mlp, hidden)
        return self._mlp[1](self._gated, *(gate_up if len(gate_up) == 2 else gate_up[0].chunk(2, dim=1)))[0]


class Decoder:
    def __init__(
        self,
        network: Any,
        dtype: torch.dtype,
        project: Projector = run_each,
        shards: Shards | None = None,
        store_experts: Map = unchanged,
    ) -> None:
        self._network, self._body, self._shards = network, network.get_decoder(), shards or Shards()
        self.family, layers = architecture_of(network), self._body.layers
        family, numbers = self.family, list(accumulate(map(self.family.attends, layers), initial=0))
        toolkit = Toolkit(
            CPU_OPS,
            linear=lambda group: partial(project(group), unchanged),
            norm=_norm,
            embedding=lambda module: lambda tokens: module(tokens).to(dtype),
            store_experts=store_experts,
        )
        self._block: Callable[[int], Block] = lambda at: Block(
            numbers[at], family.describe(at, layers[at], toolkit), project
        )
        # A sharded block's weights can be read only in its turn.
        self.blocks = [] if self._shards.split else list(map(self._block, range(len(layers))))
        self._embed, self._per_layer_embeddings = (
            toolkit.embedding(self._body.embed_tokens),
            family.per_layer_embeddings(self._body, toolkit),
        )
        self._rotary_kinds, self._final_norm = rotary_kinds(network), _norm(family.final_norm(self._body))

    def __call__(
        self, inputs: Inputs, attend: Attend, rows: Tensor | None, state: PassState, *, recompute: Recompute = KEEP_ALL
    ) -> Tensor:
        """Returns the last states of `rows`, or of every row, as [rows, width]."""
        hidden, additions = with_images(scaled(self._embed(inputs.tokens), self.family.embedding_scale), inputs)
        if self._shards.split and torch.is_grad_enabled():
            hidden.requires_grad_()  # so that every rank's backward pass gathers every block, whatever its batch
        if self._per_layer_embeddings:
            state.per_layer_embeddings = self._per_layer_embeddings(inputs.tokens, hidden)
        rotations = {kind: kind and self._rotation(kind, inputs, hidden.dtype) for kind in set(self._rotary_kinds)}
        for index, (layer, kind) in enumerate(zip(self._body.layers, self._rotary_kinds, strict=True)):
            wanted = rows if index == len(self._rotary_kinds) - 1 else None
            run = partial(self._run_block, index, (rotations[kind], attend, wanted, state))
            hidden = self._shards.run(layer, recompute(run), hidden)
            if index < len(additions):
                hidden = hidden + (additions[index] if wanted is None else additions[index][wanted])
        return self._final_norm(hidden)

    def _run_block(self, index: int, given: tuple[Any, Attend, Tensor | None, PassState], hidden: Tensor) -> Tensor:
        return (self.blocks[index] if self.blocks else self._block(index))(hidden, *given)

    def _rotation(self, kind: RotaryKind, inputs: Inputs, dtype: torch.dtype) -> Rotation:
        cos, sin = (table[:, None].to(dtype) for table in rotary_of(self._network, kind, inputs.positions))
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def scaled(states: Tensor, factor: float) -> Tensor:
    return states if factor == 1 else states * factor


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _norm(norm: Norm | None) -> Map:
    if norm is None:
        return unchanged
    gain = norm.gain.float() + norm.offset if norm.offset else norm.gain.float()
    return lambda hidden: rms_norm(hidden, gain, norm.eps)
