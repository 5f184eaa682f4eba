"""One forward pass for the Llama-like families, shared by the trainer and the sampler.

It reads the layers of a transformers model, and leaves two things to its caller: how linear layers are run (as they
are, or merged and packed) and what attention looks at (a pack, or a cache). Hidden states are [rows, width].
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from etude.distributed.shards import Shards
from etude.kernels.cpu.rows import rms_norm, rotate, swiglu
from etude.kernels.inputs import NO_WINDOW, Norm
from etude.model.architectures import architecture_of
from etude.model.architectures.base import ARCHITECTURES, LayerSpec
from etude.model.inputs import Inputs, with_images
from etude.model.linear import apply_linears
from etude.model.vision.parts import FAST_VISION_FAMILIES

Projection: TypeAlias = Callable[..., Sequence[Tensor]]
"""Applies linear layers to `make(*sources)`. The backward pass may call `make` again instead of keeping its result."""
Projector: TypeAlias = Callable[[Sequence[nn.Module]], Projection]
"""Turns linear layers that read the same input into one function that gives all their outputs."""
Attend: TypeAlias = Callable[["Block", Tensor, Tensor, Tensor], Tensor]
Rotation: TypeAlias = tuple[Tensor, Tensor]


def why_config_is_not_fast(config: Any, *, images: bool = False) -> str | None:
    """Returns why a model with this config cannot take the fast path, or None if the config shows no reason."""
    text = config.get_text_config()
    if images and config.model_type not in FAST_VISION_FAMILIES:
        return f"with images, {config.model_type} is not one of the fast families"
    if text.model_type not in ARCHITECTURES:
        return f"{text.model_type} is not one of the fast families"
    if any(f"'{kind}'" in str(text.rope_parameters) for kind in ("dynamic", "longrope")):
        return "its rotary frequencies change with the length"
    if getattr(text, "use_bidirectional_attention", False):
        return "its attention is not causal"
    return None


def run_each(layers: Sequence[nn.Module]) -> Projection:
    return partial(apply_linears, layers)


class Block:
    def __init__(self, index: int, parts: LayerSpec, project: Projector) -> None:
        spec = parts.attention
        self.index, self.scale, self.rotates = index, spec.scale, parts.rotates
        self.window = None if spec.window == NO_WINDOW else spec.window
        self.head_dim, self.num_kv_heads = spec.head_dim, spec.num_kv_heads
        self._qkv, self._out, self._gate_up, self._down = map(project, parts.linears)
        self._gated = swiglu if parts.activation_name == "silu" else lambda gate, up: parts.activation(gate) * up
        self._before_attention, self._before_mlp, self._after_attention, self._after_mlp = map(_norm, parts.norms)
        self._query_norm, self._key_norm = map(_norm, parts.head_norms or (None, None))
        self._edit: Callable[[Tensor], Tensor] = (
            unchanged if parts.output_edit is None else parts.output_edit.prepared()
        )

    def __call__(self, hidden: Tensor, rotation: Rotation, attend: Attend, rows: Tensor | None) -> Tensor:
        query, key, value = (x.unflatten(-1, (-1, self.head_dim)) for x in self._qkv(self._before_attention, hidden))
        query, key = self._query_norm(query), self._key_norm(key)
        if self.rotates:
            query, key = rotate(query, *rotation), rotate(key, *rotation)
        attended = attend(self, query, key, value).flatten(1)
        if rows is not None:
            hidden, attended = hidden.index_select(0, rows), attended.index_select(0, rows)
        hidden = hidden + self._after_attention(self._out(unchanged, attended)[0])
        gate, up = self._gate_up(self._before_mlp, hidden)
        return self._edit(hidden + self._after_mlp(self._down(self._gated, gate, up)[0]))


class Decoder:
    def __init__(
        self, network: Any, dtype: torch.dtype, project: Projector = run_each, shards: Shards | None = None
    ) -> None:
        self._body, self._dtype, self._shards = network.get_decoder(), dtype, shards or Shards()
        family, layers = architecture_of(network), self._body.layers
        self._block: Callable[[int], Block] = lambda index: Block(index, family.describe(layers[index]), project)
        # A sharded block's weights can be read only in its turn.
        self.blocks = [] if self._shards.split else list(map(self._block, range(len(layers))))
        self._rotary_kinds = list(map(family.rotary_emb_args, range(len(layers))))
        self._final_norm, self.softcap = _norm(family.norm(self._body.norm)), soft_cap_of(network)

    def __call__(
        self, inputs: Inputs, attend: Attend, rows: Tensor | None = None, *, recompute: bool = False
    ) -> Tensor:
        """Returns the last states, as [rows, width]. With `rows`, the last layer only attends to the other rows."""
        hidden, additions = with_images(self._body.embed_tokens(inputs.tokens).to(self._dtype), inputs)
        if self._shards.split and torch.is_grad_enabled():
            hidden.requires_grad_()  # so that every rank's backward pass gathers every block, whatever its batch
        rotations = {kind: self._rotation(hidden, inputs.positions, kind) for kind in set(self._rotary_kinds)}
        for index, (layer, kind) in enumerate(zip(self._body.layers, self._rotary_kinds, strict=True)):
            wanted = rows if index == len(self._rotary_kinds) - 1 else None
            run = partial(self._run_block, index, rotations[kind], attend, wanted)
            hidden = self._shards.run(
                layer, partial(checkpoint, run, use_reentrant=False) if recompute else run, hidden
            )
            if index < len(additions):
                hidden = hidden + (additions[index] if wanted is None else additions[index][wanted])
        return self._final_norm(hidden)

    def _run_block(self, index: int, rotation: Rotation, attend: Attend, rows: Tensor | None, hidden: Tensor) -> Tensor:
        return (self.blocks[index] if self.blocks else self._block(index))(hidden, rotation, attend, rows)

    def _rotation(self, hidden: Tensor, positions: Tensor, arguments: tuple[str, ...]) -> Rotation:
        cos, sin = (table[0, :, None] for table in self._body.rotary_emb(hidden, positions.unsqueeze(-2), *arguments))
        first, second = sin.chunk(2, dim=-1)
        return cos.contiguous(), torch.cat([-first, second], dim=-1)


def soft_cap_of(network: Any) -> float | None:
    return getattr(network.config, "final_logit_softcapping", None)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def unchanged(hidden: Tensor) -> Tensor:
    return hidden


def _norm(norm: Norm | None) -> Callable[[Tensor], Tensor]:
    if norm is None:
        return unchanged
    gain = norm.gain.float() + norm.offset if norm.offset else norm.gain.float()
    return lambda hidden: rms_norm(hidden, gain, norm.eps)
