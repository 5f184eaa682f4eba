"""Gemma 3, which has norms after attention and the MLP too, and a rotary embedding for each type of layer."""

from typing import Any

from etude.kernels.inputs import Norm
from etude.model.architectures.base import Norms, register_architecture
from etude.model.architectures.qwen3 import Qwen3


@register_architecture("gemma3_text")
class Gemma3(Qwen3):
    def norm(self, module: Any) -> Norm:
        return Norm(module.weight, float(module.eps), offset=1.0)

    def norms(self, layer: Any) -> Norms:
        return Norms(
            before_attention=self.norm(layer.input_layernorm),
            before_mlp=self.norm(layer.pre_feedforward_layernorm),
            after_attention=self.norm(layer.post_attention_layernorm),
            after_mlp=self.norm(layer.post_feedforward_layernorm),
        )

    def rotary_emb_args(self, index: int) -> tuple[str, ...]:
        return (self.config.layer_types[index],)

    def activation_name(self) -> str:
        return str(self.config.hidden_activation)
