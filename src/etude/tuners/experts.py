"""LoRA on a mixture's experts: a pair of factors for each expert in each of the stacked weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from etude.config.tuner import LoraConfig
from etude.kernels.cpu.ops import CPU_OPS
from etude.kernels.ops import Ops
from etude.model.adapted import with_merged
from etude.model.experts import Experts, StackUpdate, as_linear, has_usual_form
from etude.tuners.base import Tuner


class StackFactors(nn.Module):
    def __init__(self, stack: Tensor, config: LoraConfig) -> None:
        """Takes the weight as [experts, outputs, inputs]. Both factors start at 0."""
        super().__init__()
        experts, outputs, inputs = stack.shape
        self.lora_A = nn.Parameter(torch.zeros(experts, config.rank, inputs, device=stack.device))
        self.lora_B = nn.Parameter(torch.zeros(experts, outputs, config.rank, device=stack.device))
        self.multiplier, self.dropout = config.multiplier, nn.Dropout(config.dropout) if config.dropout else None

    def update(self) -> StackUpdate:
        dropout = self.dropout if self.dropout and self.dropout.training else None
        return StackUpdate(self.lora_B, self.lora_A, self.multiplier, dropout)


class LoraExperts(nn.Module):
    """Takes the place of a module of experts. Reading one of its weights gives the merged weight."""

    def __init__(self, base: Any, stacks: list[str], config: LoraConfig) -> None:
        super().__init__()
        self.base = base
        self.factors: Any = nn.ModuleDict(
            {name: StackFactors(as_linear(base, getattr(base, name)), config) for name in stacks}
        )

    def __getattr__(self, name: str) -> Any:
        if name in ("base", "factors") or name.startswith("_"):
            return super().__getattr__(name)
        return self.merged(name) if name in self.factors else getattr(self.base, name)

    def split_adapter(self) -> tuple[Any, dict[str, StackUpdate]]:
        return self.base, {name: factors.update() for name, factors in self.factors.items()}

    def forward(self, hidden: Tensor, *routing: Tensor) -> Any:
        """Serves the plain path. Experts of an unusual form run their own code, on weights merged each time."""
        if has_usual_form(self.base) and len(routing) == 2:
            return Experts(self, CPU_OPS if hidden.is_cpu else Ops())(hidden, *routing)
        weights = {name: self.merged(name).to(getattr(self.base, name).dtype) for name in self.factors}
        return functional_call(self.base, weights, (hidden, *routing))

    def merged(self, name: str) -> Tensor:
        """Returns a stack with its update, in float32 and laid out as the base has it."""
        up, down, multiplier, _ = self.factors[name].update()
        with torch.autocast(up.device.type, enabled=False):
            stack = as_linear(self.base, getattr(self.base, name)).float()
            return as_linear(self.base, torch.baddbmm(stack, up, down, alpha=multiplier)).contiguous()

    @torch.no_grad()
    def merge(self) -> Any:
        """Returns the model's own module, with the updates merged into its weights."""
        return with_merged(self, {name: partial(self.merged, name) for name in self.factors})

    def peft_tensors(self) -> dict[str, Tensor]:
        """Returns the factors as PEFT stores them. It wraps the module once for each weight, the first innermost."""
        tensors = {}
        for depth, factors in enumerate(reversed(self.factors.values())):
            tensors[f"{'base_layer.' * depth}lora_A.weight"] = factors.lora_A.flatten(0, 1)
            tensors[f"{'base_layer.' * depth}lora_B.weight"] = factors.lora_B.permute(1, 2, 0).flatten(1)
        return tensors


def adapts_experts(tuner: Tuner) -> bool:
    return any(isinstance(module, LoraExperts) for module in tuner.network.modules())
