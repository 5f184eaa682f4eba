"""What every part of the config tree has in common."""

import os
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator


class Section(BaseModel):
    """Frozen and closed to unknown keys. The docstring under a field is its text in the reference page."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _paths_as_text(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in fields.items()}


def default_kind(kind: str) -> BeforeValidator:
    """Lets a choice of variants be written without its `kind`, or as the kind alone."""

    def complete(value: Any) -> Any:
        if isinstance(value, str):
            return {"kind": value}
        return {"kind": kind} | value if isinstance(value, dict) else value

    return BeforeValidator(complete)


one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
