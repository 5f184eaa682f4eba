"""Finds the replies in a row, for the offline algorithms that train on them."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from etude.chat.transcripts import REPLIES, ReplySettings
from etude.config.data import DataConfig
from etude.data.columns import (
    CHOSEN_COLUMNS,
    CONVERSATION_COLUMNS,
    REJECTED_COLUMNS,
    REPLY_COLUMNS,
    first_filled,
    is_blank,
    look_up,
)
from etude.data.formats.answers import as_text
from etude.data.formats.conversion import check_characters, split_pair, with_context
from etude.data.formats.layouts import Layout, label_as_flag
from etude.data.formats.messages import is_conversation, read_messages
from etude.data.rows import Findings, Row, RowError
from etude.errors import UnusableRow
from etude.types import Message, Task, as_messages

_LAST_TURN = "the last assistant turn"


def with_replies(
    task: Task, row: Row, layout: Layout, reading: ReplySettings, config: DataConfig, findings: Findings
) -> Task:
    """Returns the task with the row's replies added to its `extra`. Raises `RowError` or `UnusableRow`."""
    columns, form = row.columns, reading.form
    rejected = first_filled(columns, REJECTED_COLUMNS)
    if (
        rejected is not None
        and first_filled(columns, CHOSEN_COLUMNS) is not None
        and not (form == "reply" and config.answer_key)
    ):
        source = "chosen" + " and rejected" * (form != "reply")
        task, good, bad = _pair(task, columns, layout, rejected)
    else:
        source, whole = _lone_reply(columns, layout, config.answer_key)
        context, good = _context_and_reply(whole)
        task = _with_prompt(task, context, columns)
        context, bad = ([], []) if rejected is None or form == "reply" else _context_and_reply(_turns(rejected))
        if context and _said(context) != _said(task.prompt):
            raise UnusableRow("the rejected conversation differs from the chosen one before its last reply")
    if reading.earlier_turns and any(message["role"] == "assistant" for message in as_messages(task.prompt)):
        source = "every assistant turn" if source == _LAST_TURN else f"{source}, and every earlier assistant turn"
    findings.row_notes.add(f"{{rows}}: what is learned is from {source}", row)

    label = look_up(columns, "label")
    verdict = None if source == "label" else label_as_flag(label)
    replies: list[dict[str, Any]]
    if form == "reply":
        # If the labels include other numbers, 0 is a class and does not mark the reply as bad.
        if verdict is False and rejected is None and (layout.label_is_verdict or str(label).strip().isalpha()):
            raise UnusableRow("the label marks the reply as bad")
        replies = [{"turns": good}]
    elif bad:
        replies = [{"turns": good, "reward": 1.0} | _margin(columns), {"turns": bad, "reward": 0.0}]
    elif form == "pair":
        raise UnusableRow(
            "there is no pair. This algorithm needs chosen and rejected, or a reply and rejected_response"
        )
    elif verdict is None:
        raise UnusableRow("there is no label of true or false, and no rejected reply. KTO needs one or the other")
    else:
        replies = [{"turns": good, "reward": float(verdict)}]
    if not all(any(map(_speaks, reply["turns"])) for reply in replies):
        raise UnusableRow("a reply has no assistant turn that says anything")
    check_characters([json.dumps(replies, ensure_ascii=False, default=str)], "a reply")
    for doubt in _doubts(task, [reply["turns"] for reply in replies], config):
        findings.row_warnings.add(f"{{rows}}: {doubt}", row)
    return replace(task, extra={**task.extra, REPLIES: replies})


def _doubts(task: Task, replies: list[list[Message]], config: DataConfig) -> Iterator[str]:
    if not isinstance(task.prompt, str):
        return
    if len(replies) > 1 and all(turns[0]["content"].startswith(task.prompt) for turns in replies):
        yield "both replies begin with the prompt, and are learned whole. If they repeat it, remove the prompt column."
    if task.prompt.endswith("\nAssistant:") and config.chat_template != "off":
        yield "the prompt is a transcript, which a chat template makes one user message. Set data.chat_template=off."


def _speaks(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))


def _said(prompt: str | list[Message]) -> list[str]:
    return [prompt] if isinstance(prompt, str) else [one["content"] for one in prompt if one["role"] != "system"]


def _turns(value: Any) -> list[Message]:
    """Returns a reply as messages.

    Text is not stripped, because after a bare prompt a leading space is part of the reply.
    """
    if is_conversation(value):
        return read_messages(value, "the reply")
    return [{"role": "assistant", "content": value if isinstance(value, str) else as_text(value) or ""}]


def _context_and_reply(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Splits messages into the conversation that led to the reply, if it is included, and the reply itself."""
    if messages[0]["role"] == "assistant":
        return [], messages
    start = 1 + max(index for index, message in enumerate(messages) if message["role"] != "assistant")
    return messages[:start], messages[start:]


def _with_prompt(task: Task, context: list[Message], columns: dict[str, Any]) -> Task:
    """Returns the task with `context` as its prompt, if that has several turns.

    Beside a whole conversation, a prompt column often holds just one of its turns.
    """
    return replace(task, prompt=with_context(context, columns)) if len(context) > 1 else task


def _pair(
    task: Task, columns: dict[str, Any], layout: Layout, rejected: Any
) -> tuple[Task, list[Message], list[Message]]:
    chosen = first_filled(columns, CHOSEN_COLUMNS)
    good, bad = _turns(chosen), _turns(rejected)
    if layout.prompt is None or good[0]["role"] != "assistant" != bad[0]["role"]:
        start, good_rest, bad_rest = split_pair(chosen, rejected)
        if isinstance(start, str):
            return task, _turns(good_rest), _turns(bad_rest)
        if not _said(start):
            raise UnusableRow("the two conversations of the pair begin differently")
        return _with_prompt(task, start, columns), good_rest, bad_rest
    (context, good), (other_context, bad) = _context_and_reply(good), _context_and_reply(bad)
    return _with_prompt(task, context or other_context, columns), good, bad


def _lone_reply(columns: dict[str, Any], layout: Layout, answer_key: str | None) -> tuple[str, list[Message]]:
    """Returns where a row's single reply comes from, and the reply.

    A whole reply is preferred to the gold answer that rewards are given.
    """
    asked = look_up(columns, layout.prompt or "")
    if not answer_key and layout.ends_in_reference and is_conversation(asked):
        last = read_messages(asked, layout.prompt or "")[-1]
        if _speaks(last):
            return _LAST_TURN, [last]
    for name in [answer_key] if answer_key else [*REPLY_COLUMNS, *CONVERSATION_COLUMNS, "solution", layout.answer]:
        if name and name != layout.prompt and not is_blank(value := look_up(columns, name)):
            return name, _turns(value)
    raise UnusableRow("there is no reply. End the messages with an assistant's, or name its column in data.answer_key")


def _margin(columns: dict[str, Any]) -> dict[str, float]:
    if is_blank(value := look_up(columns, "margin")):
        return {}
    try:
        if math.isfinite(margin := float(value)):
            return {"margin": margin}
    except (TypeError, ValueError):
        pass
    raise RowError(f"the margin is {str(value)[:40]!r}, not a number. Fix it, or rename the column.")
