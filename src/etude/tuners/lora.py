"""LoRA on every linear layer but the head: W + (alpha / rank) B A, with B starting at zero."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from etude.config.tuner import LoraConfig
from etude.errors import UserError
from etude.model.linear import apply_linear, linear
from etude.seeds import derive_seed


class LoraLinear(nn.Module):
    def __init__(self, base: Any, config: LoraConfig, seed: int) -> None:
        super().__init__()
        self.base = base
        self.scale = config.alpha / config.rank
        self._transposed = isinstance(base, Conv1D)  # GPT-2 stores [in, out]
        self.out_features, self.in_features = (base.weight.T if self._transposed else base.weight).shape
        bound, generator = self.in_features**-0.5, torch.Generator().manual_seed(seed)
        down = torch.empty(config.rank, self.in_features).uniform_(-bound, bound, generator=generator)
        self.lora_A = nn.Parameter(down.to(base.weight.device))
        self.lora_B = nn.Parameter(torch.zeros(self.out_features, config.rank, device=base.weight.device))

    def forward(self, inputs: Tensor) -> Tensor:
        return apply_linear(self.base, inputs) + linear(linear(inputs, self.lora_A) * self.scale, self.lora_B)

    @property
    def weight(self) -> Tensor:
        """Merged, for the sampler, and for model code that reads a layer's weight instead of calling the layer."""
        left, right = (self.lora_A.T, self.lora_B.T) if self._transposed else (self.lora_B, self.lora_A)
        return torch.addmm(self.base.weight.float(), left, right, alpha=self.scale)

    @property
    def bias(self) -> Tensor | None:
        bias: Tensor | None = self.base.bias
        return bias


def attach_lora(network: Any, config: LoraConfig, seed: int) -> None:
    head = network.get_output_embeddings()
    # Exact types only: a subclass, such as some routers, has a forward pass of its own.
    layers = {name: m for name, m in network.named_modules() if type(m) in (nn.Linear, Conv1D) and m is not head}
    if not layers:
        raise UserError("tuner.kind lora needs linear layers, and this model has none. Use tuner.kind=full.")
    for name, layer in layers.items():
        network.set_submodule(name, LoraLinear(layer, config, derive_seed(seed, "lora", name)))
