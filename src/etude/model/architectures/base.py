"""Says which of a transformers layer's modules plays which part, so that no forward pass need know the family.

Every fast family's layer computes the following, where the parts in brackets are optional:

    hidden += [after_attention](o(attention([rotate]([head_norms](qkv(before_attention(hidden)))))))
    hidden += [after_mlp](down(activation(gate(x)) * up(x))),  with x = before_mlp(hidden)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from etude.kernels.inputs import NO_WINDOW, AttentionSpec, Norm


class Linears(NamedTuple):
    """Holds a layer's linear modules. Those in one list read the same input, so they can be multiplied as one."""

    qkv: list[nn.Module]
    out: list[nn.Module]
    gate_up: list[nn.Module]
    down: list[nn.Module]


class Norms(NamedTuple):
    """Holds the RMS norms around a layer's attention and MLP."""

    before_attention: Norm
    before_mlp: Norm
    after_attention: Norm | None = None
    after_mlp: Norm | None = None


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    rotates: bool
    linears: Linears
    norms: Norms
    head_norms: tuple[Norm, Norm] | None
    activation_name: str
    activation: Callable[[Tensor], Tensor]
    output_edit: Any
    """A module that a tuner has added to the layer to change each position's output, or None."""


class Architecture:
    """Describes a layer as Llama has it. A family overrides the methods where it differs.

    `layer` is always one decoder layer of the transformers model.
    """

    def __init__(self, config: Any) -> None:
        self.config = config

    def linears(self, layer: Any) -> Linears:
        attention, mlp = layer.self_attn, layer.mlp
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
        return Linears(qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj])

    def norm(self, module: Any) -> Norm:
        """Reads one of the family's RMS norm modules."""
        return Norm(module.weight, float(module.variance_epsilon))

    def norms(self, layer: Any) -> Norms:
        return Norms(self.norm(layer.input_layernorm), self.norm(layer.post_attention_layernorm))

    def head_norms(self, layer: Any) -> tuple[Norm, Norm] | None:
        """Returns the norms of each head's query and key, if the layer has them."""
        return None

    def window(self, layer: Any) -> int | None:
        """Returns the size of the layer's sliding window, if it has one."""
        return getattr(layer.self_attn, "sliding_window", getattr(self.config, "sliding_window", None))

    def rotates(self, layer: Any) -> bool:
        """Returns whether the layer applies the rotary embedding. It pairs element i with i + head_dim / 2."""
        return True

    def rotary_emb_args(self, index: int) -> tuple[str, ...]:
        """Returns what the model's `rotary_emb` takes for the layer at `index`, after the states and the positions."""
        return ()

    def activation_name(self) -> str:
        """Returns transformers' name for the MLP's activation."""
        return str(self.config.hidden_act)

    def describe(self, layer: Any) -> LayerSpec:
        """Gathers the answers above. They hold the present weights, so a sharded layer must be gathered first."""
        attention, config = layer.self_attn, self.config
        heads = (config.num_attention_heads, config.num_key_value_heads, attention.head_dim)
        return LayerSpec(
            attention=AttentionSpec(*heads, float(attention.scaling), self.window(layer) or NO_WINDOW),
            rotates=self.rotates(layer),
            linears=self.linears(layer),
            norms=self.norms(layer),
            head_norms=self.head_norms(layer),
            activation_name=self.activation_name(),
            activation=layer.mlp.act_fn,
            output_edit=getattr(layer, "output_edit", None),
        )


ARCHITECTURES: dict[str, type[Architecture]] = {}
"""Maps the `model_type` of a text config to its family."""

Family = TypeVar("Family", bound=type[Architecture])


def register_architecture(*model_types: str) -> Callable[[Family], Family]:
    def register(family: Family) -> Family:
        ARCHITECTURES.update(dict.fromkeys(model_types, family))
        return family

    return register
