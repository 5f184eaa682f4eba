"""Keeps the spelling of a special token, where a row, a tool or a model wrote it, from becoming that token."""

import re
from collections.abc import Callable, Iterable, Sequence

from etude.types import Message

BREAK = "\ufdd0"
"""This Unicode noncharacter splits text into pieces that are tokenized separately. Putting it inside the spelling of a
special token makes that spelling tokenize as plain text.
"""

_CONTEXT = 32


def finder(spellings: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the first character of any of the spellings."""
    known = "|".join(re.escape(text) for text in spellings if len(text.strip()) > 1)
    return re.compile(f"(?={known or '(?!)'}).", re.DOTALL)


def guard(text: str, spellings: re.Pattern[str]) -> str:
    """Inserts a break into each spelling that a `finder` matches, so that it is tokenized as plain text."""
    return spellings.sub(lambda found: found[0] + BREAK, unguarded(text))


def unguarded(text: str) -> str:
    return text.replace(BREAK, "")


def unguarded_messages(messages: Sequence[Message]) -> tuple[Message, ...]:
    return tuple({**message, "content": unguarded(message["content"])} for message in messages)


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
