"""Gemma 4's dense models. Late layers may reuse earlier keys and values, and each layer may embed the tokens anew."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from etude.kernels.inputs import Norm
from etude.model.architectures.base import Finish, Heads, PerLayerEmbeddings, PrepareQkv, register_architecture
from etude.model.architectures.gemma import Gemma3
from etude.model.toolkit import PassState, Toolkit


@register_architecture("gemma4_text")
class Gemma4(Gemma3):
    def why_not_fast(self) -> str | None:
        return "it runs experts beside each MLP" if self.config.enable_moe_block else None

    def norm(self, module: Any) -> Norm:
        return Norm(module.weight, float(module.variance_epsilon))

    def mixer_linears(self, layer: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        projections = (getattr(layer.self_attn, name, None) for name in ("q_proj", "k_proj", "v_proj"))
        return [one for one in projections if one is not None], [layer.self_attn.o_proj]

    def head_norms(self, layer: Any) -> None:  # type: ignore[override]
        return None

    def prepare_qkv(self, layer: Any, toolkit: Toolkit) -> PrepareQkv:
        """A layer that reuses keys takes them before their rotation, which is the same for its type of layer."""
        attention = layer.self_attn
        norms = [self.norm(attention.q_norm)]
        if not attention.is_kv_shared_layer:
            norms += [self.norm(attention.k_norm), norms[0]._replace(gain=torch.ones_like(norms[0].gain))]
        normers = list(map(toolkit.norm, norms))

        def split(projected: Sequence[Tensor], state: PassState) -> Heads:
            with_values = [*projected, projected[-1]]  # a layer with no projection of values takes that of its keys
            query, *own = (
                norm(one.unflatten(1, (-1, attention.head_dim))).flatten(1)
                for norm, one in zip(normers, with_values, strict=False)
            )
            if attention.store_full_length_kv:
                state.shared_keys.setdefault(attention.layer_type, (own[0], own[1]))
            return Heads(query, *(own or state.shared_keys[attention.layer_type]))

        return split

    def per_layer_embeddings(self, body: Any, toolkit: Toolkit) -> PerLayerEmbeddings | None:
        if not (width := self.config.hidden_size_per_layer_input):
            return None
        embed, project = (
            toolkit.embedding(body.embed_tokens_per_layer),
            toolkit.linear([body.per_layer_model_projection]),
        )
        norm = toolkit.norm(self.norm(body.per_layer_projection_norm))

        def make(tokens: Tensor, embedded: Tensor) -> Sequence[Tensor]:
            projected = (project(embedded)[0] * body.per_layer_model_projection_scale).unflatten(1, (-1, width))
            return ((norm(projected) + embed(tokens).view_as(projected)) * float(body.per_layer_input_scale)).unbind(1)

        return make

    def finish(self, index: int, layer: Any, toolkit: Toolkit) -> Finish:
        scale = toolkit.store(layer.layer_scalar)
        if not self.config.hidden_size_per_layer_input:
            return lambda hidden, state: hidden * scale.to(hidden.dtype)
        gate, project = toolkit.linear([layer.per_layer_input_gate]), toolkit.linear([layer.per_layer_projection])
        norm = toolkit.norm(self.norm(layer.post_per_layer_input_norm))

        def finish(hidden: Tensor, state: PassState) -> Tensor:
            added = project(layer.act_fn(gate(hidden)[0]) * state.per_layer_embeddings[index])[0]
            return (hidden + norm(added)) * scale.to(hidden.dtype)

        return finish

    def logit_cap(self, network: Any) -> float | None:
        cap: float | None = self.config.final_logit_softcapping
        return cap
