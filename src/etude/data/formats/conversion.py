"""Converts a row to a task, once the file's layout is known."""

import os
import re
from typing import Any

from etude.data.columns import (
    CHOSEN_COLUMNS,
    IMAGE_COLUMNS,
    MISSING,
    REJECTED_COLUMNS,
    UNREAD_MEDIA_COLUMNS,
    first_filled,
    fold,
    is_blank,
    look_up,
    spelling,
)
from etude.data.formats.answers import as_text, gsm8k_value, read_answer
from etude.data.formats.layouts import Layout, label_as_flag
from etude.data.formats.messages import TEXT_AND_IMAGES_ONLY, is_conversation, read_history, read_messages
from etude.data.rows import Findings, Row, RowError
from etude.errors import UnusableRow
from etude.system.literals import unpack
from etude.system.text import HALF_CHARACTER
from etude.types import Message, Task, as_messages


def convert(row: Row, layout: Layout, where: str, findings: Findings) -> Task:
    """Returns the row's task, or raises `RowError` or `UnusableRow`. Its id is `where`, so that errors name the row."""
    columns = row.columns
    prompt_column = spelling(columns, layout.prompt) if layout.prompt else None
    image_columns = (fold(layout.image),) if layout.image else IMAGE_COLUMNS
    extra = {}
    for name, value in columns.items():
        if fold(name) in UNREAD_MEDIA_COLUMNS and name != prompt_column:
            if not is_blank(unpack(value)):
                raise RowError(f"the row has {name}, and {TEXT_AND_IMAGES_ONLY} If it is not needed, rename it.")
        elif name != prompt_column and fold(name) not in image_columns:
            extra[name] = value

    prompt, reference = _read_prompt(columns, layout)
    prompt = with_context(prompt, extra)
    _check_prompt(prompt)
    if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        note = "{rows}: the model continues a last assistant turn (with data.layout: messages, that is the answer)"
        findings.row_notes.add(note, row)

    if layout.answer and not (layout.prompt is None and layout.answer_is_reply):
        reference = look_up(columns, layout.answer)
    answer = read_answer(reference, row, findings)
    if layout.answer_is_reply or layout.answer is None:
        if (rejected := look_up(columns, "rejected_response")) not in (None, MISSING):
            _check_pair(answer, as_text(rejected))
        if answer is not None and layout.label_is_verdict and label_as_flag(look_up(columns, "label")) is False:
            findings.row_notes.add("{rows}: the label marks the reply as bad, so it is not used as the answer", row)
            return Task(prompt, None, extra=extra, id=where)
    if answer is None and layout.answer:
        findings.row_warnings.add("{rows}: no answer, so a reward that needs one cannot judge the replies.", row)
    elif answer is not None and layout.name == "gsm8k":
        if (value := gsm8k_value(answer)) is None:
            findings.row_warnings.add("{rows}: the answer does not end in #### and a value, so all of it is kept.", row)
        answer = value or answer
    return Task(prompt, answer, extra=extra, id=where)


def _read_prompt(columns: dict[str, Any], layout: Layout) -> tuple[str | list[Message], Any]:
    """Returns the prompt, and the reference reply if the same column holds one."""
    if layout.name == "preference":
        chosen, rejected = first_filled(columns, CHOSEN_COLUMNS), first_filled(columns, REJECTED_COLUMNS)
        if layout.prompt is None:
            return split_pair(chosen, rejected)[:2]
        _check_pair(_side(chosen), _side(rejected))
    assert layout.prompt is not None
    value = look_up(columns, layout.prompt)
    if value is MISSING:
        names = ", ".join(name[:40] for name in list(columns)[:20]) or "none"
        raise RowError(f"the row has no {layout.prompt}. Its columns are: {names}. Fix or remove it.")

    spelled_out = layout.ends_in_reference and isinstance(value, str) and value.lstrip().startswith("[")
    if isinstance(value, list | dict) or spelled_out or is_conversation(value):
        messages = read_messages(value, layout.prompt)
        if layout.lone_replies and layout.is_plain_text and [one["role"] for one in messages] == ["assistant"]:
            return messages[0]["content"], None
        if messages and messages[-1]["role"] == "assistant":
            if layout.ends_in_reference:
                calls = [call["function"] for call in messages[-1].get("tool_calls", ())]
                return messages[:-1], calls or messages[-1]["content"]
            if not messages[-1]["content"]:
                return messages[:-1], None
        return messages, None
    text = _verbatim(value)
    if layout.appends_input and not is_blank(details := look_up(columns, "input")):
        text = "\n".join(filter(None, (text, _verbatim(details))))
    return text, None


