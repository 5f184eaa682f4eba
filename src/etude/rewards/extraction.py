"""Finds where a reply states its answer. The gold answer plays no part in that."""

import re
from dataclasses import dataclass
from typing import Literal

from etude.errors import UserError
from etude.types import Task

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE_BOX_CONTENT = re.compile(r"[^\s$]{1,40}")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)####(?!#)\s*([^\n]+)")
_HEADING = re.compile(r"\W*(?:\d+[.)]\s+\W*[^\W\d_]|(?:step|part|case|example|method)\b)|.*:\W*$", re.IGNORECASE)
_OPENS_WITH_VALUE = re.compile(r"[^\w\\]*[\d\\]")
_PHRASE = re.compile(
    r"(?:\banswer(?: to [^.\n:]{1,40}?)?[*_]{0,2}(?: (?:is|would be|will be|should be|must be)\b[*_]{0,2} ?:?| ?[:=])"
    r"|\bfinal answer[*_]{0,2}(?= ?\n)|答案\s?[是为:：][:：]?)(?:\*\*(?=\s))?",
    re.IGNORECASE,
)
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<![ap]\.m)[.?](?=\s+[^\W\d_]|\s*$)|。|\n", re.IGNORECASE)
_RETRACTION = re.compile(
    r"\b(?:wait|no|not|wrong|mistakes?|error|incorrect|correct\w*|actually|oops|sorry|but|however|instead|"
    r"re-?check\w*|final(?:ly)?|therefore|thus|hence|so|then|sum|total|product)\b",
    re.IGNORECASE,
)
_ALTERNATIVE = re.compile(r"\b(?:or|alternatively|maybe|perhaps|possibly)\b", re.IGNORECASE)
_FAR_APART = 120
_STATEMENT_LIMIT = 1000


@dataclass(frozen=True)
class Statement:
    """Holds the text that states a reply's answer, or several texts if the reply offers several answers at once."""

    texts: tuple[str, ...]
    mark: Literal["box", "tags", "hashes", "phrase", "none"]


def find_statement(reply: str) -> Statement:
    """Returns the reply's stated answer, from the first that it has of: answer tags, boxes, `####`, a phrase.

    If it has none of them, the whole reply is the statement.
    """
    text = after_thinking(reply)
    tagged = [(match.start(), match.end(), match[1].strip()) for match in _TAGGED.finditer(text) if match[1].strip()]
    if tagged:
        inner = [find_statement(content) for content in _standing(text, tagged)]
        mark = inner[-1].mark
        return Statement(tuple(one for found in inner for one in found.texts), "tags" if mark == "none" else mark)
    if boxes := _boxes(text):
        return Statement(_standing(text, boxes), "box")
    if (line := _after_hashes(text)) is not None:
        return Statement((line,), "hashes")
    for phrase in reversed(list(_PHRASE.finditer(text))):
        sentence = _first_sentence(text[phrase.end() : phrase.end() + _STATEMENT_LIMIT])
        if sentence and not re.match(r"(?:correct|right|valid|reasonable|consistent)\b", sentence):
            return Statement((sentence,), "phrase")
    return Statement((text.strip(),), "none")


def after_thinking(reply: str) -> str:
    """Returns the text after `</think>`, or the thinking itself if nothing follows it."""
    conclusion = reply.rpartition("</think>")[2]
    return conclusion if conclusion.strip() else reply.replace("</think>", "")


def gold_answer(task: Task) -> str:
    """Returns the task's answer, taken out of its box or tags if the data gives a whole solution."""
    answer = "" if task.answer is None else str(task.answer).strip()
    if not answer:
        raise UserError(
            f"Task {task.id + ' ' if task.id else ''}has no answer for this reward to compare with. "
            "Set data.answer_key to the column that holds it, or choose a reward that needs none."
        )
    statement = find_statement(answer)
    return answer if statement.mark in ("phrase", "none") else ", ".join(dict.fromkeys(statement.texts))


def closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for token in _BRACE.finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.start()
    return None


def _boxes(text: str) -> list[tuple[int, int, str]]:
    """Returns the start, end and content of each box that is closed and not empty."""
    boxes = []
    openings = list(_BOX.finditer(text))
    # A box is closed before the next one opens, or else the inner one counts. That also keeps the search linear.
    for box, limit in zip(openings, [*(box.start() for box in openings[1:]), len(text)], strict=False):
        rest = text[box.end() : limit]
        if rest.startswith("{"):
            if (end := closing_brace(rest, 0)) is not None and rest[1:end].strip():
                boxes.append((box.start(), box.end() + end + 1, rest[1:end].strip()))
        elif (bare := _BARE_BOX_CONTENT.match(rest)) and re.search(r"\d", bare[0]):
            boxes.append((box.start(), box.end() + bare.end(), bare[0]))
    return boxes


def _standing(text: str, marks: list[tuple[int, int, str]]) -> tuple[str, ...]:
    """Returns the last marked answer and any offered along with it, but none that later working replaces."""
    first = len(marks) - 1
    while first > 0:
        between = text[marks[first - 1][1] : marks[first][0]]
        if len(between) > _FAR_APART or (_RETRACTION.search(between) and not _ALTERNATIVE.search(between)):
            break
        first -= 1
    return tuple(content for _, _, content in marks[first:])


def _after_hashes(text: str) -> str | None:
    """Returns the text after the last `####` that is not a Markdown heading, or None."""
    for match in reversed(list(_HASHES.finditer(text))):
        line = match[1].strip()
        if not line or _PHRASE.search(f"{line}\n"):
            continue
        closes_reply = not text[match.end() : match.end() + _STATEMENT_LIMIT].strip()
        if re.match(r"\d+\.\s", line) and closes_reply:  # "#### 12. I hope that helps."
            return _first_sentence(line)
        if not _HEADING.match(line) and (closes_reply or _OPENS_WITH_VALUE.match(line)):
            return _first_sentence(line)
    return None


def _first_sentence(text: str) -> str:
    text = text.lstrip()
    if display := _DISPLAY.match(text):
        return display[0]
    end = _SENTENCE_END.search(text)
    return text[: end.start() if end else None].strip()
