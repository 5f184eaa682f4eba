"""A mixture's load on its experts during an update, and the routers' loss for an uneven one.

The loss is transformers': `router_aux_loss_coef` x experts x sum(f x P) over the experts, where f is how often a token
chooses an expert and P is its mean probability, both over all layers. Here both are taken over the whole update, so
no micro-batch size changes the gradient. f has no gradient, and is counted in a forward pass beforehand.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from etude.distributed.ranks import Ranks
from etude.model.experts import routers_of
from etude.model.policy import Policy
from etude.model.routing import UNRECORDED, Routing
from etude.types import Metrics


class ExpertBalance:
    def __init__(self, policy: Policy, ranks: Ranks) -> None:
        self._policy, self._ranks, self._routers = policy, ranks, routers_of(policy.network)
        self._coefficient = getattr(policy.network.config.get_text_config(), "router_aux_loss_coef", None) or 0.0
        self._prices: Tensor | None = None
        """The loss for each unit of probability that a router gives to each expert at one token: [experts]."""
        self._metrics: Metrics = {}
        self._losses: list[Tensor] = []
        self._counts: list[Tensor] = []
        self._sums: list[Tensor] = []

    @property
    def has_loss(self) -> bool:
        """Whether the config asks for a balance loss, and some router trains in this step."""
        weights = (weight for router in self._routers for weight in router.parameters())
        return bool(self._coefficient) and any(weight.requires_grad for weight in weights)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Watches the policy's passes, and prices the experts by their load for the next passes that are watched."""
        self._prices = None
        with self._watching():
            yield
        if totals := self._totals():
            load, tokens = totals[0].sum(0), totals[1][0]
            self._prices = (self._coefficient * len(load) * load / tokens**2).to(self._policy.backend.device)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Watches an update's passes for their metrics, and for their shares of the loss if `counting` came first."""
        if self._prices is None and self._policy.routing_layout is None:
            yield
            return
        with self._watching():
            yield
        priced, self._prices = self._prices is not None, None
        if totals := self._totals():
            counts, (_, replayed, rerouted, loss) = totals[0], totals[1].tolist()
            self._metrics = {
                "experts/max_load": (counts.amax(1) / counts.mean(1)).mean().item(),
                "experts/unused": (counts == 0).float().mean().item(),
                **({"experts/rerouted": rerouted / replayed} if replayed else {}),
                **({"experts/balance_loss": loss} if priced else {}),
            }

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """Leaves a pass out of the counts and the loss."""
        before = len(self._sums)
        yield
        del self._counts[before:], self._sums[before:], self._losses[:]

    def forget(self) -> None:
        """Drops what has been watched, since those passes will be made again."""
        self._losses, self._counts, self._sums = [], [], []

    def take_losses(self) -> list[Tensor]:
        """Returns the shares of the loss from the passes since the last call."""
        losses, self._losses = self._losses, []
        return losses

    def take_metrics(self) -> Metrics:
        """Returns the metrics of the step's last update."""
        metrics, self._metrics = self._metrics, {}
        return metrics

    @contextmanager
    def _watching(self) -> Iterator[None]:
        self.forget()
        self._policy.on_routing = self._note
        try:
            yield
        finally:
            self._policy.on_routing = None

    def _note(self, routing: Routing) -> None:
        uses, counts = routing.uses, []
        assert uses is not None
        replayed = rerouted = loss = uses.new_zeros(())
        for layer, (logits, own, used) in enumerate(routing.choices.values()):
            taken = logits.new_zeros(logits.shape).scatter_(1, used, 1.0)
            counts.append(uses @ taken)
            if routing.replayed is not None:
                replayed = replayed + uses @ (routing.replayed[:, layer, 0] != UNRECORDED).float()
                rerouted = rerouted + uses @ (1 - taken.gather(1, own).amin(1))
            if self._prices is not None:
                loss = loss + uses @ logits.softmax(1) @ self._prices
        self._losses += [loss] * loss.requires_grad
        self._counts.append(torch.stack(counts))
        self._sums.append(torch.stack([uses.sum() * len(counts), replayed, rerouted, loss.detach()]))

    def _totals(self) -> list[Tensor]:
        """Returns all ranks' [layers, experts] counts, and the sums that `_note` keeps beside them."""
        own = [torch.stack(parts).sum(0).cpu() for parts in (self._counts, self._sums) if parts]
        self.forget()
        every = filter(None, self._ranks.gather(lambda: own))
        return [torch.stack(parts).sum(0) for parts in zip(*every, strict=True)]