def _verbatim(value: Any) -> str:
    return value if isinstance(value, str) else as_text(value) or ""


def with_context(prompt: str | list[Message], columns: dict[str, Any]) -> str | list[Message]:
    """Returns the prompt with the `system` and `history` columns added to it."""
    system, history = look_up(columns, "system"), unpack(look_up(columns, "history"))
    if is_blank(system) and is_blank(history):
        return prompt
    messages = as_messages(prompt)
    start = 1 if messages and messages[0]["role"] == "system" else 0
    prefix = messages[:start]
    if not prefix and not is_blank(system):
        prefix = [{"role": "system", "content": _verbatim(system)}]
    return [*prefix, *([] if is_blank(history) else read_history(history)), *messages[start:]]


def _check_prompt(prompt: str | list[Message]) -> None:
    if isinstance(prompt, str):
        texts, asked = [prompt], prompt
    else:
        texts = [message["content"] for message in prompt]
        asked = next(
            (message["content"] for message in reversed(prompt) if message["role"] not in ("assistant", "tool")), ""
        )
    if is_blank(asked):
        raise UnusableRow("the prompt is empty")
    check_characters(texts, "the prompt")


def check_characters(texts: list[str], noun: str) -> None:
    if any(not text.isascii() and HALF_CHARACTER.search(text) for text in texts):
        raise RowError(f"{noun} holds half of a character, such as \\ud83d from an emoji cut in two. Remove it.")


def _side(value: Any) -> Any:
    """Returns one side of a preference pair in a form that can be compared, or None if its reply is blank."""
    if not is_conversation(value):
        return None if is_blank(value) else as_text(value)
    messages = read_messages(value, "chosen or rejected")
    return messages if messages[-1]["content"].strip() or "tool_calls" in messages[-1] else None


def _check_pair(chosen: Any, rejected: Any) -> None:
    if is_blank(chosen) or is_blank(rejected):
        raise UnusableRow("one side of the pair is empty")
    if chosen == rejected:
        raise UnusableRow("the two sides of the pair are equal")


def split_pair(chosen: Any, rejected: Any) -> tuple[str | list[Message], Any, Any]:
    """Returns the prefix that two whole conversations or texts share, and the rest of each."""
    good, bad = _side(chosen), _side(rejected)
    _check_pair(good, bad)
    if isinstance(good, list) and isinstance(bad, list):
        shared = next((i for i, (a, b) in enumerate(zip(good, bad, strict=False)) if a != b), min(len(good), len(bad)))
        _check_pair(good[shared:], bad[shared:])
        return good[:shared], good[shared:], bad[shared:]
    if not (isinstance(chosen, str) and isinstance(rejected, str) and type(good) is type(bad)):
        raise RowError("chosen and rejected must both be text, or both be messages. Fix the row.")
    start = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are not paths)
    # Both replies may begin alike, so end the prompt at the last speaker's cue, or at least between words.
    if (cue := start.rfind("\nAssistant:")) >= 0:
        start = start[: cue + len("\nAssistant:")]
    elif words := re.match(r"(?s).*(?=\s)", start):
        start = words.group()
    _check_pair(chosen[len(start) :], rejected[len(start) :])
    return start, chosen[len(start) :], rejected[len(start) :]
