"""Finds where a reply states its answer. The gold answer plays no part in that."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from etude.chat.thoughts import split_thoughts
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
_FINISHED = re.compile(r"[.!?](?=\s|(?<!\d.)\Z)|[。\n}]|</answer>")
_ONE_WORD = re.compile(r"\s*\S*\s*")
_FAR_APART = 120
_STATEMENT_LIMIT = 1000


@dataclass(frozen=True)
class Statement:
    """Holds the text that states a reply's answer, or several texts if the reply offers several answers at once."""

    texts: tuple[str, ...]
    mark: Literal["box", "tags", "hashes", "phrase", "none"]
    before: str = ""
    """This is the text that leads up to the answer, including a phrase such as "the answer is"."""
    after: str = ""
    """This is the text that follows the answer."""


def find_statement(reply: str) -> Statement:
    """Returns the answer that a reply states outside its thinking.

    A reply that is only a finished thought counts if that thought marks an answer. An unfinished thought never counts.
    """
    parts = split_thoughts(reply)
    statement = statement_in(parts.said)
    if not parts.said and parts.unfinished_at is None and (thought := statement_in(parts.thinking)).mark != "none":
        return thought
    return statement


def statement_in(text: str) -> Statement:
    """Returns the answer in a text, from the first that it has of: answer tags, boxes, `####`, a phrase.

    If it has none of them, the whole text is the statement.
    """
    tagged = [(match.start(), match.end(), match[1].strip()) for match in _TAGGED.finditer(text) if match[1].strip()]
    if tagged:
        inner = [find_statement(content) for content in _standing(text, tagged)]
        (start, end, _), last = tagged[-1], inner[-1]
        texts = tuple(one for found in inner for one in found.texts)
        return Statement(texts, "tags" if last.mark == "none" else last.mark, text[:start], last.after + text[end:])
    if boxes := _boxes(text):
        return Statement(_standing(text, boxes), "box", text[: boxes[-1][0]], text[boxes[-1][1] :])
    if hashes := _after_hashes(text):
        return hashes
    for phrase in reversed(list(_PHRASE.finditer(text))):
        sentence = _first_sentence(text[phrase.end() : phrase.end() + _STATEMENT_LIMIT])
        if sentence and not re.match(r"(?:correct|right|valid|reasonable|consistent)\b", sentence):
            return _located(Statement((sentence,), "phrase"), text, phrase.end())
    return Statement((text.strip(),), "none")


def score_if_finished(score: Callable[[str], float], reply: str, cut_off: bool) -> float:
    """Returns `score(reply)`. A reply that was cut off must earn it without its last, unfinished sentence too.

    "It is 72" might have gone on to "720" or to "but wait". A reply of one word is taken as it is, since a limit of a
    few tokens is a way to ask for only a letter or a number.
    """
    whole = score(reply)
    if not (cut_off and whole):
        return whole
    said = split_thoughts(reply).said
    if not said:
        return 0.0
    if _ONE_WORD.fullmatch(said):
        return whole
    start = reply.rindex(said)
    end = max((match.end() for match in _FINISHED.finditer(said)), default=0)
    return min(whole, score(reply[: start + end])) if end else 0.0


def gold_answer(task: Task) -> str:
    """Returns the task's answer. If the data gives a whole solution, this is the answer that the solution states."""
    answer = "" if task.answer is None else str(task.answer).strip()
    if not answer:
        raise UserError(
            f"Task {task.id + ' ' if task.id else ''}has no answer for this reward to compare with. "
            "Set data.answer_key to the column that holds it, or choose a reward that needs none."
        )
    statement = find_statement(answer)
    if statement.mark == "phrase":
        return re.sub(r"\A(\$\$?|\*\*)([^$*]+)\1\Z", r"\2", statement.texts[0]).strip()
    return answer if statement.mark == "none" else ", ".join(dict.fromkeys(statement.texts))


def supersedes(between: str) -> bool:
    """True if the text between two answers shows that the second replaces the first, and is not offered beside it."""
    return len(between) > _FAR_APART or bool(_RETRACTION.search(between) and not _ALTERNATIVE.search(between))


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
    while first > 0 and not supersedes(text[marks[first - 1][1] : marks[first][0]]):
        first -= 1
    return tuple(content for _, _, content in marks[first:])


def _after_hashes(text: str) -> Statement | None:
    """Returns the statement after the last `####` that is not a Markdown heading, or None."""
    for match in reversed(list(_HASHES.finditer(text))):
        line = match[1].strip()
        if not line or _PHRASE.search(f"{line}\n"):
            continue
        closes_reply = not text[match.end() : match.end() + _STATEMENT_LIMIT].strip()
        is_value = not _HEADING.match(line) and (closes_reply or _OPENS_WITH_VALUE.match(line))
        if is_value or (re.match(r"\d+\.\s", line) and closes_reply):  # "#### 12. I hope that helps."
            return _located(Statement((_first_sentence(line),), "hashes"), text, match.start(1))
    return None


def _located(statement: Statement, text: str, start: int) -> Statement:
    """Adds the text on either side to a statement that stands in `text` from `start` on."""
    end = text.index(statement.texts[0], start) + len(statement.texts[0])
    return replace(statement, before=text[:start], after=text[end:])


def _first_sentence(text: str) -> str:
    text = text.lstrip()
    if display := _DISPLAY.match(text):
        return display[0]
    end = _SENTENCE_END.search(text)
    return text[: end.start() if end else None].strip()
