"""A mixture of experts in place of a layer's MLP: a router, the experts that it chooses, and maybe a shared one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from etude.model.experts import Experts, split_adapter
from etude.model.routing import Routing
from etude.model.toolkit import Toolkit


class MixtureParts(NamedTuple):
    router: Any
    experts: Any
    normalises: bool = True
    """Whether the chosen experts' weights are scaled to sum to 1. Otherwise they are shares among all the experts."""
    shared_gate: Any = None
    """A linear layer with one output, whose sigmoid scales the shared expert. With None, it is added whole."""


class Mixture:
    def __init__(self, index: int, parts: MixtureParts, toolkit: Toolkit) -> None:
        router, adapters = split_adapter(parts.router)
        weight, bias = router.weight.float(), getattr(router, "bias", None)
        if update := adapters.get("weight"):
            weight = torch.addmm(weight, update.up[0], update.down[0], alpha=update.multiplier)
        self._router = toolkit.store(weight), None if bias is None else toolkit.store(bias.float())
        self._index, self._top_k, self._normalises = index, router.top_k, parts.normalises
        self._experts = Experts(parts.experts, toolkit.ops, toolkit.store, toolkit.store_experts)
        self._shared_gate = None if parts.shared_gate is None else toolkit.linear([parts.shared_gate])

    def __call__(self, hidden: Tensor, routing: Routing, shared: Tensor | None) -> Tensor:
        """Takes the normed [tokens, width] states, and the output of the shared expert if there is one.

        The router's logits are float32, since bfloat16 would tie many of them.
        """
        logits = functional.linear(hidden.float(), *self._router)
        chosen = routing.choose(self._index, logits, self._top_k)
        weights = logits.gather(1, chosen).softmax(1) if self._normalises else logits.softmax(1).gather(1, chosen)
        outputs = self._experts(hidden, chosen, weights)
        if shared is None:
            return outputs
        if self._shared_gate is None:
            return outputs + shared
        return torch.addcmul(outputs, shared, self._shared_gate(hidden)[0].sigmoid())
