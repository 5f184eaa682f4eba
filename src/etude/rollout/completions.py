"""Builds the messages that TRL would make of a completion, for rewards that were written for it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from etude.chat.thoughts import split_thoughts
from etude.chat.tool_calls import ToolCall, find_calls
from etude.types import Message

_FIRST_CALL = re.compile(r"\n?(?:<tool_call>|<function=)")


def parsed_message(tokenizer: Any, prompt: Sequence[int], tokens: Sequence[int]) -> Message | None:
    """Returns the message that the tokenizer's own response template reads, or None if it has none or fails."""
    if getattr(tokenizer, "response_template", None) is not None:
        with suppress(ValueError, TypeError):
            if message := tokenizer.parse_response(list(tokens), prefix=list(prompt)):
                return {**message, "content": (message.get("content") or "").removesuffix(tokenizer.eos_token or "")}
    return None


def message_with_calls(reply: str, written: str, parameters: Mapping[str, Sequence[str]]) -> Message:
    """Returns a turn of an episode with tools, with its thinking and its calls in fields of their own.

    `written` is the reply without its prefill, and `parameters` maps each tool to the names of its parameters.
    """
    parts = split_thoughts(reply)
    thinking, content = parts.thinking, parts.said.lstrip() if parts.thinking else parts.said
    if parts.unfinished_at is not None:
        thinking += re.sub(r"\A.*?[>\]]", "", reply[parts.unfinished_at :], count=1)
    calls = find_calls(reply, parameters) if parts.unfinished_at is None else []
    if any(call.malformed for call in calls):
        return {"role": "assistant", "content": written}
    message: Message = {"role": "assistant", "content": written if content == reply else content}
    if thinking.strip():
        message["reasoning_content"] = thinking.strip()
    if calls:
        first = _FIRST_CALL.search(message["content"])
        message["content"] = message["content"][: first.start()] if first else ""
        message["tool_calls"] = [_as_json(call, parameters.get(call.name, ())) for call in calls]
    return message


def _as_json(call: ToolCall, names: Sequence[str]) -> dict[str, Any]:
    arguments = dict(zip(names, call.positional, strict=False)) | call.arguments
    return {"type": "function", "function": {"name": call.name, "arguments": arguments}}
