"""LFM2, most of whose layers have a gated short convolution in place of attention."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from etude.kernels.inputs import Norm
from etude.model.architectures.base import Architecture, Norms, register_architecture
from etude.model.recurrent.base import Recur, RecurrentMixer, StatefulOp
from etude.model.recurrent.convolution import Convolution
from etude.model.toolkit import Toolkit


class ShortConvolution:
    def __init__(self, index: int, module: Any, toolkit: Toolkit) -> None:
        self.stateful: Sequence[StatefulOp] = [Convolution(index, module.conv, toolkit)]

    def __call__(self, projected: Sequence[Tensor], recur: Recur) -> Tensor:
        input_gate, output_gate, inputs = projected[0].chunk(3, dim=1)
        return output_gate * recur(self.stateful[0], input_gate * inputs)


@register_architecture("lfm2")
class Lfm2(Architecture):
    def mixer_linears(self, layer: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        if not self.attends(layer):
            return [layer.conv.in_proj], [layer.conv.out_proj]
        attention = layer.self_attn
        return [attention.q_proj, attention.k_proj, attention.v_proj], [attention.out_proj]

    def mlp_linears(self, layer: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        return [layer.feed_forward.w1, layer.feed_forward.w3], [layer.feed_forward.w2]

    def norms(self, layer: Any) -> Norms:
        return Norms(self.norm(layer.operator_norm), self.norm(layer.ffn_norm))

    def final_norm(self, body: Any) -> Norm:
        return self.norm(body.embedding_norm)

    def head_norms(self, layer: Any) -> tuple[Norm, Norm]:
        return self.norm(layer.self_attn.q_layernorm), self.norm(layer.self_attn.k_layernorm)

    def recurrent(self, index: int, layer: Any, toolkit: Toolkit) -> RecurrentMixer:
        return ShortConvolution(index, layer.conv, toolkit)

    def activation_name(self) -> str:
        return "silu"
