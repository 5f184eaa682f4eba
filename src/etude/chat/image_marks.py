"""`<image>` marks where a picture stands in a message. This puts the marks in order, and in a template's terms."""

from collections.abc import Sequence
from typing import Any, Protocol

from etude.system.text import count_of
from etude.types import Message

MARK = "<image>"


class ImageSpelling(Protocol):
    """How a vision-language model writes an image into a prompt."""

    token: str
    """What the chat template gives for each."""
    fenced_token: str
    """That, with any tokens that a template would put round it."""
    reserved: tuple[str, ...]
    """Text that may stand only where there is one."""

    @property
    def fingerprint(self) -> str: ...

    def spell(self, sizes: Sequence[tuple[int, int]]) -> list[str]: ...


def placed(messages: list[Message], count: int, reserved: Sequence[str]) -> list[Message]:
    """With a mark for each of `count` images. Where there is none, they go first. Raises `ValueError`."""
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
    """The first `size` characters, not counting marks, and every mark."""
    pieces = []
    for piece in text.split(MARK):
        pieces.append(piece[:size])
        size -= len(pieces[-1])
    return MARK.join(pieces)
