"""AdaLoRA: W + s B diag(E) A, with the least important entries of E set to 0 until a budget of ranks is met."""

from typing import Any

import torch
from torch import Tensor

from etude.config.tuner import AdaLoraConfig
from etude.tuners.adapters import AdapterTuner, LowRankLinear
from etude.tuners.base import PeftFiles
from etude.types import Metrics

_FACTOR_DEVIATION = 0.02
_FACTORS = ("lora_A", "lora_E", "lora_B")


class AdaLoraLinear(LowRankLinear):
    kept: Tensor

    def __init__(self, base: Any, config: AdaLoraConfig, generator: torch.Generator) -> None:
        super().__init__(base)
        rank = config.init_r
        self.multiplier = config.alpha / rank
        self.lora_A = self.new_parameter(torch.randn(rank, self.in_features, generator=generator) * _FACTOR_DEVIATION)
        self.lora_B = self.new_parameter(torch.randn(self.out_features, rank, generator=generator) * _FACTOR_DEVIATION)
        self.lora_E = self.new_parameter(torch.zeros(rank))
        self.register_buffer("kept", torch.ones_like(self.lora_E.data, dtype=torch.bool))
        for name in _FACTORS:  # the running means of each weight's sensitivity, and of its uncertainty
            self.register_buffer(f"{name}_means", self.lora_E.data.new_zeros(2, *self.get_parameter(name).shape))

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.lora_B, self.lora_E[:, None] * self.lora_A

    def copy_gradients(self) -> list[Tensor | float]:
        return [0.0 if weight.grad is None else weight.grad.clone() for weight in map(self.get_parameter, _FACTORS)]

    def observe(self, gradients: list[Tensor | float], beta1: float, beta2: float) -> None:
        """Updates the running means of sensitivity and uncertainty.

        It uses the weights after their update: before it, a pruned rank is 0 and could never regain importance.
        """
        for name, gradient in zip(_FACTORS, gradients, strict=True):
            now = (self.get_parameter(name) * gradient).abs()
            sensitivity, uncertainty = self.get_buffer(f"{name}_means")
            sensitivity.lerp_(now, 1 - beta1)
            uncertainty.lerp_((now - sensitivity).abs(), 1 - beta2)

    def importance(self) -> Tensor:
        down, middle, up = (self.get_buffer(f"{name}_means").prod(0) for name in _FACTORS)
        return down.mean(1) + middle + up.mean(0)


class AdaLora(AdapterTuner[AdaLoraLinear]):
    config: AdaLoraConfig
    _step = 0
    _settled = False
    """True once the budget is met, after which the same ranks are kept."""

    def adapt(self, name: str, base: Any, generator: torch.Generator) -> AdaLoraLinear:
        return AdaLoraLinear(base, self.config, generator)

    def begin_step(self, step: int) -> None:
        self._step = step

    def extra_loss(self) -> Tensor | None:
        # Copy the gradients before the penalty's are added: those exceed a policy gradient, and would decide the ranks.
        self._gradients = [layer.copy_gradients() for layer in self.layers.values()]
        return self.config.orth_reg_weight * self._distance_from_orthonormal() if self.config.orth_reg_weight else None

    def budget(self, step: int) -> int:
        """Returns how many ranks all layers together may keep at `step`. The number falls along a cubic."""
        config = self.config
        done = (step - config.tinit) / (self.steps - config.tfinal - config.tinit)
        surplus = (config.init_r - config.target_r) * len(self.layers) * min(1.0, max(0.0, 1 - done)) ** 3
        return config.target_r * len(self.layers) + int(surplus)

    @torch.no_grad()
    def after_update(self) -> None:
        config, layers = self.config, list(self.layers.values())
        if not self._settled:
            for layer, layer_grads in zip(layers, self._gradients, strict=True):
                layer.observe(layer_grads, config.beta1, config.beta2)
            last = self._step >= self.steps - config.tfinal
            due = last or (self._step > config.tinit and self._step % config.delta_t == 0)
            if not due or not any(layer.lora_E.any() for layer in layers):  # no reward has yet told ranks apart
                return
            importance = torch.stack([layer.importance() for layer in layers])
            places = importance.flatten().argsort(descending=True, stable=True).argsort().view_as(importance)
            for layer, place in zip(layers, places, strict=True):
                layer.kept.copy_(place < self.budget(self._step))
            self._settled = last
        for layer in layers:
            layer.lora_E.mul_(layer.kept)

    @torch.no_grad()
    def metrics(self) -> Metrics:
        rank = torch.stack([layer.kept for layer in self.layers.values()]).sum().item() / len(self.layers)
        return {"tuner/rank": rank, "tuner/orthogonality": self._distance_from_orthonormal().item()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"settled": self._settled, "horizon": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._settled, self.steps = state["settled"], state["horizon"]

    def as_peft(self) -> PeftFiles:
        """Returns a plain LoRA with the ranks that each layer has kept, and at least one for each layer."""
        tensors, ranks = {}, {}
        for name, layer in self.layers.items():
            (up, down), used = layer.factors(), layer.lora_E.nonzero()[:, 0].tolist() or [0]
            tensors[name] = {"lora_B.weight": up[:, used] * layer.multiplier, "lora_A.weight": down[used]}
            ranks[name] = len(used)
        size = {
            "r": self.config.init_r,
            "lora_alpha": self.config.init_r,
            "rank_pattern": ranks,
            "alpha_pattern": ranks,
        }
        return self.peft_files({"peft_type": "LORA"} | size, tensors)

    def _distance_from_orthonormal(self) -> Tensor:
        grams = torch.stack(
            [rows @ rows.T for layer in self.layers.values() for rows in (layer.lora_A, layer.lora_B.T)]
        )
        distances: Tensor = torch.linalg.matrix_norm(grams - torch.eye(self.config.init_r, device=grams.device))
        return distances.mean()
