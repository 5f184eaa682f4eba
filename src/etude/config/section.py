"""Defines the base class of all config sections, and the validators that they share."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from etude.system.secrets import concealed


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


def with_secrets_concealed(tree: Any, place: tuple[str, ...] = ()) -> Any:
    """Returns a config tree with a `Secret` in the place of each secret in its `kwargs` and its URLs."""
    if place[-1:] in (("kwargs",), ("url",), ("mcp",)):
        return concealed(dict(tree) if isinstance(tree, Mapping) else tree, place)
    if isinstance(tree, Section):
        return tree.model_copy(
            update=with_secrets_concealed({key: getattr(tree, key) for key in tree.model_fields_set}, place)
        )
    if isinstance(tree, Mapping) and place[-1:] != ("chat_template_kwargs",):
        return {key: with_secrets_concealed(inner, (*place, str(key))) for key, inner in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(with_secrets_concealed(inner, (*place, str(index))) for index, inner in enumerate(tree))
    return tree


def default_kind(kind: str) -> BeforeValidator:
    """Returns a validator that lets a section be written without its `kind`, or as the kind alone."""

    def complete(value: Any) -> Any:
        if isinstance(value, str):
            return {"kind": value}
        return {"kind": kind} | value if isinstance(value, dict) else value

    return BeforeValidator(complete)


one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
