"""LoRA-GA: the factors start along the full gradient's main directions, so the first update is like full tuning's."""

import random
from bisect import bisect_left
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from etude.config.tuner import LoraGaConfig
from etude.errors import RunError
from etude.system.seeds import derive_seed
from etude.tuners.base import PendingUpdate
from etude.tuners.lora import LoraLinear, LowRankTuner, OffsetLoraLinear, signed_svd
from etude.types import Trajectory


class LoraGa(LowRankTuner):
    """Chooses the starting factors from the first batch with a gradient. Until then, both factors are 0."""

    config: LoraGaConfig

    def adapt(self, name: str, base: Any, generator: torch.Generator) -> LoraLinear:
        return self.offset_layer(name, base, 2 * self.config.rank)

    def before_gradient(self, update: PendingUpdate) -> None:
        if self.started or not (groups := self._instructive_groups(update)):
            return
        layers, size = self.offset_layers(), self.config.batch_size
        for layer in layers.values():
            layer.base.weight.requires_grad_(True)
        gradients: dict[str, Tensor] = {}
        try:
            for start in range(0, min(len(groups), size * self.config.iters), size):
                part = groups[start : start + size]
                output_grads = torch.cat([grads for group in part for _, grads in group])
                update.backward([[trajectory for trajectory, _ in group] for group in part], output_grads)
                for name, layer in layers.items():
                    if (grad := layer.base.weight.grad) is not None:  # an expert may have had no token
                        grad, layer.base.weight.grad = (grad.T if layer.transposed else grad).cpu(), None
                        gradients[name] = gradients[name].add_(grad) if name in gradients else grad
                self.network.zero_grad()
        finally:
            for layer in layers.values():
                layer.base.weight.requires_grad_(False)
        # A reward model's head starts at 0, so no gradient reaches these layers until it has been updated.
        if any(map(torch.any, gradients.values())) and all(one.isfinite().all() for one in gradients.values()):
            for name, layer in layers.items():
                self._start(name, layer, gradients.pop(name, layer.base_weight))
            self.started = True

    def _instructive_groups(self, update: PendingUpdate) -> list[list[tuple[Trajectory, Tensor]]]:
        """Returns the groups that have a gradient, as pairs of a trajectory and its output gradients.

        Both are cut to `max_length`.
        """
        output_grads = update.output_grads()
        each = iter(output_grads.split([len(trajectory.actions) for group in update.batch for trajectory in group]))
        groups = []
        for group in update.batch:
            cut = [
                (trajectory, next(each)[: bisect_left(trajectory.actions, self.config.max_length)])
                for trajectory in group
            ]
            groups.append(
                [
                    (replace(trajectory, actions=trajectory.actions[: len(reply_grads)]), reply_grads)
                    for trajectory, reply_grads in cut
                    if reply_grads.any()
                ]
            )
        if output_grads.any() and not any(groups):
            raise RunError(f"No reply starts within tuner.max_length, which is {self.config.max_length}. Raise it.")
        return [group for group in groups if group]

    def _start(self, name: str, layer: OffsetLoraLinear, gradient: Tensor) -> None:
        config, order = self.config, list(range(2 * self.config.rank))
        if config.direction == "A2rBr":
            order = order[config.rank :] + order[: config.rank]
        elif config.direction == "ArBr":
            order = order[1::2] + order[::2]
        elif config.direction == "random":
            random.Random(derive_seed(self.seed, "direction", name)).shuffle(order)
        left, _, right = signed_svd(gradient.to(layer.start_A))
        size = self._size(layer)
        layer.start_from(left[:, order[config.rank :]] * size, right[order[: config.rank]] * size)

    def _size(self, layer: OffsetLoraLinear) -> float:
        if self.config.scale == "stable":
            return float(layer.out_features**0.25 / self.config.stable_gamma**0.5)
        if self.config.scale == "weights":
            values = torch.linalg.svdvals(layer.base_weight.float())[: self.config.rank]
            return float((values / layer.multiplier).sqrt().mean())
        return 1 / layer.multiplier if self.config.scale == "gd" else 1.0
