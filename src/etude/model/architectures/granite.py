"""Granite, dense and mixture, which scales its embeddings, each layer's terms and its logits."""

from typing import Any

from etude.model.architectures.base import Architecture, register_architecture
from etude.model.mixture import MixtureParts


@register_architecture("granite")
class Granite(Architecture):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embedding_scale, self.branch_scale = config.embedding_multiplier, config.residual_multiplier
        self.logit_scale = 1 / config.logits_scaling


@register_architecture("granitemoe")
class GraniteMoe(Granite):
    def mixture(self, layer: Any) -> MixtureParts:
        return MixtureParts(layer.block_sparse_moe.router, layer.block_sparse_moe.experts)
