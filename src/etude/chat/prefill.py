"""Finds the start of a reply that a rendered prompt already holds: an open thought, or a message to continue."""

import re

from etude.chat.literal_text import unguarded
from etude.types import Message

_OPEN_THOUGHT = re.compile(r"(?:<(?:think|thinking|thought|reasoning|seed:think)>|\[THINK\]|<\|channel>thought)\s*\Z")


def prefill_of(messages: list[Message], text: str) -> str:
    """Returns the start of the reply that the prompt `text` already holds."""
    begun: str = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
    if not text.endswith(begun):  # The template trimmed it.
        begun = begun.strip()
    return open_thought(text.removesuffix(begun)) + unguarded(begun)


def open_thought(prompt: str) -> str:
    """Returns the end of a prompt if that opens a thought, and otherwise empty text."""
    return opened[0] if (opened := _OPEN_THOUGHT.search(prompt[-64:])) else ""
