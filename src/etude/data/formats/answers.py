"""Converts an answer to text, so that it is the same whichever type its file stored it as."""

import json
import re
import unicodedata
from decimal import Decimal
from typing import Any

from etude.data.columns import is_blank
from etude.data.formats.messages import is_conversation, read_messages
from etude.data.rows import Findings, Row

_WHOLE_WITH_POINT = re.compile(r"-?(?:0|[1-9][0-9]*)\.0")
_DOUBTFUL_CELLS = {
    re.compile(r"-?\d+(?:[.\s]\d{3})*,(?:\d{1,2}|\d{4,})"): "an answer like 2,5 is kept. If it means 2.5, use a point.",
    re.compile(r"\(\d+(?:\.\d+)?\)|[\d,.]+-"): "an answer like (5) or 5- is kept. If it means -5, write that.",
    re.compile(r"-?\d(?:[.,]\d+)?E\+\d\d"): "an answer like 1.2E+11 may have lost digits. Format the column as text.",
    re.compile(r"\d\d?-[A-Z][a-z]{2}"): "an answer like 2-Jan may once have been 1/2. Format the column as text.",
    re.compile(r"#(?:N/A|[A-Z/0]+[!?])"): "the answer is a spreadsheet's error, like #N/A. Fix the cell.",
}
_SWALLOWED_BACKSLASH = re.compile(r"\x08[a-z]|\x0c[a-z]|\t(?:imes|ext\{|heta|frac)|\r(?:ight|ho)")


def as_text(value: Any) -> str | None:
    """Returns a value as text, or None if it is blank.

    7, 7.0 and "7" all give "7", "007" stays as it is, and a list of messages gives its last message.
    """
    if is_blank(value) and value != []:
        return None
    if is_conversation(value):
        return as_text(read_messages(value, "the answer")[-1]["content"])
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, bool | list | dict):
        return unicodedata.normalize("NFC", json.dumps(value, ensure_ascii=False, default=str))
    if isinstance(value, float | Decimal):
        return format(Decimal(str(value)), "f").removesuffix(".0") if value else "0"
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def read_answer(value: Any, row: Row, findings: Findings) -> str | None:
    """Returns `as_text(value)`, and reports any damage that a spreadsheet or a careless export may have done to it."""
    text = as_text(value)
    if text is None:
        return None
    if isinstance(value, list | dict) and not is_conversation(value):
        findings.row_notes.add("{rows}: the answer is a list or an object, which rewards get as JSON text", row)
    if isinstance(value, str) and _SWALLOWED_BACKSLASH.search(value):
        warning = "{rows}: the answer holds a control character where LaTeX was meant. In JSON, write \\\\frac."
        findings.row_warnings.add(warning, row)
    if row.untyped:
        # pandas writes every whole number this way once its column holds one fraction or gap.
        if _WHOLE_WITH_POINT.fullmatch(text):
            findings.row_notes.add("{rows}: an answer like 7.0 was read as 7", row)
            return text.removesuffix(".0")
        for pattern, doubt in _DOUBTFUL_CELLS.items():
            if pattern.fullmatch(text):
                findings.row_warnings.add("{rows}: " + doubt, row)
    return text


def gsm8k_value(solution: str) -> str | None:
    """Returns what follows `####` on the last line, or None. On an earlier line, `####` is a Markdown heading."""
    _, mark, value = solution.rpartition("####")
    value = value.strip()
    return value if mark and value and "\n" not in value else None
