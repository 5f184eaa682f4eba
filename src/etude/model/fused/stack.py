"""What the trainer's and the sampler's forward passes have in common around their layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from torch import Tensor

from etude.kernels.checked import checked_ops
from etude.kernels.inputs import NO_WINDOW, Norm
from etude.kernels.ops import Ops
from etude.kernels.trials import ModelSizes
from etude.model.architectures import architecture_of
from etude.model.architectures.base import PerLayerEmbeddings
from etude.model.backend import Backend
from etude.model.decoder import scaled
from etude.model.fused.layer import GELU
from etude.model.inputs import Inputs, with_images
from etude.model.quantization import is_quantized
from etude.model.toolkit import Map, PassState, Toolkit

RunLayer: TypeAlias = Callable[..., tuple[Tensor, ...]]
"""Takes a layer's index, the rows wanted from it and the terms of its input, and returns the terms of its output."""


def ops_for(network: Any, backend: Backend) -> Ops:
    """Returns the operations that work on this device at this model's sizes. They are tried once in a process."""
    config, body, family = network.config.get_text_config(), network.get_decoder(), architecture_of(network)
    layers, routing = list(filter(family.attends, body.layers)), family.routing_layout(body)
    inner = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    each = [
        ModelSizes(
            width=config.hidden_size,
            inner=inner,
            vocabulary=network.get_output_embeddings().out_features,
            attention=spec,
            gelu=family.activation_name() == GELU,
            norms_heads=family.head_norms(layers[0]) is not None,
            cap=family.logit_cap(network),
            sinks=family.sinks(layers[0]) is not None,
            experts=routing.experts if routing else 0,
            delta_heads=family.delta_heads(),
            quantized=bool(routing) and is_quantized(network),
        )
        for spec in dict.fromkeys(replace(family.attention_spec(layer), window=NO_WINDOW) for layer in layers)
    ]
    tried = [vars(checked_ops(sizes, backend.dtype, backend.device)) for sizes in each]
    return Ops(**{name: op for name, op in tried[0].items() if all(ops[name] is op for ops in tried)})


@dataclass(frozen=True)
class Embedder:
    """Makes all that the layers read of the tokens."""

    embed: Map
    scale: float
    per_layer_embeddings: PerLayerEmbeddings | None

    @classmethod
    def of(cls, network: Any, toolkit: Toolkit) -> "Embedder":
        body, family = network.get_decoder(), architecture_of(network)
        return cls(
            toolkit.embedding(body.embed_tokens), family.embedding_scale, family.per_layer_embeddings(body, toolkit)
        )

    def __call__(self, tokens: Tensor, state: PassState) -> Tensor:
        embedded = scaled(self.embed(tokens), self.scale)
        if self.per_layer_embeddings:
            state.per_layer_embeddings = self.per_layer_embeddings(tokens, embedded)
        return embedded


def run_layers(embedded: Tensor, inputs: Inputs, run: RunLayer, count: int, rows: Tensor | None) -> Sequence[Tensor]:
    """Runs `count` layers over [rows, width] embeddings, and returns the terms of the last states of `rows`."""
    hidden, additions = with_images(embedded, inputs)
    terms: Sequence[Tensor] = [hidden]
    for index in range(count):
        wanted = rows if index == count - 1 else None
        terms = run(index, wanted, *terms)
        if index < len(additions):
            terms = [terms[0] + (additions[index] if wanted is None else additions[index][wanted]), *terms[1:]]
    return terms


def final_states(ops: Ops, terms: Sequence[Tensor], norm: Norm) -> Tensor:
    """Returns what the head reads: the norm of the terms' sum."""
    return ops.add_norm(terms[0], terms[1] if len(terms) > 1 else None, norm)[1]
