"""Defines the `optim` settings: the optimiser and its learning rate schedule."""

import math
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, NonNegativeInt, model_validator

from etude.config.section import Section, default_kind

Mode: TypeAlias = Literal["max", "min"]
Beta: TypeAlias = Annotated[float, Field(ge=0, lt=1)]


class WarmupConfig(Section):
    warmup_steps: int = Field(0, ge=0)
    """The number of steps over which the learning rate rises linearly. The next step is the first at its full size."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """The warm-up as a share of the run's steps, rounded up. Use it instead of `warmup_steps`."""
    warmup_lr_init: float = Field(0.0, ge=0)
    """The learning rate of the first warm-up step."""

    @model_validator(mode="after")
    def _warmup_is_given_one_way(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("warmup_steps and warmup_ratio are both set. Keep one")
        return self

    def over(self, steps: int) -> Self:
        """Returns the schedule of a run of this many steps, with its warm-up given as `warmup_steps`."""
        length = self.warmup_steps or math.ceil(round(self.warmup_ratio * steps, 9))
        return self.model_copy(update={"warmup_steps": length, "warmup_ratio": 0.0})


class ConstantConfig(WarmupConfig):
    kind: Literal["constant"] = "constant"


class DecayConfig(WarmupConfig):
    kind: Literal["linear", "cosine"]
    lr_min: float = Field(0.0, ge=0)
    """The learning rate that the decay reaches when the run ends."""


class PlateauConfig(WarmupConfig):
    kind: Literal["plateau"] = "plateau"
    metric: str = "val/reward"
    """The metric to watch, read every `run.eval_every` steps. For an offline algorithm, the default means the lowest
    `val/loss`.
    """
    mode: Mode = "max"
    """Whether a higher or a lower value of the metric is better. In a run, a loss always uses `min`."""
    decay_rate: float = Field(0.1, gt=0, lt=1)
    """Each reduction multiplies the learning rate by this."""
    patience: int = Field(10, ge=0)
    """The learning rate is reduced after more than this many evaluations without improvement."""
    threshold: float = Field(1e-4, ge=0)
    """A value counts as an improvement only if it beats the best one by this fraction of the best one's size."""
    cooldown: int = Field(0, ge=0)
    """The number of evaluations after a reduction that do not count towards `patience`."""
    lr_min: float = Field(0.0, ge=0)
    """The lowest learning rate that reductions and noise can reach."""
    noise_range: NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt] | None = None
    """When to add noise to the learning rate: once this many steps are done, or while the number of steps done is in
    [start, end). null: never.
    """
    noise_type: Literal["normal", "uniform"] = "normal"
    """The distribution that the learning rate's noise is drawn from."""
    noise_pct: float = Field(0.67, ge=0, le=1)
    """The bound on the noise n: the learning rate is multiplied by 1 + n, and the size of n stays below this."""
    noise_std: float = Field(1.0, ge=0)
    """The standard deviation of normal noise, before `noise_pct` bounds it."""
    noise_seed: int = 42
    """The seed of the noise. Each draw depends only on this and the evaluation's index."""

    @model_validator(mode="after")
    def _range_is_not_empty(self) -> Self:
        if isinstance(self.noise_range, tuple) and self.noise_range[0] >= self.noise_range[1]:
            raise ValueError("noise_range must end after it starts")
        return self


ScheduleConfig: TypeAlias = Annotated[
    ConstantConfig | DecayConfig | PlateauConfig, Field(discriminator="kind"), default_kind("constant")
]


class OptimConfig(Section):
    optimizer: Literal["adamw", "adamw_8bit"] = "adamw"
    """`adamw_8bit` keeps each of AdamW's two moments in one byte, not four. That matters for `full` and `lisa`."""
    lr: float | None = Field(None, gt=0)
    """AdamW's base learning rate. null: the tuner's default, which RL then [steers](tuners.md#learning-rates)."""
    update_size: float = Field(0.01, gt=0)
    """A steered rate aims at updates whose KL is this share of the policy's entropy. It is unused if `lr` is given."""
    schedule: ScheduleConfig = ConstantConfig()
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for the running means of the gradient and of its square."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's decoupled weight decay."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """Gradients are clipped to this norm. null: no clipping."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """The number of tokens in one forward and backward pass. It changes memory use, but not the gradient. null: chosen
    for the device.
    """
    activation_checkpointing: bool | None = None
    """Whether to recompute each layer in the backward pass, which takes far less memory and about 50% more time. null:
    only if the memory would not be enough otherwise. A sequence of over two micro-batches is always recomputed.
    """
    offload_activations: bool | None = None
    """Whether a GPU keeps the inputs of recomputed layers in main memory. null: only if the longest sequence would not
    fit otherwise.
    """
