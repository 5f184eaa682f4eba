"""Qwen3, which norms each head's query and key."""

from typing import Any

from etude.kernels.inputs import Norm
from etude.model.architectures.base import Architecture, register_architecture


@register_architecture("qwen3", "qwen3_vl_text")
class Qwen3(Architecture):
    def head_norms(self, layer: Any) -> tuple[Norm, Norm]:
        return self.norm(layer.self_attn.q_norm), self.norm(layer.self_attn.k_norm)
