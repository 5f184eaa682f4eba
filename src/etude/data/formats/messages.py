"""Converts the common ways of writing a conversation into a list of messages with `role` and `content`."""

import re
from typing import Any

from etude.chat.image_marks import MARK
from etude.data.columns import MISSING, is_blank, look_up
from etude.data.rows import RowError
from etude.errors import did_you_mean
from etude.system.literals import unpack
from etude.types import Message

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"observation": "tool", "tool_response": "tool"}
_MESSAGES_AS_TEXT = re.compile(
    r"""(?s)\s*\[\s*\{(?=.*["'](?:role|from)["']\s*:\s*["'](?:system|user|human|assistant|gpt)["']).*\}\s*\]\s*"""
)
_EXAMPLE = '[{"role": "user", "content": "..."}]'

TEXT_AND_IMAGES_ONLY = "Etude trains on text and images only. Remove the rows that have them."


def is_conversation(value: Any) -> bool:
    """True if a value is a message, a list of messages, or text that spells out such a list."""
    if isinstance(value, str):
        return _MESSAGES_AS_TEXT.fullmatch(value) is not None
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    return any(
        str(look_up(first, speaker)).strip().lower() in _ROLES and look_up(first, words) is not MISSING
        for speaker, words in (("role", "content"), ("from", "value"))
    )


def is_image_part(part: Any) -> bool:
    kind = (part.get("type") or ("image" if part.get("image") else None)) if isinstance(part, dict) else None
    return kind in ("image", "image_url", "input_image")


def read_messages(value: Any, column: str) -> list[Message]:
    turns = [value] if isinstance(value, dict) and is_conversation(value) else unpack(value)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RowError(
            f"{column} should hold text or messages like {_EXAMPLE}, but holds {str(value)[:60]!r}. "
            "Write one task a row, or name another column in data.prompt_key."
        )
    return [message for turn in turns for message in _read_turn(turn, column)]


def read_history(value: Any) -> list[Message]:
    """Reads a `history` column, which holds earlier turns as messages or as pairs of a question and its reply."""
    if is_conversation(value):
        return read_messages(value, "history")
    pairs = unpack(value)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RowError('history should hold pairs like [["question", "reply"]]. Fix it, or rename the column.')
    return [
        {"role": role, "content": _read_content(content, "history")}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _read_turn(turn: dict[str, Any], column: str) -> list[Message]:
    # Parquet gives every message the keys of all the others, as nulls.
    fields = {key.strip().lower(): value for key, value in turn.items() if value is not None}
    if "human" in fields:
        sides = [(role, fields[key]) for key, role in (("human", "user"), ("assistant", "assistant")) if key in fields]
        return [{"role": role, "content": _read_content(content, column)} for role, content in sides]
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if not isinstance(role, str) or (content is None and _ROLES.get(role.strip().lower()) != "assistant"):
        raise RowError(f"a message in {column} has no {'content' if role else 'role'}. Write it like {_EXAMPLE}.")
    if role.strip().lower() not in _ROLES:
        raise RowError(f"a message in {column} has the unknown role {role[:40]!r}. {did_you_mean(role, _ROLES)}")
    if isinstance(fields.get("tool_calls"), list):
        fields["tool_calls"] = _as_templates_take(fields["tool_calls"])
    return [{"role": _ROLES[role.strip().lower()], "content": _read_content(content, column), **fields}]


def _as_templates_take(calls: Any) -> Any:
    """Returns tool calls as chat templates expect them.

    Arguments that OpenAI writes as JSON text become a mapping, and the nulls that Parquet fills in are removed.
    """
    if isinstance(calls, list):
        return list(map(_as_templates_take, calls))
    if not isinstance(calls, dict):
        return calls
    filled = {key: value for key, value in calls.items() if value is not None}
    return {
        key: unpack(one) if key == "arguments" and isinstance(one, str) else _as_templates_take(one)
        for key, one in filled.items()
    }


def _read_content(content: Any, column: str) -> str:
    if isinstance(content, str):
        return content
    if is_blank(content):
        return ""
    if isinstance(content, int | float):
        return str(content)
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if is_image_part(part):
            texts.append(MARK)
            continue
        kind = part.get("type") or "text" if isinstance(part, dict) else "text"
        if kind not in ("text", "input_text", "output_text"):
            raise RowError(f"a message in {column} has {kind} parts, and {TEXT_AND_IMAGES_ONLY}")
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise RowError(f"the content of a message in {column} is not text. Write it like {_EXAMPLE}.")
        texts.append(text)
    return "".join(texts)
