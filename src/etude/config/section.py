"""Defines the base class of all config sections, and the validators that they share."""

import os
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator


class Section(BaseModel):
    """Sections are frozen and refuse unknown keys. The docstring under a field is its text in docs/settings.md."""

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
    """Returns a validator that lets a section be written without its `kind`, or as the kind alone."""

    def complete(value: Any) -> Any:
        if isinstance(value, str):
            return {"kind": value}
        return {"kind": kind} | value if isinstance(value, dict) else value

    return BeforeValidator(complete)


one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
