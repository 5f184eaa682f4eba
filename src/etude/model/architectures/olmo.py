"""OLMo 2, OLMo 3 and OLMoE, which norm the queries of all heads together, and likewise the keys."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from etude.model.architectures.base import Architecture, Heads, Norms, PrepareQkv, register_architecture
from etude.model.mixture import MixtureParts
from etude.model.toolkit import PassState, Toolkit


class _Olmo(Architecture):
    def prepare_qkv(self, layer: Any, toolkit: Toolkit) -> PrepareQkv:
        query_norm, key_norm = (
            toolkit.norm(self.norm(one)) for one in (layer.self_attn.q_norm, layer.self_attn.k_norm)
        )
        limit = getattr(self.config, "clip_qkv", None)

        def split(projected: Sequence[Tensor], state: PassState) -> Heads:
            heads = (query_norm(projected[0]), key_norm(projected[1]), projected[2])
            return Heads(*(one if limit is None else one.clamp(-limit, limit) for one in heads))

        return split


@register_architecture("olmoe")
class Olmoe(_Olmo):
    def mixture(self, layer: Any) -> MixtureParts:
        return MixtureParts(layer.mlp.gate, layer.mlp.experts, self.config.norm_topk_prob)


@register_architecture("olmo2")
class Olmo2(_Olmo):
    def norms(self, layer: Any) -> Norms:
        return Norms(None, None, self.norm(layer.post_attention_layernorm), self.norm(layer.post_feedforward_layernorm))


@register_architecture("olmo3")
class Olmo3(Olmo2):
    def rotary_emb_args(self, index: int) -> tuple[str, ...]:
        return (self.config.layer_types[index],)
