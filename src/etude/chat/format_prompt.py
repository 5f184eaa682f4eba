"""Rewrites a prompt with the Jinja template in `data.format_prompt`, in which the row's columns are variables."""

import re
from collections.abc import Mapping
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from etude.errors import UserError


def variable_name(column: str) -> str:
    """Returns the variable that stands for a column, so that `Table Schema` can be written as `table_schema`."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


class FormatPrompt:
    def __init__(self, source: str, path: str | None) -> None:
        where = f"data.format_prompt: {path}"
        environment = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
        try:
            self._variables = meta.find_undeclared_variables(environment.parse(source))
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"{where}, line {error.lineno}: {error.message} "
                "(literal double braces go between {% raw %} and {% endraw %})."
            ) from None
        if not self._variables:
            raise UserError(f"{where} would make every prompt the same. Put {{{{ content }}}} where the prompt goes.")
        self.columns = frozenset(map(variable_name, self._variables - {"content"}))

    def values(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Maps each of the template's variables to the column that it names. An empty cell gives empty text."""
        by_name = {variable_name(name): "" if value is None else value for name, value in columns.items()}
        return {name: by_name[variable_name(name)] for name in self._variables if variable_name(name) in by_name}

    def render(self, content: str, values: Mapping[str, Any]) -> str:
        """Returns the new prompt, or raises `ValueError` with a message for the user."""
        try:
            return self._template.render({**values, "content": content})
        except Exception as error:  # A template is the user's code, and can raise anything.
            missing = sorted(self._variables - {"content", *values})
            if missing and isinstance(error, jinja2.UndefinedError):
                raise ValueError(f"data.format_prompt uses {missing[0]}, and the row has no such column.") from None
            raise ValueError(f"data.format_prompt failed: {error}. Fix the template.") from None
