"""Says which of a transformers layer's modules plays which part, so that no forward pass need know the family.

Every fast family's layer computes the following, where the parts in brackets are optional:

    hidden += [after_attention](out(mix(qkv([before_attention](hidden)))))
    hidden += [after_mlp](mlp([before_mlp](hidden)))
    hidden = [finish](hidden)

`mix` is a recurrent layer, or attention([rotate]([head_norms](heads))). `mlp` is down(activation(gate(x)) * up(x)), or
a mixture of experts, in which that MLP is the shared expert if there is one.

There is no batch dimension. The tokens of all sequences lie end to end, so `hidden` is [tokens, hidden_size].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from etude.kernels.inputs import NO_WINDOW, AttentionSpec, Norm
from etude.model.experts import split_adapter
from etude.model.mixture import Mixture, MixtureParts
from etude.model.recurrent.base import RecurrentMixer
from etude.model.routing import RoutingLayout
from etude.model.toolkit import PassState, Toolkit


class Linears(NamedTuple):
    """Holds a layer's linear modules. Those in one list read the same input, so they can be multiplied as one."""

    qkv: list[nn.Module]
    """The input projections of the attention, or of the recurrent layer."""
    out: list[nn.Module]
    gate_up: list[nn.Module]
    """Empty, like `down`, in a mixture with no shared expert."""
    down: list[nn.Module]


class Norms(NamedTuple):
    """Holds the RMS norms around a layer's attention and MLP."""

    before_attention: Norm | None
    before_mlp: Norm | None
    after_attention: Norm | None = None
    after_mlp: Norm | None = None


class Heads(NamedTuple):
    """Holds attention's inputs, each [tokens, heads x head_dim], before the head norms and the rotation."""

    query: Tensor
    key: Tensor
    value: Tensor
    gate: Tensor | None = None
    """The attention's output is multiplied by the sigmoid of this."""


PrepareQkv: TypeAlias = Callable[[Sequence[Tensor], PassState], Heads]
Finish: TypeAlias = Callable[[Tensor, PassState], Tensor]
PerLayerEmbeddings: TypeAlias = Callable[[Tensor, Tensor], Sequence[Tensor]]


@dataclass(frozen=True)
class AttentionParts:
    spec: AttentionSpec
    rotates: bool
    head_norms: tuple[Norm, Norm] | None
    prepare_qkv: PrepareQkv | None
    sinks: Tensor | None


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionParts | None
    recurrent: RecurrentMixer | None
    linears: Linears
    norms: Norms
    activation_name: str
    activation: Callable[[Tensor], Tensor]
    mixture: Mixture | None
    branch_scale: float
    finish: Finish | None
    output_edit: Any
    """A module that a tuner has added to the layer to change each position's output, or None."""

    @property
    def needs_every_token(self) -> bool:
        """Whether tokens whose output is not wanted must still be computed after the attention."""
        return bool(self.mixture or self.finish)


