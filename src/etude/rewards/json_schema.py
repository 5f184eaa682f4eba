"""Implements the `json_schema` reward."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry

from etude.chat.thoughts import after_thinking
from etude.errors import UserError, did_you_mean
from etude.types import Task

_WRAPPERS = (re.compile(r"<answer>(.*)</answer>", re.DOTALL), re.compile(r"```(?:json)?(.*)```", re.DOTALL))


class JsonSchema:
    """1.0 if the reply is JSON that fits `schema` (a mapping or a file), or the schema in the row's `column`.

    With neither, any object or array will do. Thinking, answer tags and a code fence may surround the JSON.
    """

    def __init__(self, schema: Mapping[str, Any] | str | None = None, column: str | None = None) -> None:
        if schema is not None and column is not None:
            raise UserError("set schema or column, not both.")
        if isinstance(schema, str) and not schema.lstrip().startswith("{"):
            try:
                schema = Path(schema).expanduser().read_text(encoding="utf-8-sig")
            except OSError as error:
                raise UserError(f"cannot read the schema {schema}: {error.strerror}.") from error
        self._validator = _validator(_as_text({"type": ["object", "array"]} if schema is None else schema))
        self._column = column

    def __call__(self, reply: str, task: Task) -> float:
        validator = self._validator
        if self._column is not None:
            if task.extra.get(self._column) is None:
                advice = did_you_mean(self._column, task.extra) if task.extra else "It has no further columns."
                raise UserError(f"The row has no schema in the column {self._column}. {advice}")
            validator = _validator(_as_text(task.extra[self._column]))
        # A reply that is JSON as a whole has no thinking, whatever tags its strings hold.
        for text in (reply, after_thinking(reply)):
            with contextlib.suppress(ValueError, RecursionError):
                return float(validator.is_valid(_parsed(text)))
        return 0.0


def _parsed(text: str) -> Any:
    text = text.strip()
    for wrapper in _WRAPPERS:
        if wrapped := wrapper.fullmatch(text):
            text = wrapped[1].strip()
    return json.loads(text, parse_constant=_refuse_constant)


def _as_text(schema: Any) -> str:
    return schema if isinstance(schema, str) else json.dumps(schema)


@functools.lru_cache(maxsize=256)
def _validator(text: str) -> Validator:
    try:
        schema = json.loads(text)
        kind = validator_for(schema, default=Draft202012Validator)
        kind.check_schema(schema)
    except (ValueError, TypeError, SchemaError) as error:
        raise UserError(f"the schema is not valid: {getattr(error, 'message', error)}.") from error
    return kind(schema, registry=Registry())  # An empty registry, so that a $ref is never fetched from the network.


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
