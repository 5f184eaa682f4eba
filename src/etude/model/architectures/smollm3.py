"""SmolLM3, in which some layers have no rotary embedding."""

from typing import Any

from etude.model.architectures.base import Architecture, register_architecture


@register_architecture("smollm3")
class SmolLm3(Architecture):
    def rotates(self, layer: Any) -> bool:
        return bool(layer.self_attn.use_rope)
