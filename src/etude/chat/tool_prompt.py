"""Writes tools, calls and results as plain messages, for a chat template that does not support tools."""

import json
from collections.abc import Sequence
from typing import Any

from etude.types import Message

_HOW_TO_CALL = 'To use a tool, write <tool_call>name(argument="value")</tool_call>. Tools:'


def in_plain_messages(messages: list[Message], tools: Sequence[dict[str, Any]], *, has_system: bool) -> list[Message]:
    """Returns the messages with calls as text, results as user messages, and the tools listed in the first message."""
    plain: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            calls = "\n".join(_written(call.get("function", call)) for call in message.get("tool_calls") or ())
            plain.append({"role": message["role"], "content": _joined(message["content"], calls, "\n")})
            continue
        result = _joined(_joined("<tool_response>", message["content"]), "</tool_response>")
        if index and messages[index - 1]["role"] == "tool":
            result = _joined(plain.pop()["content"], result, "\n")
        plain.append({"role": "user", "content": result})
    listing = "\n".join([_HOW_TO_CALL, *(_listed(tool["function"]) for tool in tools)])
    first = plain[0]
    if first["role"] == "system":
        return [first | {"content": _joined(first["content"], listing, "\n\n")}, *plain[1:]]
    if has_system:
        return [{"role": "system", "content": _joined(first["content"][:0], listing)}, *plain]
    return [first | {"content": _joined(listing, first["content"], "\n\n")}, *plain[1:]]


def _joined(first: Any, second: Any, gap: str = "") -> Any:
    """Joins two message contents, each of which may be text or a list of parts."""
    if isinstance(first, str) and isinstance(second, str):
        return gap.join(filter(None, (first, second)))
    sides = (first, gap if first and second else "", second)
    return [
        part for side in sides if side for part in ([{"type": "text", "text": side}] if isinstance(side, str) else side)
    ]


def _written(call: dict[str, Any]) -> str:
    given = call.get("arguments") or {}
    pairs = given.items() if isinstance(given, dict) else ()
    arguments = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in pairs)
    return f"<tool_call>{call.get('name')}({arguments})</tool_call>"


def _listed(function: dict[str, Any]) -> str:
    arguments, notes = [], []
    for name, schema in function["parameters"]["properties"].items():
        form = {key: value for key, value in schema.items() if key not in ("description", "default")}
        default = f" = {json.dumps(schema['default'])}" if "default" in schema else ""
        arguments.append(f"{name}: {form['type'] if form.keys() == {'type'} else json.dumps(form)}{default}")
        notes += [f"{name}: {schema['description']}"] if "description" in schema else []
    notes += [f"$defs: {json.dumps(defined)}"] if (defined := function["parameters"].get("$defs")) else []
    return " ".join([f"{function['name']}({', '.join(arguments)})", function["description"], *notes]).rstrip()
