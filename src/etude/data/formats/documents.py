"""Packs rows of plain text into tasks, for continued pretraining."""

import hashlib
from collections.abc import Iterable, Iterator

from etude.chat.prompts import PromptRenderer
from etude.chat.transcripts import DOCUMENTS
from etude.data.rows import Row
from etude.types import Task

_TITLE_CHARACTERS = 60


def packed(documents: Iterable[tuple[Row, str]], renderer: PromptRenderer, size: int) -> Iterator[tuple[Row, Task]]:
    """Yields tasks of at most `size` tokens to learn, each with the row in which it starts.

    A task holds its documents as separate sequences, so none attends to another. A document that fits a task stays
    whole. A longer one is split, and each piece starts with the last token of the one before, so that every token is
    learned exactly once.
    """
    pieces: list[list[int]] = []
    first: Row | None = None
    room = size
    for row, text in documents:
        tokens = renderer.document_tokens(text)
        for start in range(0, len(tokens) - 1, size):
            piece = list(tokens[start : start + size + 1])
            if first and len(piece) - 1 > room:
                yield first, _task(pieces, renderer)
                pieces, first, room = [], None, size
            pieces.append(piece)
            first, room = first or row, room - (len(piece) - 1)
    if first:
        yield first, _task(pieces, renderer)


def _task(pieces: list[list[int]], renderer: PromptRenderer) -> Task:
    """Returns a task whose prompt only names it, in logs and when training and validation are compared."""
    start = renderer.parser.text_of(pieces[0][:_TITLE_CHARACTERS])[:_TITLE_CHARACTERS]
    return Task(f"{start}… {hashlib.sha256(repr(pieces).encode()).hexdigest()[:12]}", extra={DOCUMENTS: pieces})
