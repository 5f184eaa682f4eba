"""What every part of the config tree has in common."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Frozen and closed to unknown keys. The docstring under a field is its text in the reference page."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)
