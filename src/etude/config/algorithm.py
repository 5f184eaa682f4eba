"""How rewards become a loss."""

from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, model_validator

from etude.config.section import Section, default_kind

KlEstimator: TypeAlias = Literal["k1", "k2", "k3"]
Weighting: TypeAlias = Literal["token", "reply"]


class ReferenceConfig(Section):
    decay: float = Field(1.0, ge=0, le=1)
    """reference = decay x reference + (1 - decay) x policy. 1 keeps the starting policy, and 0 copies the policy."""
    every: int = Field(1, ge=1)
    """Steps between moves."""


class GrpoConfig(Section):
    kind: Literal["grpo"] = "grpo"
    clip_low: float = Field(0.2, gt=0, lt=1)
    """The ratio is clipped below at 1 - clip_low."""
    clip_high: float = Field(0.2, gt=0)
    """The ratio is clipped above at 1 + clip_high."""
    weighting: Weighting = "token"
    """`token`: the mean over all of an update's tokens. `reply`: the mean of each reply's own mean."""
    minibatches: int = Field(1, ge=1)
    """Optimiser updates that a step's groups are divided among."""
    epochs: int = Field(1, ge=1)
    """Passes over a step's groups."""
    mismatch_cap: float | None = Field(2.0, ge=1)
    """Each token is weighted by min(trainer's probability / sampler's, this). null turns the correction off."""
    kl_coef: float = Field(0.0, ge=0)
    """Of the KL penalty. At 0 there is no reference, and no cost for one."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Where the penalty goes."""
    kl_estimator: KlEstimator | None = None
    """null: k3 in the loss, k1 in the reward."""
    kl_target: float | None = Field(None, gt=0)
    """A KL per token. When set, the coefficient starts at `kl_coef` and adapts towards it."""
    kl_horizon: int = Field(10, ge=1)
    """The adaptive coefficient changes by at most 20% over about this many steps."""
    reference: ReferenceConfig = ReferenceConfig()

    @model_validator(mode="after")
    def _kl_has_an_effect(self) -> Self:
        if self.kl_in == "loss" and self.kl_estimator == "k1":
            raise ValueError("k1 has no gradient on average in the loss. Use kl_estimator k2 or k3, or kl_in: reward")
        if not self.kl_coef and (self.kl_target or self.reference.decay < 1):
            raise ValueError("kl_target and a moving reference do nothing while kl_coef is 0. Set kl_coef above 0")
        return self


AlgorithmConfig: TypeAlias = Annotated[GrpoConfig, default_kind("grpo")]