class Architecture:
    """Describes a layer as Llama has it. A family overrides the methods where it differs.

    `layer` is always one decoder layer of the transformers model, and `index` is its place. `body` is the backbone
    that holds the layers, and `network` the whole transformers model, with its head.
    """

    embedding_scale = branch_scale = logit_scale = 1.0
    """The factors of the embeddings, of each term that a layer adds to the hidden states, and of the logits."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def why_not_fast(self) -> str | None:
        """Returns the setting of this config that the family's description does not cover, if there is one."""
        return None

    def attends(self, layer: Any) -> bool:
        return hasattr(layer, "self_attn")

    def mixer_linears(self, layer: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        attention = layer.self_attn
        return [attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]

    def mlp_linears(self, layer: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        return ([], []) if self.mixture(layer) else ([layer.mlp.gate_proj, layer.mlp.up_proj], [layer.mlp.down_proj])

    def norm(self, module: Any) -> Norm:
        """Reads one of the family's RMS norm modules."""
        return Norm(module.weight, float(module.variance_epsilon))

    def norms(self, layer: Any) -> Norms:
        return Norms(self.norm(layer.input_layernorm), self.norm(layer.post_attention_layernorm))

    def final_norm(self, body: Any) -> Norm:
        return self.norm(body.norm)

    def head_norms(self, layer: Any) -> tuple[Norm, Norm] | None:
        """Returns the norms of each head's query and key, if the layer has them."""
        return None

    def prepare_qkv(self, layer: Any, toolkit: Toolkit) -> PrepareQkv | None:
        """Returns a function from the projections' outputs to attention's inputs, or None if they are the same."""
        return None

    def sinks(self, layer: Any) -> Tensor | None:
        """Returns each head's score for attending to nothing, if the layer has that."""
        return None

    def score_cap(self) -> float | None:
        """Returns the soft cap on attention's scores, if the family has one."""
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

    def recurrent(self, index: int, layer: Any, toolkit: Toolkit) -> RecurrentMixer | None:
        """Returns what takes the place of attention, in a layer that has none."""
        return None

    def delta_heads(self) -> tuple[int, int, int, int] | None:
        """Returns the gated delta rule's key heads, value heads, key_dim and value_dim, if the family uses it."""
        return None

    def mixture(self, layer: Any) -> MixtureParts | None:
        return None

    def activation_name(self) -> str:
        """Returns transformers' name for the MLP's activation."""
        return str(self.config.hidden_act)

    def per_layer_embeddings(self, body: Any, toolkit: Toolkit) -> PerLayerEmbeddings | None:
        """Returns a function from the tokens and their embeddings to `PassState.per_layer_embeddings`, if any."""
        return None

    def finish(self, index: int, layer: Any, toolkit: Toolkit) -> Finish | None:
        """Returns what the layer does to its hidden states after the MLP, if anything."""
        return None

    def logit_cap(self, network: Any) -> float | None:
        return getattr(network.config, "final_logit_softcapping", None)

    def linears(self, layer: Any) -> Linears:
        return Linears(*self.mixer_linears(layer), *self.mlp_linears(layer))

    def attention_spec(self, layer: Any) -> AttentionSpec:
        attention, heads = layer.self_attn, self.config.num_attention_heads
        sizes = (heads, heads // attention.num_key_value_groups, attention.head_dim, float(attention.scaling))
        return AttentionSpec(*sizes, self.window(layer) or NO_WINDOW, self.score_cap())

    def routing_layout(self, body: Any) -> RoutingLayout | None:
        routers = [split_adapter(parts.router)[0] for parts in map(self.mixture, body.layers) if parts]
        return RoutingLayout(len(routers), routers[0].top_k, routers[0].num_experts) if routers else None

    def describe(self, index: int, layer: Any, toolkit: Toolkit) -> LayerSpec:
        """Gathers the answers above. They hold the present weights, so a sharded layer must be gathered first."""
        attention, mixture = None, self.mixture(layer)
        if self.attends(layer):
            sinks = self.sinks(layer)
            attention = AttentionParts(
                *(self.attention_spec(layer), self.rotates(layer), self.head_norms(layer)),
                *(self.prepare_qkv(layer, toolkit), None if sinks is None else toolkit.store(sinks.float())),
            )
        return LayerSpec(
            attention=attention,
            recurrent=None if attention else self.recurrent(index, layer, toolkit),
            linears=self.linears(layer),
            norms=self.norms(layer),
            activation_name=self.activation_name(),
            activation=ACT2FN[self.activation_name()],
            mixture=Mixture(index, mixture, toolkit) if mixture else None,
            branch_scale=self.branch_scale,
            finish=self.finish(index, layer, toolkit),
            output_edit=getattr(layer, "output_edit", None),
        )

    def rotating_part_first(self, heads: Tensor) -> Tensor:
        """Reorders [tokens, heads, head_dim] queries or keys of which only a share rotates, and flattens the heads.

        The pairs that rotate come to lie half a head apart, as if all did, and the rest are later rotated by 0.
        Queries and keys get the same order, so their products stay the same.
        """
        width = heads.shape[2]
        rotary_dim = int(width * self.config.rope_parameters.get("partial_rotary_factor", 1.0))
        if rotary_dim == width:
            return heads.flatten(1)
        first, second, *unrotated = heads.split([rotary_dim // 2] * 2 + [(width - rotary_dim) // 2] * 2, dim=2)
        return torch.cat([first, unrotated[0], second, unrotated[1]], dim=2).flatten(1)


ARCHITECTURES: dict[str, type[Architecture]] = {}
"""Maps the `model_type` of a text config to its family."""

Family = TypeVar("Family", bound=type[Architecture])


def register_architecture(*model_types: str) -> Callable[[Family], Family]:
    def register(family: Family) -> Family:
        ARCHITECTURES.update(dict.fromkeys(model_types, family))
        return family

    return register
