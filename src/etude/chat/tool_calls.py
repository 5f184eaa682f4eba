"""Finds the tool calls in a reply. Only literals are read, and nothing is run."""

import ast
import json
import re
import warnings
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from etude.system.literals import unpack

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"<function=([\w.-]+)>(.*?)(?:</function>|\Z)", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([\w-]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_WRAPPING = re.compile(r"\A(?:\[TOOL_CALLS\]|<\|python_tag\|>|```\w*)|```\Z")
_BEGUN = re.compile(r'\[?\s*(?:\{\s*"name"\s*:\s*"([\w.-]+)"|(\w+)\(\w+=)')
_LONGEST_EXPRESSION = 1 << 16


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    positional: tuple[Any, ...] = ()
    malformed: bool = False


def find_calls(reply: str, tools: Container[str]) -> list[ToolCall]:
    """Returns the tool calls in a reply: those in tags after its thinking, or the whole reply if it is a call.

    Untagged text that is not a call is a final answer, and gives an empty list.
    """
    text = reply.rpartition("</think>")[2]
    blocks = _TAGGED.findall(text) or [found[0] for found in _FUNCTION.finditer(text)]
    if blocks:
        return [call for block in blocks for call in _read(block.strip()) or [ToolCall(malformed=True)]]
    calls = _read(whole := _WRAPPING.sub("", text.strip()).strip())
    if not calls and (begun := _BEGUN.match(whole)) and (begun[1] or begun[2]) in tools:
        return [ToolCall(malformed=True)]
    return calls if whole.lstrip("[ \n").startswith("{") or any(call.name in tools for call in calls) else []


def _read(text: str) -> list[ToolCall]:
    """Parses text that consists only of tool calls. Returns an empty list for any other text."""
    if found := _FUNCTION.fullmatch(text):
        named = dict(_PARAMETER.findall(found[2]))
        arguments = named or unpack(found[2].strip() or "{}")
        return [ToolCall(found[1], arguments)] if isinstance(arguments, dict) else []
    try:
        if isinstance(value := unpack(text), list | dict):
            return [_from_json(one) for one in (value if isinstance(value, list) else [value])]
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(text[:_LONGEST_EXPRESSION], mode="eval").body
        return [_from_python(one) for one in (body.elts if isinstance(body, ast.List) else [body])]
    except (ValueError, SyntaxError, TypeError, KeyError, AttributeError, RecursionError, MemoryError):
        return []


def _from_json(value: Any) -> ToolCall:
    value = value.get("function", value)
    arguments = unpack(value["arguments" if "arguments" in value else "parameters"])
    if not isinstance(value["name"], str) or not isinstance(arguments, dict):
        raise ValueError
    return ToolCall(value["name"], arguments)


def _from_python(node: ast.expr) -> ToolCall:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and all(one.arg for one in node.keywords)):
        raise ValueError
    arguments = {str(one.arg): _literal(one.value) for one in node.keywords}
    return ToolCall(node.func.id, arguments, tuple(map(_literal, node.args)))


def _literal(node: ast.expr) -> Any:
    return json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)  # a name may be true or null
