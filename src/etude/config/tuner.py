"""Which weights train."""

from typing import Annotated, ClassVar, Literal, TypeAlias

from pydantic import Field

from etude.config.section import Section, default_kind


class FullConfig(Section):
    default_lr: ClassVar[float] = 1e-5

    kind: Literal["full"] = "full"


class LoraConfig(Section):
    default_lr: ClassVar[float] = 2e-4

    kind: Literal["lora"] = "lora"
    rank: int = Field(8, ge=1)
    """Of the update to each linear layer."""
    alpha: float = Field(32, gt=0)
    """The update is scaled by alpha / rank."""


TunerConfig: TypeAlias = Annotated[LoraConfig | FullConfig, Field(discriminator="kind"), default_kind("lora")]
