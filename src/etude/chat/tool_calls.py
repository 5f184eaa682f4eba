"""Finds the tool calls in a reply, in the form of any model family."""

import json
import re
import warnings
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

from etude.chat.call_syntaxes import ToolCall, literal, read_calls, with_whole_characters
from etude.chat.thoughts import split_thoughts
from etude.system.literals import unpack

__all__ = ["CALL_MARKERS", "ToolCall", "as_message_field", "find_calls", "split_calls", "with_types"]

# Maps the text that opens a block of calls to the text that closes it. A block also ends where the next one opens.
_BLOCKS = {
    "<tool_call>": "</tool_call>",
    "<|tool_call>": "<tool_call|>",
    "<|tool_call|>": "<|/tool_call|>",
    "<|tool_call_start|>": "<|tool_call_end|>",
    "<function_calls>": "</function_calls>",
    "<atem:function_calls>": "</atem:function_calls>",
    "<seed:tool_call>": "</seed:tool_call>",
    "<｜DSML｜ calls>": "</｜DSML｜ calls>",
    "<｜DSML｜function_calls>": "</｜DSML｜function_calls>",
    "<｜tool▁call▁begin｜>": "<｜tool▁call▁end｜>",
    "[TOOL_CALLS]": "[/TOOL_CALLS]",
}
_AROUND_BLOCKS = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_WITHIN_BLOCKS = ("[ARGS]", "[CALL_ID]", "<｜tool▁sep｜>", "｜DSML｜", '<|"|>', "<arg_key>", "</arg_key>")

CALL_MARKERS = frozenset([*_BLOCKS, *_BLOCKS.values(), *_AROUND_BLOCKS, *_WITHIN_BLOCKS, "<arg_value>", "</arg_value>"])
"""A decoded reply keeps these even where they are special tokens, since its calls could not be read without them."""

_OPENING = re.compile("|".join(map(re.escape, _BLOCKS)))
_FUNCTION = re.compile(r"<function=[\w.-]+>.*?(?:</function>|\Z)", re.DOTALL)
_WRAPPING = re.compile(r"\A(?:<\|python_tag\|>|```\w*)|```\Z")
_BEGUN = re.compile(r'\[?\s*(?:\{\s*"name"\s*:\s*"([\w.-]+)"|(\w+)\(\w+=)')
_TEXT_TYPE = re.compile(r"(?i)(?!list|dict|tuple|set).*str")  # some data sets write Python's types, like List[str]
_LONGEST_SCALAR = 100


def find_calls(reply: str, tools: Container[str]) -> list[ToolCall]:
    """Returns the tool calls that a reply makes outside its thinking."""
    return split_calls(split_thoughts(reply).all_said, tools)[1]


def split_calls(said: str, tools: Container[str]) -> tuple[str, list[ToolCall]]:
    """Returns the text before the first call, and the calls: those in tags, or the whole text if it is a call.

    Untagged text that is not a call is a final answer, and has no calls.
    """
    if first := _OPENING.search(said):
        inside = said[first.end() :].split(first[0])
        blocks = [block.partition(_BLOCKS[first[0]])[0] for block in inside]
    elif first := _FUNCTION.search(said):
        blocks = _FUNCTION.findall(said)
    if first:
        calls = [call for block in blocks for call in read_calls(block.strip()) or [ToolCall(malformed=True)]]
        return said[: first.start()].removesuffix(_AROUND_BLOCKS[0]).rstrip(), calls
    calls = read_calls(whole := _WRAPPING.sub("", said.strip()).strip(), tagged=False)
    if not calls and (begun := _BEGUN.match(whole)) and (begun[1] or begun[2]) in tools:
        return "", [ToolCall(malformed=True)]
    is_call = calls and (whole.lstrip("[ \n").startswith("{") or any(call.name in tools for call in calls))
    return ("", calls) if is_call else (said, [])


def with_types(arguments: Mapping[str, Any], properties: Mapping[str, Any]) -> dict[str, Any]:
    """Converts arguments that were written as text, as some formats write them all, to the types of their schemas."""

    def converted(value: Any, schema: Any) -> Any:
        if not isinstance(value, str) or not isinstance(schema, dict) or _may_be_text(schema):
            return value
        with suppress(ValueError, SyntaxError, TypeError), warnings.catch_warnings(action="ignore"):
            if len(value) <= _LONGEST_SCALAR:
                return with_whole_characters(json.loads(json.dumps(literal(value.strip()))))
        return with_whole_characters(unpack(value))

    return {name: converted(value, properties.get(name)) for name, value in arguments.items()}


def as_message_field(call: ToolCall, properties: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a call as an entry of a message's `tool_calls`. `properties` holds the schemas of its parameters."""
    arguments = dict(zip(properties, call.positional, strict=False)) | call.arguments
    return {"type": "function", "function": {"name": call.name, "arguments": with_types(arguments, properties)}}


def _may_be_text(schema: Mapping[str, Any]) -> bool:
    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else []

    options = listed(schema.get("anyOf")) or listed(schema.get("oneOf")) or [schema]
    return any(
        _TEXT_TYPE.match(str(one.get("type", ""))) or any(isinstance(value, str) for value in listed(one.get("enum")))
        for one in options
        if isinstance(one, dict)
    )
