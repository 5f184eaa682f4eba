"""LoRA, W + s B A, with DoRA and rsLoRA, and with PiSSA's and OLoRA's starting factors."""

from typing import Any

import torch
from torch import Tensor

from etude.config.tuner import LoraConfig, LowRankConfig
from etude.errors import UserError
from etude.kernels.lazy import dense
from etude.model.adapted import LowRank
from etude.model.toolkit import Map
from etude.system.seeds import derive_seed
from etude.tuners.adapters import AdapterTuner, LowRankLinear
from etude.tuners.base import PeftFiles, PendingUpdate
from etude.tuners.experts import LoraExperts
from etude.tuners.targets import peft_key


class LoraLinear(LowRankLinear):
    """A linear layer with a LoRA update, whose factor B starts at 0."""

    def __init__(self, base: Any, config: LowRankConfig) -> None:
        super().__init__(base, config.dropout)
        self.multiplier = config.multiplier
        self.lora_A = self.new_parameter(torch.zeros(config.rank, self.in_features))
        self.lora_B = self.new_parameter(torch.zeros(self.out_features, config.rank))
        self.magnitude = self.new_parameter(_row_lengths(self.base_weight)) if config.use_dora else None

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.lora_B, self.lora_A

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = super().forward(inputs)
        if self.magnitude is None:
            return outputs
        with torch.no_grad():
            lengths = _row_lengths(super().merged()[0])
        return self.rescaled(outputs, self.magnitude / lengths)

    def unmerged(self, store: Map) -> Map:
        assert self.magnitude is not None
        factors = store(self.magnitude / _row_lengths(super().merged()[0]))
        return lambda inputs: self.rescaled(LowRankLinear.forward(self, inputs), factors)

    def low_rank(self) -> LowRank | None:
        return super().low_rank() if self.magnitude is None else None

    def merged(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = super().merged()
        if self.magnitude is not None:
            weight = weight * (self.magnitude / _row_lengths(weight.detach()))[:, None]
        return weight, bias


class OffsetLoraLinear(LoraLinear):
    """A LoRA layer whose factors start at non-zero B0 and A0. Its weight is W + s (B A - B0 A0), with W unchanged.

    The parameters are the offsets B - B0 and A - A0. At 0 they give exactly the base layer, for any starting factors
    and precision. So those factors can be chosen late, and the KL reference does not need them.
    """

    start_A: Tensor
    start_B: Tensor

    def __init__(self, base: Any, config: LowRankConfig) -> None:
        super().__init__(base, config)
        self.register_buffer("start_A", torch.zeros_like(self.lora_A.data))
        self.register_buffer("start_B", torch.zeros_like(self.lora_B.data))

    def factors(self) -> tuple[Tensor, Tensor]:
        return torch.cat([self.lora_B, self.start_B], dim=1), torch.cat([self.start_A + self.lora_A, self.lora_A])

    def start_from(self, up: Tensor, down: Tensor) -> None:
        self.start_B.copy_(up)
        self.start_A.copy_(down)


class LowRankTuner(AdapterTuner[LoraLinear]):
    config: LowRankConfig
    started = False
    """True once the offset layers have their starting factors. These are computed once, and not again on resume."""

    def offset_layer(self, name: str, base: Any, directions: int) -> OffsetLoraLinear:
        if directions > min(base.weight.shape):
            raise UserError(
                f"tuner.rank {self.config.rank} needs {directions} directions to start from, "
                f"and {name} has {min(base.weight.shape)}. Lower it."
            )
        return OffsetLoraLinear(base, self.config)

    def offset_layers(self) -> dict[str, OffsetLoraLinear]:
        return {name: layer for name, layer in self.layers.items() if isinstance(layer, OffsetLoraLinear)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"started": self.started}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.started = state["started"]

    def as_peft(self) -> PeftFiles:
        """Returns the PEFT adapter. Offset layers become a LoRA of twice the rank, on the original weights."""
        config, tensors = self.config, {}
        for name, layer in self.layers.items():
            tensors[name] = dict(zip(("lora_B.weight", "lora_A.weight"), layer.factors(), strict=True))
            if layer.magnitude is not None:
                tensors[name]["lora_magnitude_vector"] = layer.magnitude
        size = {"r": config.rank, "lora_alpha": config.alpha, "use_rslora": config.use_rslora}
        if self.offset_layers():
            size = {"r": 2 * config.rank, "lora_alpha": 2 * config.rank * config.multiplier}
        return self.peft_files({"peft_type": "LORA", "use_dora": config.use_dora} | size, tensors)


class Lora(LowRankTuner):
    config: LoraConfig

    def attach(self) -> None:
        super().attach()
        self.experts: dict[str, LoraExperts] = {}
        for name, stacks in self._targets.stacks.items():
            self.experts[name] = LoraExperts(self.network.get_submodule(name), stacks, self.config)
            self.network.set_submodule(name, self.experts[name])
            for stack, factors in self.experts[name].factors.items():
                self._draw(
                    factors.lora_A, torch.Generator().manual_seed(derive_seed(self.seed, "adapter", name, stack))
                )

    def adapt(self, name: str, base: Any, generator: torch.Generator) -> LoraLinear:
        if self.config.init in ("pissa", "olora"):
            return self.offset_layer(name, base, self.config.rank)
        layer = LoraLinear(base, self.config)
        self._draw(layer.lora_A, generator)
        return layer

    def _draw(self, factor: Tensor, generator: torch.Generator) -> None:
        """Fills a factor A, whose last dimension is the layer's inputs, with its starting values."""
        down, bound = torch.empty(factor.shape), factor.shape[-1] ** -0.5
        if self.config.init == "gaussian":
            factor.data.copy_(down.normal_(std=1 / self.config.rank, generator=generator))
        else:
            factor.data.copy_(down.uniform_(-bound, bound, generator=generator))

    def merge(self) -> None:
        for name, experts in self.experts.items():
            self.network.set_submodule(name, experts.merge())
        super().merge()

    def as_peft(self) -> PeftFiles:
        files, each = super().as_peft(), self.experts.items()
        stacks = {peft_key(name, key): tensor for name, one in each for key, tensor in one.peft_tensors().items()}
        return PeftFiles(files.config, files.tensors | stacks)

    def before_gradient(self, update: PendingUpdate) -> None:
        if self.started:
            return
        rank = self.config.rank
        for layer in self.offset_layers().values():
            weight = dense(layer.base_weight.float())
            if self.config.init == "pissa":
                left, values, right = signed_svd(weight)
                roots = (values[:rank] / layer.multiplier).sqrt()
                layer.start_from(left[:, :rank] * roots, right[:rank] * roots[:, None])
            else:
                basis = torch.linalg.qr(weight[:, :rank]).Q  # the first columns of Q depend on those of W alone
                layer.start_from(basis, basis.T @ weight)
        self.started = True


def signed_svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the SVD with fixed signs.

    Rounding can flip a singular vector, and every process must start from the same factors.
    """
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    signs = right.gather(1, right.abs().argmax(dim=1, keepdim=True)).sign()
    return left.mul_(signs.T), values, right.mul_(signs)


def _row_lengths(weight: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(dense(weight.float()).contiguous(), dim=1)
    return lengths.clamp(min=1e-12)
