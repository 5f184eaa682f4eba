"""Says which of a transformers layer's modules plays which part, so that no forward pass need know the family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from etude.kernels.inputs import NO_WINDOW, AttentionSpec, Norm


@dataclass(frozen=True)
class LayerParts:
    attention: AttentionSpec
    rotates: bool
    linears: tuple[list[nn.Module], ...]
    """Four lists of linear layers that read the same input: q, k and v; o; gate and up; down."""
    before_attention: Norm
    head_norms: tuple[Norm, Norm] | None
    """The norms of each head's query and key."""
    after_attention: Norm | None
    before_mlp: Norm
    after_mlp: Norm | None
    activation_name: str
    activation: Callable[[Tensor], Tensor]
    edit: Any
    """A module that a tuner has hung on the layer to change each position's output, or None."""


def linears_of(layer: Any) -> tuple[list[nn.Module], ...]:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]


def parts_of_layer(layer: Any, config: Any) -> LayerParts:
    """The norms hold the layer's present weights, so a sharded layer must be described while it is gathered."""
    attention, gemma = layer.self_attn, _is_gemma(config)
    window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None)) or NO_WINDOW
    heads = (config.num_attention_heads, config.num_key_value_heads, attention.head_dim)
    norms_heads = getattr(attention, "q_norm", None) is not None
    return LayerParts(
        attention=AttentionSpec(*heads, float(attention.scaling), window),
        rotates=bool(getattr(attention, "use_rope", True)),
        linears=linears_of(layer),
        before_attention=norm_of(layer.input_layernorm, config),
        head_norms=(norm_of(attention.q_norm, config), norm_of(attention.k_norm, config)) if norms_heads else None,
        after_attention=norm_of(layer.post_attention_layernorm, config) if gemma else None,
        before_mlp=norm_of(layer.pre_feedforward_layernorm if gemma else layer.post_attention_layernorm, config),
        after_mlp=norm_of(layer.post_feedforward_layernorm, config) if gemma else None,
        activation_name=config.hidden_activation if gemma else config.hidden_act,
        activation=layer.mlp.act_fn,
        edit=getattr(layer, "output_edit", None),
    )


def norm_of(module: Any, config: Any) -> Norm:
    if _is_gemma(config):
        return Norm(module.weight, float(module.eps), 1.0)
    return Norm(module.weight, float(module.variance_epsilon))


def rotary_kinds(config: Any, num_layers: int) -> list[tuple[str, ...]]:
    """Returns what each layer's rotary embedding takes beside the positions. Gemma has one for each type of layer."""
    return [(config.layer_types[index],) if _is_gemma(config) else () for index in range(num_layers)]


def _is_gemma(config: Any) -> bool:
    return bool(config.model_type == "gemma3_text")
