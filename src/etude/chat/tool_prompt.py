"""Writes tools, calls and results as plain text, for whichever of them a chat template does not write itself."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from etude.chat.tool_schemas import Schema
from etude.types import Message

CallWriter: TypeAlias = Callable[[Sequence[dict[str, Any]]], str]
"""Turns the `function` entries of a message's calls into text."""


def in_tags(calls: Sequence[dict[str, Any]]) -> str:
    """Writes calls in Etude's own form, which is short, and which small models pick up most easily."""
    return "\n".join(f"<tool_call>{_as_python(call)}</tool_call>" for call in calls)


def json_in_tags(calls: Sequence[dict[str, Any]]) -> str:
    return "\n".join(f"<tool_call>\n{_as_json(call)}\n</tool_call>" for call in calls)


def python_list(calls: Sequence[dict[str, Any]]) -> str:
    return f"<|tool_call_start|>[{', '.join(map(_as_python, calls))}]<|tool_call_end|>"


def json_list(calls: Sequence[dict[str, Any]]) -> str:
    return f"<|tool_call|>[{', '.join(map(_as_json, calls))}]<|/tool_call|>"


WRITERS: dict[str, CallWriter] = {
    "<tool_call>": json_in_tags,  # SmolLM3
    "List of tools: ": python_list,  # LFM2
    "<|tool|>": json_list,  # Phi-4
}
"""Some templates list tools but leave calls to the content. This maps a sign in such a listing to the calls' form."""


def with_listing(messages: list[Message], tools: Sequence[Schema], example: str, *, has_system: bool) -> list[Message]:
    """Returns the messages with the tools listed in the first, and an `example` of a call."""
    listing = "\n".join([f"To use a tool, write {example}. Tools:", *(_listed(tool["function"]) for tool in tools)])
    first = messages[0]
    if first["role"] == "system":
        return [first | {"content": joined(first["content"], listing, "\n\n")}, *messages[1:]]
    if has_system:
        return [{"role": "system", "content": joined(first["content"][:0], listing)}, *messages]
    return [first | {"content": joined(listing, first["content"], "\n\n")}, *messages[1:]]


def as_user_message(results: Sequence[Message]) -> Message:
    content: Any = ""
    for result in results:
        content = joined(content, joined(joined("<tool_response>", result["content"]), "</tool_response>"), "\n")
    return {"role": "user", "content": content}


def joined(first: Any, second: Any, gap: str = "") -> Any:
    """Joins two message contents, each of which may be text or a list of parts."""
    if isinstance(first, str) and isinstance(second, str):
        return first + gap * bool(first and second) + second
    first, second = ([] if is_empty(side) else side for side in (first, second))
    first, second = ([{"type": "text", "text": side}] if isinstance(side, str) else side for side in (first, second))
    if not first or not second:
        return [*first, *second]
    # Some templates put a space between parts, so the two texts that meet become one.
    last, following = (part.get("text", "") for part in (first[-1], second[0]))
    middle = [{"type": "text", "text": text} for text in [last + gap + following] if text]
    return [*(first[:-1] if "text" in first[-1] else first), *middle, *(second[1:] if "text" in second[0] else second)]


def is_empty(content: Any) -> bool:
    return not content or content == [{"type": "text", "text": ""}]


def ends_a_line(content: Any) -> bool:
    text: str = content if isinstance(content, str) else "".join(part.get("text", "") for part in content[-1:])
    return text.endswith("\n")


def _as_python(call: dict[str, Any]) -> str:
    pairs = call["arguments"].items()
    return f"{call['name']}({', '.join(f'{name}={json.dumps(value, ensure_ascii=False)}' for name, value in pairs)})"


def _as_json(call: dict[str, Any]) -> str:
    return json.dumps({"name": call["name"], "arguments": call["arguments"]}, ensure_ascii=False)


def _listed(function: dict[str, Any]) -> str:
    arguments, notes = [], []
    for name, schema in function["parameters"]["properties"].items():
        form = {key: value for key, value in schema.items() if key not in ("description", "default", "title")}
        default = f" = {json.dumps(schema['default'])}" if "default" in schema else ""
        arguments.append(f"{name}: {form['type'] if form.keys() == {'type'} else json.dumps(form)}{default}")
        notes += [f"{name}: {schema['description']}"] if "description" in schema else []
    notes += [f"$defs: {json.dumps(defined)}"] if (defined := function["parameters"].get("$defs")) else []
    return " ".join([f"{function['name']}({', '.join(arguments)})", function["description"], *notes]).rstrip()
