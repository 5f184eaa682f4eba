"""Defines the `tuner` settings, which say which weights train. Each kind's `default_lr` is the learning rate that a run
starts with when `optim.lr` is null.
"""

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
    """Whether to freeze the language model of a vision-language model."""
    freeze_vit: bool = True
    """Whether to freeze the vision encoder. A frozen one runs only once for each image."""
    freeze_aligner: bool = True
    """Whether to freeze the layers that connect the vision encoder to the language model."""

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
    """The linear layers to adapt, each given by the end of its name. `all-linear` means all but the output head."""
    target_regex: str | None = None
    """A regular expression that a layer's whole name must match to be adapted. Use it instead of `target_modules`."""
    experts: bool = True
    """Whether the targets include a mixture's experts, under the names `gate_proj`, `up_proj` and `down_proj`. Only
    `lora` can adapt them, so the other tuners need this to be false.
    """
    modules_to_save: ModuleNames = ()
    """The modules to train in full along with the adapter, each given by the end of its name."""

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
    """The dropout probability inside the adapter. Only offline algorithms allow it, because the policy that trains
    would differ from the one that sampled.
    """


class FullConfig(ByPart):
    kind: Literal["full"] = "full"
    """Trains every weight."""

    @property
    def default_lr(self) -> float:
        return 3e-5


class LowRankConfig(WithDropout):
    rank: int = Field(8, ge=1)
    """The rank of the update to each layer."""
    alpha: float = Field(32, gt=0)
    """The update is scaled by alpha / rank."""
    use_rslora: bool = False
    """Whether to scale the update by alpha / sqrt(rank) instead of alpha / rank (rsLoRA)."""
    use_dora: bool = False
    """Whether to learn the magnitude of each row of the weight separately from its direction (DoRA)."""

    @property
    def multiplier(self) -> float:
        return float(self.alpha / (self.rank**0.5 if self.use_rslora else self.rank))

    def _for_scaling(self, rate: float) -> float:
        """Returns the learning rate, lowered under rsLoRA, whose larger multiplier would enlarge each step."""
        return float(f"{rate / self.rank**0.5:.1g}") if self.use_rslora else rate


class LoraConfig(LowRankConfig):
    kind: Literal["lora"] = "lora"
    """Adds a low-rank update to each linear layer. Start with this tuner."""
    init: Literal["default", "gaussian", "pissa", "olora"] = "default"
    """How the LoRA factors are initialised: at random, or from the weight's SVD (`pissa`) or QR decomposition
    (`olora`).
    """

    @property
    def default_lr(self) -> float:
        return self._for_scaling({"default": 3e-4, "gaussian": 5e-5, "pissa": 3e-5, "olora": 2e-5}[self.init])


class LoraGaConfig(LowRankConfig):
    kind: Literal["lora_ga"] = "lora_ga"
    """Trains LoRA factors that are initialised from the first batch's gradient."""
    batch_size: int = Field(2, ge=1)
    """The number of groups in each pass that estimates the gradient."""
    iters: int = Field(2, ge=1)
    """The most passes used to estimate the gradient, over the first batch that has unequal rewards."""
    max_length: int = Field(2048, ge=2)
    """Tokens past this position are left out of the gradient estimate."""
    direction: Literal["ArB2r", "A2rBr", "ArBr", "random"] = "ArB2r"
    """How the factors A and B divide up the gradient's first 2 x rank singular directions."""
    scale: Literal["stable", "gd", "unit", "weights"] = "stable"
    """How the factors are scaled at initialisation."""
    stable_gamma: float = Field(16, gt=0)
    """With `scale: stable`, the factors are multiplied by outputs^(1/4) / sqrt(stable_gamma)."""

    @property
    def default_lr(self) -> float:
        return self._for_scaling(2e-5)


class AdaLoraConfig(Targeted):
    kind: Literal["adalora"] = "adalora"
    """Trains LoRA while moving rank to the layers that need it most."""
    target_r: int = Field(8, ge=1)
    """The mean rank of the layers at the end of pruning."""
    init_r: int = Field(12, ge=1)
    """The rank of each layer at the start."""
    alpha: float = Field(32, gt=0)
    """The update is scaled by alpha / init_r."""
    tinit: int = Field(0, ge=0)
    """The number of steps before pruning begins."""
    tfinal: int = Field(0, ge=0)
    """The number of steps at the end of the run during which the ranks stay fixed."""
    delta_t: int = Field(1, ge=1)
    """The number of steps between one pruning and the next."""
    beta1: float = Field(0.85, gt=0, lt=1)
    """The decay rate of the running mean of each weight's sensitivity."""
    beta2: float = Field(0.85, ge=0, lt=1)
    """The decay rate of the running mean of the uncertainty in each weight's sensitivity."""
    orth_reg_weight: float = Field(0.5, ge=0)
    """The weight of the penalty that keeps the factors orthonormal."""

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
    """Trains only scaling vectors on frozen random projections, which makes a very small checkpoint."""
    rank: int = Field(256, ge=1)
    """The rank of the frozen random projections that all layers share."""
    projection_prng_key: int = Field(0, ge=0, lt=2**63)
    """The seed of the random projections."""
    d_initial: float = Field(0.1, gt=0)
    """The initial value of the scaling vector between the two projections."""

    @property
    def default_lr(self) -> float:
        return 3e-2


class BoftConfig(WithDropout):
    kind: Literal["boft"] = "boft"
    """Learns a rotation of each layer's inputs, in small blocks."""
    block_size: int | None = Field(None, ge=2)
    """The number of inputs that each rotation block mixes. null: 4, unless `block_num` is set."""
    block_num: int | None = Field(None, ge=1)
    """The number of rotation blocks in each layer. Use it instead of `block_size`."""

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
    """Trains a few Fourier coefficients of each layer's update."""
    n_frequency: int = Field(2000, ge=1)
    """The number of Fourier coefficients that train in each layer."""
    scaling: float = Field(300, gt=0)
    """The factor that the update is multiplied by."""

    @property
    def default_lr(self) -> float:
        return 2e-3


class ReftConfig(Section):
    kind: Literal["reft"] = "reft"
    """Learns edits to the hidden states, and leaves the weights frozen. The result cannot be exported."""
    layers: Literal["all"] | Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = "all"
    """The transformer blocks whose outputs are edited, counted from 0."""
    rank: int = Field(4, ge=1)
    """The rank of the subspace that is edited."""
    intervention: Intervention = "loreft"
    """The kind of edit that is applied to the hidden states."""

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
    """Trains a few whole transformer blocks at a time, and picks new ones at random at regular intervals."""
    activated_layers: int = Field(2, ge=1)
    """The number of blocks that train at a time."""
    step_interval: int = Field(20, ge=1)
    """The number of steps before new blocks are picked."""

    @property
    def default_lr(self) -> float:
        return 2e-4


class LlamaProConfig(Section):
    kind: Literal["llama_pro"] = "llama_pro"
    """Adds new transformer blocks, and trains only those."""
    num_new_blocks: int = Field(4, ge=1)
    """The number of blocks to add. Only they train."""
    num_groups: int | None = Field(None, ge=1)
    """The number of evenly spaced positions that the new blocks are divided among. null: one for each new block."""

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
    """Continues training the PEFT adapter at `model.adapter`, with the settings that it was saved with."""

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
