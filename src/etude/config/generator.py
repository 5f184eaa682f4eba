"""Tasks that are made, not read."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from etude.config.section import Section


class _Generator(Section):
    val_size: int = Field(128, ge=0, le=10_000)
    """Held-out tasks, which training never draws. They are the same for every seed. Unused with `data.val_files`."""


class WordProblemsConfig(_Generator):
    kind: Literal["word_problems"]
    """One-step arithmetic stories with a whole number as the answer."""


class ShapesConfig(_Generator):
    kind: Literal["shapes"]
    """Pictures of red and blue circles, to be counted by colour."""
    pictures: int = Field(64, ge=1)
    """Training goes round this many, as each new one costs a pass of the vision tower."""


GeneratorConfig: TypeAlias = Annotated[WordProblemsConfig | ShapesConfig, Field(discriminator="kind")]
