"""The optimiser and its learning rate."""

from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, NonNegativeInt, model_validator

from etude.config.section import Section, default_kind

Mode: TypeAlias = Literal["max", "min"]
Beta: TypeAlias = Annotated[float, Field(ge=0, lt=1)]


class WarmupConfig(Section):
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the rate rises in a line. The step after them is the first at the base rate."""
    warmup_lr_init: float = Field(0.0, ge=0)
    """The rate of the first warm-up step."""


class ConstantConfig(WarmupConfig):
    kind: Literal["constant"] = "constant"


class DecayConfig(WarmupConfig):
    kind: Literal["linear", "cosine"]
    lr_min: float = Field(0.0, ge=0)
    """The rate that is reached when the run ends."""


class PlateauConfig(WarmupConfig):
    kind: Literal["plateau"] = "plateau"
    metric: str = "val/reward"
    """Read every `run.eval_every` steps. Offline, the default stands for the lowest `val/loss`."""
    mode: Mode = "max"
    """Whether higher or lower is better. In a run, for a loss it is always `min`."""
    decay_rate: float = Field(0.1, gt=0, lt=1)
    """Each cut multiplies the rate by this."""
    patience: int = Field(10, ge=0)
    """The rate is cut after more than this many evaluations without improvement."""
    threshold: float = Field(1e-4, ge=0)
    """An improvement must beat the best value by this share of its size."""
    cooldown: int = Field(0, ge=0)
    """Evaluations after a cut that do not count against the patience."""
    lr_min: float = Field(0.0, ge=0)
    """Neither cuts nor noise take the rate below this."""
    noise_range: NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt] | None = None
    """Noise applies once this many steps are done, or for [start, end) steps done. null: never."""
    noise_type: Literal["normal", "uniform"] = "normal"
    """The noise's distribution."""
    noise_pct: float = Field(0.67, ge=0, le=1)
    """The rate is multiplied by 1 + n, with |n| below this."""
    noise_std: float = Field(1.0, ge=0)
    """Of normal noise, before it is bounded."""
    noise_seed: int = 42
    """With the evaluation's index, it decides the noise."""

    @model_validator(mode="after")
    def _range_is_not_empty(self) -> Self:
        if isinstance(self.noise_range, tuple) and self.noise_range[0] >= self.noise_range[1]:
            raise ValueError("noise_range must end after it starts")
        return self


ScheduleConfig: TypeAlias = Annotated[
    ConstantConfig | DecayConfig | PlateauConfig, Field(discriminator="kind"), default_kind("constant")
]


class OptimConfig(Section):
    lr: float | None = Field(None, gt=0)
    """AdamW's base rate. null: the tuner's own."""
    schedule: ScheduleConfig = ConstantConfig()
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for the gradient's mean and square."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's decoupled decay."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """Gradients are clipped to this norm. null: never."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """Tokens in one forward and backward pass. It sets memory, not the gradient. null: chosen for the device."""
    activation_checkpointing: bool | None = None
    """Computes each layer again in the backward pass: far less memory, for about half as much time again.
    null: only on a GPU that would otherwise lack the memory."""
