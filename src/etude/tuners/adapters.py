"""Base classes for the tuners that wrap chosen linear layers."""

from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from etude.model.adapted import AdaptedLinear, LowRank, merge_adapted
from etude.model.linear import apply_linear, linear
from etude.model.quantization import make_plain
from etude.system.seeds import derive_seed
from etude.tuners.base import PeftFiles, Tuner
from etude.tuners.full import train_fully
from etude.tuners.targets import find_targets, peft_key

Layer = TypeVar("Layer", bound=AdaptedLinear)


class AdapterTuner(Tuner, Generic[Layer]):
    def attach(self) -> None:
        self._targets = find_targets(self.network, self.config)
        self.layers: dict[str, Layer] = {}
        for name, base in self._targets.layers.items():
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "adapter", name))
            self.layers[name] = self.adapt(name, base, generator)
            self.network.set_submodule(name, self.layers[name])
        for module in self._targets.saved.values():
            train_fully(make_plain(module))

    def adapt(self, name: str, base: Any, generator: torch.Generator) -> Layer:
        """Returns the adapted layer that replaces the linear layer `base`."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"buffers": {name: dict(layer.named_buffers()) for name, layer in self.layers.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, layer in self.layers.items():
            for key, buffer in layer.named_buffers():
                buffer.copy_(state["buffers"][name][key])

    def merge(self) -> None:
        merge_adapted(self.network)

    def peft_files(self, config: dict[str, Any], tensors: dict[str, dict[str, Tensor]]) -> PeftFiles:
        """Builds the adapter's PEFT files. `tensors` is keyed by layer name, and then by PEFT's name for a tensor."""
        flat = {
            peft_key(name, key): tensor
            for name, layer_tensors in tensors.items()
            for key, tensor in layer_tensors.items()
        }
        transposed = any(layer.transposed for layer in self.layers.values())
        return self._targets.with_saved_modules(PeftFiles(config | {"fan_in_fan_out": transposed}, flat))


class LowRankLinear(AdaptedLinear):
    """A linear layer whose weight is W + multiplier * up @ down."""

    multiplier: float

    def __init__(self, base: Any, dropout: float = 0.0) -> None:
        super().__init__(base)
        self.dropout = nn.Dropout(dropout) if dropout else None

    def factors(self) -> tuple[Tensor, Tensor]:
        """Returns the factors up [out_features, rank] and down [rank, in_features]."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        up, down = self.factors()
        seen = self.dropout(inputs) if self.dropout else inputs
        return apply_linear(self.base, inputs) + linear(linear(seen, down) * self.multiplier, up)

    def low_rank(self) -> LowRank | None:
        return None if self.dropout and self.dropout.training else LowRank(*self.factors(), self.multiplier)

    def merged(self) -> tuple[Tensor, Tensor | None]:
        with torch.autocast(self.base.weight.device.type, enabled=False):
            return torch.addmm(self.base_weight.float(), *self.factors(), alpha=self.multiplier), self.base.bias
