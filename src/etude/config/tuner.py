"""Which weights train. Each kind's `default_lr` is the rate used when `optim.lr` is null."""

import re
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, NonNegativeInt, field_validator, model_validator

from etude.config.section import Section, default_kind

ALL_LINEAR = "all-linear"

Intervention: TypeAlias = Literal["loreft", "noreft", "consreft", "lobireft", "direft", "nodireft"]
ModuleNames: TypeAlias = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda names: re.split(r"\s*,\s*", names) if isinstance(names, str) else names),
]


class ByPart(Section):
    freeze_llm: bool = False
    """Leaves the language model of a vision-language model alone."""
    freeze_vit: bool = True
    """Leaves its vision tower alone, which then runs only once for each picture."""
    freeze_aligner: bool = True
    """Leaves the layers between the two alone."""

    @property
    def trained_parts(self) -> set[str]:
        return {part for part in ("llm", "vit", "aligner") if not getattr(self, f"freeze_{part}")}

    @model_validator(mode="after")
    def _something_trains(self) -> Self:
        if not self.trained_parts:
            raise ValueError("freeze_llm, freeze_vit and freeze_aligner are all true, so nothing would train")
        return self


class Targeted(ByPart):
    target_modules: ModuleNames = Field((ALL_LINEAR,), min_length=1)
    """Linear layers to adapt, each by the end of its name. `all-linear` is every one but the head."""
    target_regex: str | None = None
    """Instead of `target_modules`: a regular expression that a layer's whole name must match."""
    modules_to_save: ModuleNames = ()
    """Modules that train in full beside the adapter, each by the end of its name."""

    @model_validator(mode="after")
    def _targets_are_chosen_one_way(self) -> Self:
        if self.target_regex is not None:
            if self.target_modules != (ALL_LINEAR,):
                raise ValueError("target_modules and target_regex are both set. Keep one")
            try:
                re.compile(self.target_regex)
            except re.error as error:
                raise ValueError(f"target_regex is not a regular expression: {error}") from None
        return self


class WithDropout(Targeted):
    dropout: float = Field(0.0, ge=0, lt=1)
    """Within the adapter. Only for offline algorithms: with it, what trains is not what sampled."""


class FullConfig(ByPart):
    kind: Literal["full"] = "full"
    """Trains every weight."""

    @property
    def default_lr(self) -> float:
        return 3e-5


class LowRankConfig(WithDropout):
    rank: int = Field(8, ge=1)
    """Of the update to each layer."""
    alpha: float = Field(32, gt=0)
    """The update is scaled by alpha / rank."""
    use_rslora: bool = False
    """Scales by alpha / sqrt(rank) instead."""
    use_dora: bool = False
    """Learns the length of each row of the weight apart from its direction."""

    @property
    def multiplier(self) -> float:
        return float(self.alpha / (self.rank**0.5 if self.use_rslora else self.rank))

    def _for_scaling(self, rate: float) -> float:
        """rsLoRA's larger multiplier would make each step that much larger."""
        return float(f"{rate / self.rank**0.5:.1g}") if self.use_rslora else rate


class LoraConfig(LowRankConfig):
    kind: Literal["lora"] = "lora"
    """Adds a low-rank update to each linear layer. The one to start with."""
    init: Literal["default", "gaussian", "pissa", "olora"] = "default"
    """How the factors start: at random, or from the weight's SVD (`pissa`) or QR decomposition (`olora`)."""

    @property
    def default_lr(self) -> float:
        return self._for_scaling({"default": 3e-4, "gaussian": 5e-5, "pissa": 3e-5, "olora": 2e-5}[self.init])


class LoraGaConfig(LowRankConfig):
    kind: Literal["lora_ga"] = "lora_ga"
    """LoRA whose factors start from the first batch's gradient."""
    batch_size: int = Field(2, ge=1)
    """Groups in each pass that estimates the gradient."""
    iters: int = Field(2, ge=1)
    """The most such passes, over the first batch that has unequal rewards."""
    max_length: int = Field(2048, ge=2)
    """Tokens past this position stay out of the estimate."""
    direction: Literal["ArB2r", "A2rBr", "ArBr", "random"] = "ArB2r"
    """How A and B share the gradient's first 2 x rank singular directions."""
    scale: Literal["stable", "gd", "unit", "weights"] = "stable"
    """How large the factors start."""
    stable_gamma: float = Field(16, gt=0)
    """`stable` multiplies them by outputs^(1/4) / sqrt(this)."""

    @property
    def default_lr(self) -> float:
        return self._for_scaling(2e-5)


