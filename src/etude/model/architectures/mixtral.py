"""Mixtral, which is Mistral with a mixture in every layer."""

from typing import Any

from etude.model.architectures.base import Architecture, register_architecture
from etude.model.mixture import MixtureParts


@register_architecture("mixtral")
class Mixtral(Architecture):
    def mixture(self, layer: Any) -> MixtureParts:
        return MixtureParts(layer.mlp.gate, layer.mlp.experts)
