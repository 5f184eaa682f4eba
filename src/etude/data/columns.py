"""Lists the column names that other trainers use, and looks up a column's value in a row."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Final

from etude.system.literals import unpack

# Each tuple is in order of preference.
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", *CONVERSATION_COLUMNS, "problem", "question", "instruction", "query")
FALLBACK_PROMPT_COLUMNS = ("input", "text")
"""These columns often hold something else, so they are used only if there is no other prompt column."""
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "final_answer", "solution", "target")
REPLY_COLUMNS = ("completion", "response", "output", "chosen", "chosen_messages")
"""These columns hold a whole reference reply, which serves as the answer if there is no answer column."""
CHOSEN_COLUMNS = ("chosen", "chosen_messages")
REJECTED_COLUMNS = ("rejected", "rejected_response", "rejected_messages")
IMAGE_COLUMNS = ("images", "image")
UNREAD_MEDIA_COLUMNS = ("videos", "video", "audios", "audio")

MISSING: Final = object()


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Normalizes a column name, so that `Ground Truth ` and `ground_truth` are equal."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@lru_cache(maxsize=1024)
def _by_folded_name(names: tuple[str, ...]) -> dict[str, str]:
    return {fold(name): name for name in reversed(names)}


def spelling(columns: Mapping[str, Any], name: str) -> str | None:
    """Returns the key of `columns` that matches `name` after normalizing, or None."""
    return name if name in columns else _by_folded_name(tuple(columns)).get(fold(name))


def look_up(columns: Mapping[str, Any], key: str) -> Any:
    """Returns the value of a column, or of a nested field such as `extra_info.answer` or `answers.0`, or `MISSING`."""
    if (name := spelling(columns, key)) is not None:
        return columns[name]
    if "." not in key:
        return MISSING
    value: Any = columns
    for step in key.split("."):
        value = unpack(value)
        if value is None:
            return None
        if isinstance(value, Mapping) and (name := spelling(value, step)) is not None:
            value = value[name]
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return MISSING
    return value


def first_filled(columns: Mapping[str, Any], keys: Iterable[str]) -> Any:
    """Returns the value of the first of these columns that is not blank, or None."""
    return next((value for key in keys if not is_blank(value := look_up(columns, key))), None)


def is_blank(value: Any) -> bool:
    """True if a cell is empty, in any of the ways that tables write that. 0 and false are not empty."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value is MISSING or value != value or value == []
