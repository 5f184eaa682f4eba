"""Turns a typed function into a tool, with a schema for the model and validation of the model's arguments."""

import asyncio
import inspect
import json
import pickle
import re
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import pydantic

from etude.chat.tool_calls import ToolCall, as_message_field
from etude.config.built_in import TOOLS
from etude.errors import UserError
from etude.system.sandbox import require_sandbox
from etude.system.user_code import load_setting, name_of

_SECTION = re.compile(r"^(?:Args|Arguments|Parameters|Returns|Raises):?\s*$|^:(?:param|returns?)\b", re.MULTILINE)


class Tool:
    def __init__(self, source: str | Callable[..., Any]) -> None:
        self._source = source
        self._function = function = find_tool(source)
        self.name = name_of(function)
        try:
            self._signature = inspect.signature(function, eval_str=True)
            fields: dict[str, Any] = {
                f"field_{index}": (
                    one.annotation,
                    pydantic.Field(... if one.default is one.empty else one.default, alias=name),
                )
                for index, (name, one) in enumerate(self._checked_parameters().items())
            }
            settings = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            self._arguments = pydantic.create_model(self.name, __config__=settings, **fields)
            self.schema = self._described(self._arguments.model_json_schema())
        except (pydantic.PydanticUserError, NameError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"rollout.tools: {self.name} takes a type that JSON cannot hold: {cause}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the tool by its source, for systems without fork, where each call's process loads it again."""
        return _rebuilt, (cloudpickle.dumps(self._source),)

    def bind(self, call: ToolCall) -> dict[str, Any]:
        """Returns the call's validated arguments by name, or raises `ValueError` with a message for the model."""
        names = list(self._signature.parameters)
        if len(call.positional) > len(names) or not call.arguments.keys().isdisjoint(names[: len(call.positional)]):
            raise ValueError(f"{self.name} takes {', '.join(names) or 'no arguments'}")
        given = as_message_field(call, self.schema["function"]["parameters"]["properties"])["function"]["arguments"]
        try:
            checked = self._arguments.model_validate(given)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
            raise ValueError("; ".join(problems)) from None
        return dict(zip(names, dict(checked).values(), strict=True))

    def run(self, arguments: dict[str, Any]) -> str:
        result = self._function(**arguments)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

    def _checked_parameters(self) -> dict[str, inspect.Parameter]:
        for name, one in self._signature.parameters.items():
            if one.annotation is one.empty or one.kind not in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
                raise UserError(
                    f"rollout.tools: {self.name} needs a type and a name for each argument, as in {name}: str."
                )
        return dict(self._signature.parameters)

    def _described(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Returns the tool's schema in OpenAI's format, which chat templates read."""
        text = inspect.getdoc(getattr(self._function, "func", self._function)) or ""
        summary = _SECTION.split(text)[0]
        for name, one in parameters["properties"].items():
            one.pop("title", None)
            pattern = rf"^( *)(?::param )?{name}(?: \(.*?\))?: *(.+(?:\n\1 +.+)*)"
            if said := re.search(pattern, text[len(summary) :], re.MULTILINE):
                one["description"] = " ".join(said[2].split())
        kept = {key: value for key, value in parameters.items() if key not in ("title", "additionalProperties")}
        function = {"name": self.name, "description": " ".join(summary.split()), "parameters": kept}
        return {"type": "function", "function": function}


def load_tools(sources: Sequence[str | Callable[..., Any]]) -> dict[str, Tool]:
    return {tool.name: tool for tool in map(Tool, sources)}


def _rebuilt(source: bytes) -> Tool:
    return Tool(pickle.loads(source))


def find_tool(source: str | Callable[..., Any]) -> Callable[..., Any]:
    found: object = load_setting("rollout.tools", source, "file.py:function", TOOLS)
    if not callable(found):
        raise UserError(f"rollout.tools: {source} is not a function.")
    if source == "python":
        require_sandbox("The python tool")
    return found
