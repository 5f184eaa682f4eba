"""Picks the mathematics out of a sentence."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_DELIMITED = re.compile(
    r"\$\$(.{1,1000}?)\$\$|\\\[(.{1,1000}?)\\\]|\\\((.{1,1000}?)\\\)|(?<![\\\d])\$((?:\\.|[^$\n\\]){1,500})\$(?!\d)",
    re.DOTALL,
)
_BRACED = re.compile(r"\\[a-zA-Z]+|\{[^{}]*\}")
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*>>|</?[a-zA-Z_]+>|<\|\w+\|>|^[ \t]*[-*•] ", re.MULTILINE)
_TOKEN = re.compile(r"\n|(?:\\text\w*\{[^{}\n]*\}|[^\s\u3000-\u9fff\uff0c\uff1a])+")
_LABEL = re.compile(r"[^\W\d_]{2,}\W{0,2}[:=](?=.)")
_OPERATOR = r"(?:[-−–+*/^=×÷·±≈<>≤≥∪]|\\(?:times|cdot|div|pm|approx|cup|in|[lg]eq?))"
_ENDS_WITH_OPERATOR = re.compile(rf".*{_OPERATOR}")
_IS_OPERATOR = re.compile(rf"{_OPERATOR}|[=≈].*|\+/-")
_IS_MATHEMATICS = re.compile(
    r"(?![A-Za-z]{2,}-?\d).*[\d¼-¾⅐-⅞π∞√]|.*\\[a-zA-Z]|\W*(?:sqrt|sin|cos|tan|log|ln)\(|\W*[a-zA-Z][+^=][a-zA-Z(]"
)
_CONTINUES_A_NUMBER = re.compile(
    r"(?:\d{1,2}/\d+|\d{3}(?:\.\d+)?|%|percent|pi|π|\\[a-z].*|[¼-¾⅐-⅞]|[ap]\.?m|hundred|thousand|[mb]illion|trillion|"
    r"squared|cubed|factorial)",
    re.IGNORECASE,
)
_OR = re.compile(r"(?:\W*\w+){0,2}?\W*\bor\b(?:\W*\b(?:maybe|perhaps|possibly|even|it is|it's))?\W*")
_AND = re.compile(r"[ ,;]*(?:and )?")
_COPULA = re.compile(r"\b(?:is|are|was|were|be|equals)(?: about| approximately| equal to)?\W*$")
_DENIAL = re.compile(r"(?:\bnot|n't|\b(?:less|more|greater|fewer) than)\W*$")


@dataclass(frozen=True)
class _Piece:
    start: int
    end: int
    text: str


def first_values(sentence: str) -> list[str]:
    """Returns the first value in a sentence, along with any that are listed with it or offered instead."""
    sentence = _CALCULATOR_NOTE.sub(" ", sentence)
    pieces = [piece for piece in _pieces(sentence) if not _DENIAL.search(sentence[: piece.start][-20:])]
    # In "the sum of the first 5 terms is 30" the value comes late, and in "30, which is 5 more" it comes first.
    if pieces and len(sentence[: pieces[0].start].split()) > 1:
        stated = (index for index, piece in enumerate(pieces) if _COPULA.search(sentence[: piece.start][-30:]))
        pieces = pieces[next(stated, 0) :]
    # In "5 cats + 3 dogs = 8 pets" the words cut one sum into three pieces.
    if len(pieces) > 1 and _IS_OPERATOR.match(pieces[1].text):
        results = [index for index, piece in enumerate(pieces) if "=" in piece.text]
        pieces = pieces[results[-1] :] if results else pieces
    count = 1
    while count < len(pieces):
        between = sentence[pieces[count - 1].end : pieces[count].start]
        ends_list = len(sentence[pieces[-1].end :].split()) < 2
        if not _is_alternative(between) and not (ends_list and _AND.fullmatch(between)):
            break
        count += 1
    return [piece.text for piece in pieces[:count]]


def last_values(text: str) -> list[str]:
    """Returns the last number or expression, along with any that are offered instead of it."""
    text = _CALCULATOR_NOTE.sub(" ", text)
    pieces = _pieces(text)
    # "... is 12, where $n$ is even" ends on a name, not on a value.
    pieces = [piece for piece in pieces if not re.fullmatch(r"\s*[a-zA-Z]\W*", piece.text)] or pieces
    first = len(pieces) - 1
    while first > 0 and _is_alternative(text[pieces[first - 1].end : pieces[first].start]):
        first -= 1
    return [piece.text for piece in pieces[first:]]


def _is_alternative(between: str) -> bool:
    return len(between) < 40 and " or " in f" {between} ".replace("(", " ") and bool(_OR.fullmatch(between))


def _pieces(text: str) -> list[_Piece]:
    pieces: list[_Piece] = []
    done = position = 0
    while match := _DELIMITED.search(text, position):
        content = match[match.lastindex or 0]
        if match[4] and re.search(r"(?:^| )[a-zA-Z]{3,}(?: |$)", _BRACED.sub("", content)):
            position = match.start() + 1  # Words between two dollar signs: those are prices.
            continue
        pieces += _bare_pieces(text, done, match.start())
        percent = "%" if text[match.end() :].lstrip(" \\").startswith(("%", "percent")) else ""
        pieces.append(_Piece(match.start(), match.end(), content + percent))
        done = position = match.end()
    return [*pieces, *_bare_pieces(text, done, len(text))]


def _bare_pieces(text: str, start: int, end: int) -> Iterator[_Piece]:
    """Yields runs of words that are joined by operators or enclosed in brackets, as in `2x + 1` and `(1, 2)`."""
    run: list[_Piece] = []
    for match in _TOKEN.finditer(text, start, end):
        label = _LABEL.match(match[0])
        skipped = label.end() if label else 0
        word = re.sub(r"^\*\*|\*\*(?=\W*$)", "", match[0][skipped:])
        token = _Piece(match.start() + skipped, match.end(), word)
        if run and not _joins(run, word):
            yield from _finished(run)
            run = []
        if run or _is_term(word):
            run.append(token)
    yield from _finished(run)


def _is_term(word: str) -> bool:
    return bool(_IS_MATHEMATICS.match(word) or _IS_OPERATOR.fullmatch(word) or re.fullmatch(r"\W*[a-zA-Z]\W*", word))


def _joins(run: list[_Piece], word: str) -> bool:
    previous = run[-1].text
    if previous[-1:].isdigit() and _CONTINUES_A_NUMBER.fullmatch(word.rstrip(".,;!?)")):
        return not word[:3].isdigit() or bool(re.fullmatch(r"\W?\d{1,3}", previous))
    if not _is_term(word) or previous.endswith("."):
        return False
    if _ENDS_WITH_OPERATOR.fullmatch(previous) or _open_brackets("".join(piece.text for piece in run[-20:])) > 0:
        return True
    multiplies = (word == "x" and previous[-1:].isdigit()) or (
        previous == "x" and len(run) > 1 and word[0] in "$0123456789"
    )
    return bool(_IS_OPERATOR.fullmatch(word) or multiplies) and not previous.endswith((",", ":"))


def _open_brackets(text: str) -> int:
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))


def _finished(run: list[_Piece]) -> Iterator[_Piece]:
    if not any(_IS_MATHEMATICS.match(piece.text) for piece in run):
        return
    whole = " ".join(piece.text for piece in run)
    text = whole.rstrip(".,;:!?\"'”")
    end = run[-1].end - (len(whole) - len(text))
    if _open_brackets(text) > 0:
        text = text.removeprefix("(")
    elif _open_brackets(text) < 0:
        text = text.removesuffix(")")
    yield _Piece(run[0].start, end, text)
