"""Qwen3's mixtures, in which some layers may keep a plain MLP."""

from typing import Any

from etude.model.architectures.base import register_architecture
from etude.model.architectures.qwen3 import Qwen3
from etude.model.mixture import MixtureParts


@register_architecture("qwen3_moe")
class Qwen3Moe(Qwen3):
    def mixture(self, layer: Any) -> MixtureParts | None:
        mlp = layer.mlp
        return MixtureParts(mlp.gate, mlp.experts, self.config.norm_topk_prob) if hasattr(mlp, "experts") else None
