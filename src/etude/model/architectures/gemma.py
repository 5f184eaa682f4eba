"""Gemma 2 and 3, which have norms after attention and the MLP too."""

from typing import Any

from etude.kernels.inputs import Norm
from etude.model.architectures.base import Architecture, Norms, register_architecture
from etude.model.architectures.qwen3 import Qwen3


@register_architecture("gemma2")
class Gemma2(Architecture):
    def norm(self, module: Any) -> Norm:
        return Norm(module.weight, float(module.eps), offset=1.0)

    def norms(self, layer: Any) -> Norms:
        return Norms(
            before_attention=self.norm(layer.input_layernorm),
            before_mlp=self.norm(layer.pre_feedforward_layernorm),
            after_attention=self.norm(layer.post_attention_layernorm),
            after_mlp=self.norm(layer.post_feedforward_layernorm),
        )

    def score_cap(self) -> float | None:
        cap: float | None = self.config.attn_logit_softcapping
        return cap

    def activation_name(self) -> str:
        return str(self.config.hidden_activation)


@register_architecture("gemma3_text")
class Gemma3(Gemma2, Qwen3):
    """Has Qwen3's head norms in place of a cap on its scores, and a rotary embedding for each type of layer."""

    def score_cap(self) -> None:
        return None

    def rotary_emb_args(self, index: int) -> tuple[str, ...]:
        return (self.config.layer_types[index],)
