"""What the trainer's and the sampler's forward passes have in common around their layers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from etude.kernels.checked import checked_ops
from etude.kernels.inputs import Norm, Rotary
from etude.kernels.ops import Ops
from etude.kernels.trials import ModelSizes
from etude.model.architectures import architecture_of
from etude.model.backend import Backend
from etude.model.decoder import soft_cap_of
from etude.model.fused.layer import GELU
from etude.model.inputs import Inputs, with_images

RunLayer: TypeAlias = Callable[..., tuple[Tensor, ...]]
"""Takes a layer's index, the rows wanted from it and the terms of its input, and returns the terms of its output."""


def ops_for(network: Any, backend: Backend) -> Ops:
    """Returns the operations that work on this device at this model's sizes. They are tried once in a process."""
    config = network.config.get_text_config()
    parts = architecture_of(network).describe(network.get_decoder().layers[0])
    sizes = ModelSizes(
        width=config.hidden_size,
        inner=config.intermediate_size,
        vocabulary=network.get_output_embeddings().out_features,
        attention=parts.attention,
        gelu=parts.activation_name == GELU,
        norms_heads=parts.head_norms is not None,
        cap=soft_cap_of(network),
    )
    return checked_ops(sizes, backend.dtype, backend.device)


def rotary_of_each_layer(network: Any, positions: Tensor) -> list[Rotary]:
    """Uses the model's own rotary embedding. `positions` is [rows], or [axes, rows]."""
    body, like = network.get_decoder(), positions.new_empty(0, dtype=torch.float32)
    kinds, made = list(map(architecture_of(network).rotary_emb_args, range(len(body.layers)))), {}
    for kind in dict.fromkeys(kinds):
        tables = body.rotary_emb(like, positions.unsqueeze(-2), *kind)
        made[kind] = Rotary(*(table[0].chunk(2, dim=1)[0].contiguous() for table in tables))
    return [made[kind] for kind in kinds]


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
