"""Splits messages into what the page draws apart: thoughts, text, tool calls and tools' results."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from etude.chat.thoughts import THOUGHT_TAG, split_thoughts
from etude.chat.tool_calls import split_calls
from etude.types import Message


@dataclass(frozen=True)
class Piece:
    kind: Literal["said", "thought", "call", "result"]
    label: str
    text: str


def pieces_of(messages: Sequence[Message], tools: Collection[str] = ()) -> list[Piece]:
    """Returns the pieces of the messages, in order. `tools` names those whose calls may be written without tags."""
    known = {*tools, *(str(message["name"]) for message in messages if "name" in message)}
    pieces = [piece for message in messages for piece in _pieces(message, known)]
    is_plain = len(pieces) == 1 and pieces[0].kind == "said"
    return [Piece("said", "", pieces[0].text)] if is_plain else pieces


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _pieces(message: Message, tools: Collection[str]) -> Iterator[Piece]:
    role, text = str(message.get("role", "")), _text_of(message.get("content"))
    if role == "assistant":
        yield from list(_reply(message, text, tools)) or [Piece("said", role, "")]
    elif role == "tool" or message.get("name") in tools:  # some templates take a result only as a user's turn
        yield Piece("result", f"{message.get('name') or 'tool'} returns", text)
    else:
        yield Piece("said", role, text)


def _reply(message: Message, text: str, tools: Collection[str]) -> Iterator[Piece]:
    if thought := message.get("reasoning_content") or message.get("thinking"):
        yield Piece("thought", "thought", as_text(thought))
    parts, said = split_thoughts(text), text
    if parts.all_said != text and text.strip():
        said = parts.all_said.strip()
        if parts.thinking or parts.unfinished_at is None:
            yield Piece("thought", "thought", parts.thinking.strip())
    before, calls = split_calls(said, tools)
    if before:
        yield Piece("said", "assistant", before)
    if calls:  # shown as the model wrote them, since a reward may hang on their form
        names = ", ".join(call.name for call in calls if call.name)
        yield Piece("call", f"calls {names}" if names else "a call that cannot be read", said[len(before) :].strip())
    if parts.unfinished_at is not None:
        yield Piece("thought", "unfinished thought", THOUGHT_TAG.sub("", text[parts.unfinished_at :], count=1).strip())
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        yield Piece("call", f"calls {function.get('name')}", as_text(function.get("arguments", {})))


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(as_text(part.get("text", "<image>") if isinstance(part, dict) else part) for part in content)
    return "" if content is None else as_text(content)
