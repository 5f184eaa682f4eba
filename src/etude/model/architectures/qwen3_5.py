"""Qwen3.5, dense and mixture. Most layers have a gated delta rule, and the others gate their attention's output."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from etude.kernels.inputs import Norm
from etude.model.architectures.base import Architecture, Heads, PrepareQkv, register_architecture
from etude.model.mixture import MixtureParts
from etude.model.recurrent.base import Recur, RecurrentMixer, StatefulOp
from etude.model.recurrent.convolution import Convolution
from etude.model.recurrent.delta_rule import DeltaRule
from etude.model.toolkit import PassState, Toolkit


class GatedDeltaNet:
    def __init__(self, index: int, module: Any, toolkit: Toolkit) -> None:
        self._shape = (module.num_v_heads, module.head_k_dim, module.head_v_dim)
        self.stateful: Sequence[StatefulOp] = [
            Convolution(index, module.conv1d, toolkit),
            DeltaRule(index, self._shape, toolkit.ops),
        ]
        self._widths, self._activation = [module.key_dim, module.key_dim, module.value_dim], ACT2FN[module.activation]
        self._rates, self._bias = toolkit.store(-module.A_log.float().exp()), toolkit.store(module.dt_bias)
        self._norm = toolkit.norm(Norm(module.norm.weight, float(module.norm.variance_epsilon)))

    def __call__(self, projected: Sequence[Tensor], recur: Recur) -> Tensor:
        (qkv, gate, strength, time_step), (_, key_dim, value_dim) = projected, self._shape
        parts = self._activation(recur(self.stateful[0], qkv)).split(self._widths, dim=1)
        heads = (part.unflatten(1, (-1, dim)) for part, dim in zip(parts, (key_dim, key_dim, value_dim), strict=True))
        log_decay = self._rates * functional.softplus(time_step.float() + self._bias)
        outputs = recur(self.stateful[1], *heads, log_decay, strength.sigmoid())
        return self._norm(outputs).flatten(1) * functional.silu(gate)


@register_architecture("qwen3_5_text")
class Qwen35(Architecture):
    def mixer_linears(self, layer: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        if self.attends(layer):
            return super().mixer_linears(layer)
        net = layer.linear_attn
        return [net.in_proj_qkv, net.in_proj_z, net.in_proj_b, net.in_proj_a], [net.out_proj]

    def norm(self, module: Any) -> Norm:
        return Norm(module.weight, float(module.eps), offset=1.0)

    def prepare_qkv(self, layer: Any, toolkit: Toolkit) -> PrepareQkv:
        attention, width = layer.self_attn, layer.self_attn.head_dim
        query_norm, key_norm = (toolkit.norm(self.norm(one)) for one in (attention.q_norm, attention.k_norm))

        def split(projected: Sequence[Tensor], state: PassState) -> Heads:
            query, gate = projected[0].unflatten(1, (-1, 2 * width)).chunk(2, dim=2)
            query, key = query_norm(query), key_norm(projected[1].unflatten(1, (-1, width)))
            return Heads(self.rotating_part_first(query), self.rotating_part_first(key), projected[2], gate.flatten(1))

        return split

    def recurrent(self, index: int, layer: Any, toolkit: Toolkit) -> RecurrentMixer:
        return GatedDeltaNet(index, layer.linear_attn, toolkit)

    def delta_heads(self) -> tuple[int, int, int, int]:
        config = self.config
        counts = (config.linear_num_key_heads, config.linear_num_value_heads)
        return (*counts, config.linear_key_head_dim, config.linear_value_head_dim)


@register_architecture("qwen3_5_moe_text")
class Qwen35Moe(Qwen35):
    def mlp_linears(self, layer: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        shared = layer.mlp.shared_expert
        return [shared.gate_proj, shared.up_proj], [shared.down_proj]

    def mixture(self, layer: Any) -> MixtureParts:
        return MixtureParts(layer.mlp.gate, layer.mlp.experts, shared_gate=layer.mlp.shared_expert_gate)
