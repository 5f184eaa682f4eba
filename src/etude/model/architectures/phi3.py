"""Phi-3 and Phi-4, which store neighbouring projections as one, and may rotate only a part of each head."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from etude.model.architectures.base import Architecture, Heads, PrepareQkv, register_architecture
from etude.model.toolkit import PassState, Toolkit


@register_architecture("phi3")
class Phi3(Architecture):
    def mixer_linears(self, layer: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        return [layer.self_attn.qkv_proj], [layer.self_attn.o_proj]

    def mlp_linears(self, layer: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        return [layer.mlp.gate_up_proj], [layer.mlp.down_proj]

    def prepare_qkv(self, layer: Any, toolkit: Toolkit) -> PrepareQkv:
        spec = self.attention_spec(layer)

        def split(projected: Sequence[Tensor], state: PassState) -> Heads:
            counts = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
            query, key, value = projected[0].unflatten(1, (-1, spec.head_dim)).split(counts, dim=1)
            return Heads(self.rotating_part_first(query), self.rotating_part_first(key), value.flatten(1))

        return split
