"""Keeps the spelling of a special token, where a row, a tool or a model wrote it, from becoming that token."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from etude.types import Message

BREAK = "\ufdd0"
"""This Unicode noncharacter splits text into pieces that are tokenized separately. Putting it inside the spelling of a
special token makes that spelling tokenize as plain text.
"""

_CONTEXT = 32


def finder(spellings: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the first character of any of the spellings."""
    if not (known := [text for text in spellings if len(text.strip()) > 1]):
        return re.compile("(?!)")
    # Some tokenizers have a thousand special tokens, so they are tried only where one of their first characters stands.
    firsts = re.escape("".join({text[0] for text in known}))
    return re.compile(f"[{firsts}](?<=(?={'|'.join(map(re.escape, known))}).)", re.DOTALL)


def guard(text: str, spellings: re.Pattern[str]) -> str:
    """Inserts a break into each spelling that a `finder` matches, so that it is tokenized as plain text."""
    return spellings.sub(lambda found: found[0] + BREAK, unguarded(text))


def unguarded(text: str) -> str:
    return text.replace(BREAK, "")


def guarded_message(message: Message, spellings: re.Pattern[str]) -> Message:
    """Guards every text in a message, since templates also show its thinking and the arguments of its tool calls."""
    return {**with_texts_changed(message, lambda text: guard(text, spellings)), "role": message["role"]}


def unguarded_messages(messages: Sequence[Message]) -> tuple[Message, ...]:
    return tuple(with_texts_changed(message, unguarded) for message in messages)


def with_texts_changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: with_texts_changed(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_texts_changed(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def tokens_of(texts: list[str], encode: Callable[[list[str]], list[list[int]]]) -> list[list[int]]:
    """Tokenizes texts that may hold breaks. `encode` tokenizes plain texts, and adds no token of its own."""
    pieces = [text.split(BREAK) for text in texts]
    firsts = encode([first for first, *_ in pieces])
    return [
        [*tokens, *(token for piece in rest for token in tokens_after("\n", piece, encode))]
        for tokens, (_, *rest) in zip(firsts, pieces, strict=True)
    ]


def tokens_after(before: str, text: str, encode: Callable[[list[str]], list[list[int]]]) -> list[int]:
    """Tokenizes `text` as a continuation of `before`, since many tokenizers add a space before a first word."""
    first, *rest = text.split(BREAK)
    context = before[-_CONTEXT:].rpartition(BREAK)[2]
    start, joined, alone = encode([context, context + first, first])
    tokens = joined[len(start) :] if joined[: len(start)] == start else alone
    return [*tokens, *(token for piece in rest for token in tokens_after("\n", piece, encode))]
