"""Tasks that are made, not read."""

from typing import Literal

from pydantic import Field

from etude.config.section import Section


class GeneratorConfig(Section):
    kind: Literal["word_problems"]
    """`word_problems`: one-step arithmetic stories with a whole number as the answer."""
    val_size: int = Field(128, ge=0, le=10_000)
    """Held-out tasks, which training never draws. They are the same for every seed. Unused with `data.val_files`."""
