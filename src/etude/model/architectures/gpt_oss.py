"""gpt-oss, a mixture whose heads can attend to a sink. Its experts have biases, and a clamped gate of their own."""

from typing import Any

from torch import Tensor

from etude.model.architectures.base import Architecture, register_architecture
from etude.model.mixture import MixtureParts


@register_architecture("gpt_oss")
class GptOss(Architecture):
    def sinks(self, layer: Any) -> Tensor:
        sinks: Tensor = layer.self_attn.sinks
        return sinks

    def mixture(self, layer: Any) -> MixtureParts:
        return MixtureParts(layer.mlp.router, layer.mlp.experts)
