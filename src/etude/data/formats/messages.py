"""Converts the common ways of writing a conversation into a list of messages with `role` and `content`."""

import json
import math
import re
from typing import Any

from etude.chat.image_marks import MARK
from etude.chat.transcripts import WEIGHT_KEYS
from etude.data.columns import MISSING, is_blank, look_up
from etude.data.rows import RowError
from etude.errors import did_you_mean
from etude.system.literals import unpack
from etude.types import Message

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"observation": "tool", "tool_response": "tool", "function": "tool", "function_response": "tool"}
_CALLING_ROLES = ("function_call", "tool_call")
"""ShareGPT and ms-swift give a tool call a message of its own, whose content is the call as JSON."""
_ROLES |= dict.fromkeys(_CALLING_ROLES, "assistant")
_MESSAGES_AS_TEXT = re.compile(
    r"""(?s)\s*\[\s*\{(?=.*["'](?:role|from)["']\s*:\s*["'](?:system|user|human|assistant|gpt)["']).*\}\s*\]\s*"""
)
_EXAMPLE = '[{"role": "user", "content": "..."}]'
_CALL_EXAMPLE = '{"name": "add", "arguments": {"a": 1}}'
_TEXT_PARTS = ("text", "input_text", "output_text")
_THOUGHT_PARTS = ("reasoning", "thinking")
_CALL_PARTS = ("tool_call",)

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
    messages: list[Message] = []
    for turn in turns:
        for message in _read_turn(turn, column):
            if _role_of(turn) in _CALLING_ROLES and messages and messages[-1]["role"] == "assistant":
                calls = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
                messages[-1] = message | messages[-1] | {"tool_calls": calls}
            else:
                messages.append(message)
    return messages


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
    for key in filter(fields.__contains__, WEIGHT_KEYS):
        if key != "loss_scale" and not (isinstance(fields[key], int | float) and 0 <= fields[key] < math.inf):
            raise RowError(f"the {key} of a message in {column} is {str(fields[key])[:40]!r}, not a number from 0 up.")
    calls = unpack(fields.pop("function_call", None) or fields.pop("tool_calls", None))
    if role.strip().lower() in _CALLING_ROLES:
        content, calls = _thought_and_calls(content)
    elif isinstance(content, list):
        thoughts, called = (_parts(content, kinds) for kinds in (_THOUGHT_PARTS, _CALL_PARTS))
        content = [part for part in content if part not in (*thoughts, *called)]
        if thoughts:
            fields["reasoning_content"] = "".join(str(_text_of(part) or "") for part in thoughts)
        calls = calls or [unpack(part.get("value") or part.get("tool_call") or part) for part in called]
    if calls:
        fields["tool_calls"] = [_read_call(call, column) for call in (calls if isinstance(calls, list) else [calls])]
    elif role.strip().lower() in _CALLING_ROLES:
        raise RowError(f"a {role} message in {column} holds no call. Write it like {_CALL_EXAMPLE}.")
    role = _ROLES[role.strip().lower()]
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return [{"role": role, "content": _read_content(content, column), **fields}]


def _role_of(turn: dict[str, Any]) -> str:
    return str(next((role for key in ("role", "from") if not is_blank(role := look_up(turn, key))), "")).strip().lower()


def _thought_and_calls(content: Any) -> tuple[str, Any]:
    """Splits the content of a calling message into the thought that it may begin with, and its calls."""
    if not isinstance(content, str):
        return "", content
    thought, closing, rest = (
        content.rpartition("</think>") if content.lstrip().startswith("<think>") else ("", "", content)
    )
    tagged = re.findall(r"(?s)<tool_call>(.*?)</tool_call>", rest) if rest.lstrip().startswith("<") else []
    return thought + closing, list(map(unpack, tagged)) or unpack(rest)


def _read_call(call: Any, column: str) -> dict[str, Any]:
    call = _as_templates_take(unpack(call))
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and "arguments" not in function and "parameters" in function:
        function["arguments"] = unpack(function.pop("parameters"))
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RowError(f"a tool call in {column} is {str(call)[:60]!r}. Write it like {_CALL_EXAMPLE}.")
    if not isinstance(function.get("arguments") or {}, dict):
        raise RowError(f"the arguments of a call to {function['name']} in {column} are not a JSON object. Fix the row.")
    function["arguments"] = function.get("arguments") or {}
    return dict(call) if "function" in call else {"type": "function", "function": function}


def _parts(content: list[Any], kinds: tuple[str, ...]) -> list[dict[str, Any]]:
    return [part for part in content if isinstance(part, dict) and part.get("type") in kinds]


def _is_parts(content: Any) -> bool:
    """True if a tool's result is made of text or image parts, and is not just data."""
    parts = content if isinstance(content, list) else [content]
    return bool(parts) and all(is_image_part(one) or (isinstance(one, dict) and _is_text_part(one)) for one in parts)


def _is_text_part(part: dict[str, Any]) -> bool:
    return part.get("type") in _TEXT_PARTS and isinstance(_text_of(part), str)


def _text_of(part: dict[str, Any]) -> Any:
    return next((part[key] for key in ("text", "value", "thinking", "reasoning") if part.get(key) is not None), None)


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
        if kind not in _TEXT_PARTS:
            raise RowError(f"a message in {column} has {kind} parts, and {TEXT_AND_IMAGES_ONLY}")
        text = _text_of(part) if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise RowError(f"the content of a message in {column} is not text. Write it like {_EXAMPLE}.")
        texts.append(text)
    return "".join(texts)
