"""The weights that the sampler reads: adapters merged in, neighbours joined, and at addresses that never change."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from etude.kernels.lazy import LazyWeight
from etude.model.adapted import AdaptedLinear, joined_bias, plain_weights
from etude.model.architectures import architecture_of
from etude.model.fused.layer import FusedLayer, fused_toolkit
from etude.model.fused.projections import Projections
from etude.model.fused.stack import Embedder
from etude.model.linear import apply_linear
from etude.model.policy import Policy


class SamplerWeights:
    """A frozen weight that needs no merging is read where it lies. Any other has a buffer, which `load` overwrites.

    Without `merge`, only the adapters have buffers, and they are applied to the frozen weights.
    """

    def __init__(self, policy: Policy, *, merge: bool) -> None:
        self._policy, self._dtype, self._merge = policy, policy.backend.dtype, merge
        self._buffers: list[Tensor] = []
        self.load()

    def load(self) -> None:
        """Takes up the policy's present weights. Every call asks for the same buffers in the same order."""
        policy, network = self._policy, self._policy.network
        body, family = network.get_decoder(), architecture_of(network)
        self._order, self._changing = count(), {id(weight) for weight in policy.trainable().values()}
        policy.shards.gather()
        try:
            tools = fused_toolkit(policy.ops, self._project, self._embedding, self._store, self._store_experts)
            self.layers = [
                FusedLayer(family.describe(index, layer, tools), self._project, tools)
                for index, layer in enumerate(body.layers)
            ]
            final_norm = family.final_norm(body)
            self.final_norm = final_norm._replace(gain=self._store(final_norm.gain))
            self.head = self._joined([network.get_output_embeddings()])
            self.embed = Embedder.of(network, tools)
        finally:
            policy.shards.release()

    def _stays(self, weight: Tensor) -> bool:
        return isinstance(weight, nn.Parameter) and id(weight) not in self._changing and not self._policy.shards.split

    def _buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if (index := next(self._order)) == len(self._buffers):
            self._buffers.append(torch.empty(shape, dtype=dtype, device=self._policy.backend.device))
        return self._buffers[index]

    def _store(self, weight: Tensor) -> Tensor:
        return weight.detach() if self._stays(weight) else self._buffer(weight.shape, weight.dtype).copy_(weight)

    def _store_experts(self, stack: Tensor) -> Tensor:
        return stack.detach() if self._stays(stack) else self._buffer(stack.shape, self._dtype).copy_(stack)

    def _joined(self, layers: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        """Returns one [outputs, inputs] weight for all the layers, and their bias."""
        first = layers[0]
        is_plain = not (isinstance(first, AdaptedLinear) or isinstance(first.weight, LazyWeight))
        if len(layers) == 1 and is_plain and self._stays(first.weight):
            weight, parts = first.weight.detach(), [(first.weight, first.bias)]
        else:
            widths, parts = [layer.out_features for layer in layers], []
            weight = self._buffer((sum(widths), first.in_features), self._dtype)
            for layer, rows in zip(layers, weight.split(widths), strict=True):
                merged, own_bias = plain_weights(layer)
                parts.append((rows.copy_(merged), own_bias))
        bias = joined_bias(parts, self._dtype)
        return weight, None if bias is None else self._store(bias)

    def _project(self, layers: Sequence[Any]) -> Callable[[Tensor], Tensor]:
        if self._merge or not self._policy.can_lend(layers):
            weight, bias = self._joined(layers)
            return partial(functional.linear, weight=weight, bias=bias)
        if all(layer.low_rank() for layer in layers if isinstance(layer, AdaptedLinear)):
            return Projections([layers], self._dtype, self._store)(layers)
        each = [
            layer.unmerged(self._store) if isinstance(layer, AdaptedLinear) else partial(apply_linear, layer)
            for layer in layers
        ]
        return lambda inputs: torch.cat([layer(inputs) for layer in each], dim=1)

    def _embedding(self, module: Any) -> Callable[[Tensor], Tensor]:
        head = self._policy.network.get_output_embeddings()
        if all(map(self._stays, module.parameters())):
            frozen: Callable[[Tensor], Tensor] = module
            return frozen
        if type(module) is nn.Embedding and type(head) is nn.Linear and module.weight is head.weight:
            return partial(functional.embedding, weight=self.head[0])
        table = self._buffer(module.weight.shape, self._dtype)
        for tokens in torch.arange(len(table), device=table.device).split(1 << 15):
            table.index_copy_(0, tokens, module(tokens).to(self._dtype))  # with its scale or adapter, if it has one
        return partial(functional.embedding, weight=table)
