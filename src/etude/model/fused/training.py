"""The trainer's forward pass over a pack on a GPU. It never waits for the device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from etude.distributed.shards import Shards
from etude.kernels.inputs import AttentionSpec, Norm, Rotary, Run, Runs
from etude.kernels.ops import Ops
from etude.model.architectures import architecture_of
from etude.model.fused.layer import FusedLayer, fused_toolkit
from etude.model.fused.projections import Projections
from etude.model.fused.stack import Embedder, final_states, run_layers
from etude.model.inputs import Inputs
from etude.model.packing import Pack
from etude.model.recompute import Recompute
from etude.model.rotary import rotary_of_each_layer
from etude.model.toolkit import PassState


def packed_states(
    network: Any,
    pack: Pack,
    inputs: Inputs,
    state: PassState,
    ops: Ops,
    dtype: torch.dtype,
    shards: Shards,
    *,
    recompute: Recompute,
) -> Tensor:
    """Returns the state that predicts each of the pack's actions, as [actions, width]."""
    body, family = network.get_decoder(), architecture_of(network)
    runs, rotaries = _runs_of(pack), rotary_of_each_layer(network, inputs.positions)
    project = Projections([group for layer in body.layers for group in family.linears(layer) if group], dtype)
    tools = fused_toolkit(ops, project, lambda module: lambda tokens: module(tokens).to(dtype))

    def attend(
        qkv: Tensor, spec: AttentionSpec, rotary: Rotary | None, norms: tuple[Norm, Norm] | None, sinks: Tensor | None
    ) -> Tensor:
        return ops.attend_packed(ops.rotate(qkv, spec, rotary, norms), spec, runs, sinks)

    def run_whole(index: int, rows: Tensor | None, *terms: Tensor) -> tuple[Tensor, ...]:
        layer = FusedLayer(family.describe(index, body.layers[index], tools), project, tools)
        return layer(rotaries[index], attend, state, rows, *terms)

    def run(index: int, rows: Tensor | None, *terms: Tensor) -> tuple[Tensor, ...]:
        if recompute.offload and len(terms) > 1:  # one tensor goes to main memory, not two
            terms = (terms[0] + terms[1],)
        return shards.run(body.layers[index], recompute(partial(run_whole, index, rows)), *terms)

    embedded = Embedder.of(network, tools)(inputs.tokens, state)
    if shards.split and torch.is_grad_enabled():
        embedded.requires_grad_()  # so that every rank's backward pass gathers every layer, whatever its batch
    terms = run_layers(embedded, inputs, run, len(body.layers), pack.predictors)
    return final_states(ops, terms, family.final_norm(body))


def _runs_of(pack: Pack) -> Runs:
    runs = []
    for tree in pack.trees:
        prefix, end = tree.prefix, (tree.branches or (tree.prefix,))[-1].stop
        runs.append(Run(prefix.start, len(prefix), prefix.start, seen_until=end))
        runs += [
            Run(branch.start, len(branch), branch.start, prefix.start, len(prefix), 0, branch.stop)
            for branch in tree.branches
        ]
    return Runs(runs, pack.actions.device)