class AdaLoraConfig(Targeted):
    kind: Literal["adalora"] = "adalora"
    """LoRA that moves its rank to the layers that need it."""
    target_r: int = Field(8, ge=1)
    """The mean rank to end with."""
    init_r: int = Field(12, ge=1)
    """Each layer's rank at the start."""
    alpha: float = Field(32, gt=0)
    """The update is scaled by alpha / init_r."""
    tinit: int = Field(0, ge=0)
    """Steps before pruning begins."""
    tfinal: int = Field(0, ge=0)
    """Steps at the end of the run in which the ranks are fixed."""
    delta_t: int = Field(1, ge=1)
    """Steps between prunings."""
    beta1: float = Field(0.85, gt=0, lt=1)
    """Decay of the running mean of each weight's sensitivity."""
    beta2: float = Field(0.85, ge=0, lt=1)
    """Decay of the running mean of its uncertainty."""
    orth_reg_weight: float = Field(0.5, ge=0)
    """Of the penalty that keeps the factors orthonormal."""

    @property
    def default_lr(self) -> float:
        return 1e-2

    @model_validator(mode="after")
    def _ranks_only_shrink(self) -> Self:
        if self.target_r > self.init_r:
            raise ValueError(f"target_r ({self.target_r}) is above init_r ({self.init_r}), but ranks only shrink")
        return self


class VeraConfig(WithDropout):
    kind: Literal["vera"] = "vera"
    """Trains only scales on frozen random projections, for a very small checkpoint."""
    rank: int = Field(256, ge=1)
    """Of the frozen random projections that all layers share."""
    projection_prng_key: int = Field(0, ge=0, lt=2**63)
    """Their seed."""
    d_initial: float = Field(0.1, gt=0)
    """Where the scales between the projections start."""

    @property
    def default_lr(self) -> float:
        return 3e-2


class BoftConfig(WithDropout):
    kind: Literal["boft"] = "boft"
    """Rotates each layer's inputs, in small blocks."""
    block_size: int | None = Field(None, ge=2)
    """Inputs that each rotation mixes. null: 4, unless `block_num` is set."""
    block_num: int | None = Field(None, ge=1)
    """Instead of `block_size`: rotations in each layer."""

    @property
    def default_lr(self) -> float:
        return 3e-4

    @model_validator(mode="after")
    def _blocks_are_given_one_way(self) -> Self:
        if self.block_size and self.block_num:
            raise ValueError("block_size and block_num are both set, and each decides the other. Keep one")
        return self


class FourierFtConfig(Targeted):
    kind: Literal["fourierft"] = "fourierft"
    """Trains a few frequencies of each layer's update."""
    n_frequency: int = Field(2000, ge=1)
    """Coefficients that train in each layer's spectrum."""
    scaling: float = Field(300, gt=0)
    """Multiplies the update."""

    @property
    def default_lr(self) -> float:
        return 2e-3


class ReftConfig(Section):
    kind: Literal["reft"] = "reft"
    """Edits hidden states, and leaves the weights alone. It cannot be exported."""
    layers: Literal["all"] | Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = "all"
    """The blocks whose outputs are edited, counted from 0."""
    rank: int = Field(4, ge=1)
    """Of the subspace that is edited."""
    intervention: Intervention = "loreft"
    """The form of the edit."""

    @property
    def default_lr(self) -> float:
        return {"direft": 6e-4, "nodireft": 6e-4, "consreft": 1e-2, "lobireft": 1e-1}.get(self.intervention, 3e-4)

    @field_validator("layers", mode="before")
    @classmethod
    def _one_or_several(cls, layers: Any) -> Any:
        if isinstance(layers, str) and layers != "all":
            return layers.split(",")
        return [layers] if isinstance(layers, int) else layers


class LisaConfig(Section):
    kind: Literal["lisa"] = "lisa"
    """Trains a few whole blocks at a time, drawn anew every so often."""
    activated_layers: int = Field(2, ge=1)
    """Blocks that train at a time."""
    step_interval: int = Field(20, ge=1)
    """Steps between draws of those blocks."""

    @property
    def default_lr(self) -> float:
        return 2e-4


class LlamaProConfig(Section):
    kind: Literal["llama_pro"] = "llama_pro"
    """Adds new blocks, and trains only those."""
    num_new_blocks: int = Field(4, ge=1)
    """Blocks to add. Only they train."""
    num_groups: int | None = Field(None, ge=1)
    """Evenly spaced places that they are shared among. null: one for each new block."""

    @property
    def default_lr(self) -> float:
        return 2e-4

    @model_validator(mode="after")
    def _no_group_is_empty(self) -> Self:
        if self.num_groups and self.num_groups > self.num_new_blocks:
            raise ValueError("num_groups is above num_new_blocks, so some groups would get no block")
        return self


class PeftConfig(Section):
    kind: Literal["peft"] = "peft"
    """Goes on training the PEFT adapter at `model.adapter`, with the settings that it was saved with."""

    @property
    def default_lr(self) -> float:
        return 1e-4


TunerConfig: TypeAlias = Annotated[
    LoraConfig
    | LoraGaConfig
    | AdaLoraConfig
    | VeraConfig
    | BoftConfig
    | FourierFtConfig
    | ReftConfig
    | LisaConfig
    | LlamaProConfig
    | FullConfig
    | PeftConfig,
    Field(discriminator="kind"),
    default_kind("lora"),
]
