"""Checks the `<image>` marks that say where images go in messages, and converts them for chat templates."""

from collections.abc import Sequence
from typing import Any, Protocol

from etude.system.text import count_of
from etude.types import Message

MARK = "<image>"


class ImageSpelling(Protocol):
    """Describes how a vision-language model writes an image into a prompt."""

    token: str
    """The chat template writes this placeholder token once for each image."""
    fenced_token: str
    """This is the placeholder token with any start and end tokens that a template would put around it."""
    reserved: tuple[str, ...]
    """These strings may appear in a prompt only where there is an image."""

    @property
    def fingerprint(self) -> str: ...

    def spell(self, sizes: Sequence[tuple[int, int]]) -> list[str]: ...


def placed(messages: list[Message], count: int, reserved: Sequence[str]) -> list[Message]:
    """Returns the messages with one mark for each of `count` images, or raises `ValueError`.

    If there are no marks, they are put at the start of the first user message.
    """
    for message in messages:
        if held := next((token for token in reserved if token != MARK and token in message["content"]), None):
            raise ValueError(f"the text holds {held}, which the model keeps for images. Write {MARK} in its place.")
    marks = sum(message["content"].count(MARK) for message in messages)
    if marks == count or (not count and MARK not in reserved):  # without images it may be text, such as SVG's tag
        return messages
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if marks or first is None:
        raise ValueError(
            f"the prompt has {count_of(marks, f'{MARK} mark')} for {count_of(count, 'image')}. Give one for each."
        )
    return [{**m, "content": MARK * count + m["content"]} if i == first else m for i, m in enumerate(messages)]


def as_parts(text: str, *, marked: bool) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(text.split(MARK) if marked else [text]):
        parts += [{"type": "image"}] * bool(index) + [{"type": "text", "text": piece}] * bool(piece)
    return parts or [{"type": "text", "text": ""}]


def cut_around_marks(text: str, size: int) -> str:
    """Truncates text to `size` characters, not counting image marks, and keeps every mark."""
    pieces = []
    for piece in text.split(MARK):
        pieces.append(piece[:size])
        size -= len(pieces[-1])
    return MARK.join(pieces)
