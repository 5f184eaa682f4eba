"""Finds a row's replies, for the algorithms that learn from a file's own."""

import math
from dataclasses import replace
from typing import Any

from etude.tasks.answers import as_text
from etude.tasks.columns import REJECTED_COLUMNS, REPLY_COLUMNS, is_blank, look_up
from etude.tasks.conversion import split_pair, with_context
from etude.tasks.layouts import Layout, label_as_flag
from etude.tasks.messages import is_conversation, read_messages
from etude.tasks.rows import Findings, Row, RowError, UnusableRow
from etude.types import Message, ReplyForm, Task

REPLIES = "etude/replies"
"""In a task's `extra`: for each reply its `turns`, and its `reward` and `margin` where it has them."""


def with_replies(
    task: Task, row: Row, layout: Layout, form: ReplyForm, answer_key: str | None, findings: Findings
) -> Task:
    """Raises `RowError` or `UnusableRow`."""
    columns = row.columns
    rejected = next((value for name in REJECTED_COLUMNS if not is_blank(value := look_up(columns, name))), None)
    if rejected is not None and not is_blank(look_up(columns, "chosen")):
        task, good, bad = _pair(task, columns, layout, rejected)
        findings.row_notes.add("{rows}: the replies are from chosen" + " and rejected" * (form != "reply"), row)
    else:
        source, good = _lone_reply(columns, layout, answer_key)
        findings.row_notes.add(f"{{rows}}: the reply is from {source}", row)
        bad = [] if rejected is None else _last_turns(_turns(rejected))

    verdict = label_as_flag(look_up(columns, "label"))
    replies: list[dict[str, Any]]
    if form == "reply":
        if verdict is False and layout.label_is_verdict and layout.answer != "label" and not bad:
            raise UnusableRow("the label marks the reply as bad")
        replies = [{"turns": good}]
    elif bad:
        if good == bad:
            raise UnusableRow("the two sides of the pair are equal")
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
    return replace(task, extra={**task.extra, REPLIES: replies})


def _speaks(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))


def _turns(value: Any) -> list[Message]:
    """Text keeps its spaces: after a bare prompt, a reply's first one is part of it."""
    if is_conversation(value):
        return read_messages(value, "the reply")
    return [{"role": "assistant", "content": value if isinstance(value, str) else as_text(value) or ""}]


def _last_turns(messages: list[Message]) -> list[Message]:
    """A reply may come with the conversation that led to it."""
    if messages[0]["role"] == "assistant":
        return messages
    asked = max(index for index, message in enumerate(messages) if message["role"] != "assistant")
    return messages[asked + 1 :]


def _pair(
    task: Task, columns: dict[str, Any], layout: Layout, rejected: Any
) -> tuple[Task, list[Message], list[Message]]:
    chosen = look_up(columns, "chosen")
    good, bad = _turns(chosen), _turns(rejected)
    whole_conversations = good[0]["role"] != "assistant" and good[0] == bad[0]
    if layout.prompt is None or whole_conversations:
        start, good_rest, bad_rest = split_pair(chosen, rejected)
        if layout.prompt and len(start) > 1:  # beside whole conversations, a prompt column often has just one turn
            task = replace(task, prompt=with_context(start, columns))
        return (task, good_rest, bad_rest) if isinstance(start, list) else (task, _turns(good_rest), _turns(bad_rest))
    prompt = look_up(columns, layout.prompt)
    if all(isinstance(text, str) and text.startswith(str(prompt)) for text in (chosen, rejected)):
        return task, _turns(chosen[len(prompt) :]), _turns(rejected[len(prompt) :])
    return task, _last_turns(good), _last_turns(bad)


def _lone_reply(columns: dict[str, Any], layout: Layout, answer_key: str | None) -> tuple[str, list[Message]]:
    """And where it is from. A whole reply is worth more here than the gold value that rewards are given."""
    asked = look_up(columns, layout.prompt or "")
    if not answer_key and layout.ends_in_reference and is_conversation(asked):
        last = read_messages(asked, layout.prompt or "")[-1]
        if _speaks(last):
            return "the last assistant turn", [last]
    for name in [answer_key] if answer_key else [*REPLY_COLUMNS, "solution", layout.answer]:
        if name and name != layout.prompt and not is_blank(value := look_up(columns, name)):
            return name, _last_turns(_turns(value))
    raise UnusableRow("there is no reply. End the messages with an assistant's, or name its column in data.answer_key")


def _margin(columns: dict[str, Any]) -> dict[str, float]:
    if is_blank(value := look_up(columns, "margin")):
        return {}
    try:
        if math.isfinite(margin := float(value)):
            return {"margin": margin}
    except (TypeError, ValueError):
        pass
    raise RowError(f"the margin is {str(value)[:40]!r}, not a number. Mend it, or rename the column.")
