"""Decides whether an answer that a reply states later corrects an earlier one, or only says it in another way."""

import re
from dataclasses import replace
from fractions import Fraction

from etude.rewards.extraction import Statement, find_statement, statement_in, supersedes
from etude.rewards.mathematics.notation import as_words, normalize
from etude.rewards.mathematics.prose import first_values
from etude.rewards.mathematics.quantities import Quantity, read_quantity

_TAKES_BACK = re.compile(
    r"\b(?:no(?=[,.!:;—-])|wait|oops|sorry|actually|instead|correction|second thought|(?:correct|right|real) answer"
    r"|(?:is|was|'s) (?:wrong|incorrect|not (?:right|correct))|(?:my|a|an) (?:mistake|error))\b",
    re.IGNORECASE,
)
_MEANT = re.compile(
    r"\b(?:no|wait|actually|oops|sorry)[ ,.!:—-]+(?:it(?:['’]s| is| should be)|that should be|I meant?) ", re.IGNORECASE
)
_NEXT_PROBLEM = re.compile(r"\n[\W\d]{0,8}(?:question|problem|exercise|example|q|user|human)\b[ \d*]{0,6}[:.\n]", re.I)
_ASIDE = re.compile(
    r"\b(?:if|unless|otherwise|suppose|had|without|would|might|think|maybe|perhaps|says?|claims?|whether)\b"
    r"|\b(?:this|that) answer\b"
    r"|\banswer to (?!(?:the|this|your) (?:question|problem))"
    r"|\b(?:wrong|incorrect|tempting|naive|previous|earlier|first|original|rounded|exact|decimal) answer\b"
    r"|\b(?:in (?!(?:conclusion|total|summary|fact|all|short)\b)\w+|as an? \w+|rounded[^,]*), the\b",
    re.IGNORECASE,
)
_REJECTED = re.compile(
    r"\A[\s$*]*\?|\A[^\n]{0,80}?\b(?:that|this|which|it)(?: is|['’]s| would be) (?:wrong|incorrect|impossible)\b", re.I
)
_FILLER = re.compile(r"\A(?:(?:actually|really|indeed|in fact|instead|just|simply|still|equal to)\b[ ,]*)+", re.I)
_OPENS_WITH_WORD = re.compile(r"[*\s]*[^\W\d_]{2,}(?:[ ,]|\Z)|an? [^\W\d_]{2}")
_CONCLUDES = re.compile(r"(?:\A\W*|\b(?:so|thus|therefore|hence)\b[ ,]*)(?:the |my )?answer\b", re.IGNORECASE)
_HAS_WORDS = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}|%")
_VERDICT = re.compile(
    r"(?:the )?(?:unique|same|fine|good|ok|okay|clear|obvious|final|unchanged|confirmed|above)\b", re.I
)
_APPROXIMATE = re.compile(r"\b(?:about|approximately|roughly|around|nearly|between)\b|\\approx|[≈~]")
_OPTION = re.compile(r"\(?([A-J])(?:[.):].*)?")
_MOST_CORRECTIONS = 8


def final_statement(reply: str) -> Statement:
    """Returns the last answer that a reply states. Two that disagree, with no word of correction, both stand."""
    statement = find_statement(reply)
    for _ in range(_MOST_CORRECTIONS):
        later = _next_statement(_NEXT_PROBLEM.split(statement.after, maxsplit=1)[0])
        if later is None:
            break
        taken_back = bool(_TAKES_BACK.search(later.before))
        later = replace(later, texts=tuple(_FILLER.sub("", text) for text in later.texts))
        # After a new question, an answer belongs to that question.
        if ("?" in later.before and not taken_back) or _is_remark(later, taken_back):
            break
        if not _disagrees(statement, later, taken_back):
            break
        if not taken_back and not supersedes(later.before):
            return replace(statement, texts=(*statement.texts, *map(_value, later.texts)))
        statement = later
    return statement


def _next_statement(text: str) -> Statement | None:
    statement = statement_in(text)
    if statement.mark == "none":  # "No, it is 83" states an answer too.
        statement = statement_in(_MEANT.sub(lambda meant: f"{meant[0]}answer: ", text))
    return None if statement.mark == "none" else statement


def _is_remark(later: Statement, taken_back: bool) -> bool:
    """True if a statement only supposes, doubts or describes an answer.

    Unless it is marked, called final or introduced as a correction, only a plain "the answer is 83" gives an answer.
    """
    text, lead_in = later.texts[-1], re.split(r"[.!?\n]\s", later.before[-200:].rstrip())[-1]
    is_announced = taken_back or "final answer" in lead_in.lower() or later.mark != "phrase"
    is_plain = _CONCLUDES.search(lead_in) and not _HAS_WORDS.search(text)
    return bool(
        _ASIDE.search(lead_in)
        or any(map(_REJECTED.search, (text, later.after)))
        or _VERDICT.match(text)
        or not (is_announced or is_plain)
    )


def _value(text: str) -> str:
    whole = normalize(text)
    if read_quantity(whole) or _OPTION.fullmatch(as_words(whole)):
        return whole
    return ", ".join(map(normalize, first_values(text))) or whole


def _disagrees(earlier: Statement, later: Statement, taken_back: bool) -> bool:
    """True if the later statement gives another answer, and is not a remark, a rounding or a change of unit."""
    if _APPROXIMATE.search(later.texts[-1]) or normalize(later.texts[-1]) == normalize(earlier.texts[-1]):
        return False
    old, new = (_value(statement.texts[-1][-1000:]) for statement in (earlier, later))
    old_option, new_option = (_OPTION.fullmatch(as_words(text)) for text in (old, new))
    if old_option or new_option:  # An option's letter and its value are one answer.
        return bool(old_option and new_option and old_option[1] != new_option[1])
    old_is_maths, new_is_maths = (bool(re.search(r"[\d\\+^=]", as_words(text))) for text in (old, new))
    if old_is_maths and _OPENS_WITH_WORD.match(later.texts[-1]):  # As in "the answer is less than 100".
        return False
    old_number, new_number = read_quantity(old), read_quantity(new)
    if old_number and new_number:
        may_be_converted = new_number.unit not in (None, old_number.unit, "dollar") and not taken_back
        is_whole_answer = taken_back or len(earlier.texts) == 1
        opens_with_it = taken_back or bool(re.match(r"[^\w\\]*[\d\\]", later.texts[-1]))
        return opens_with_it and is_whole_answer and not may_be_converted and not _restates(old_number, new_number)
    if not taken_back or old_is_maths != new_is_maths or as_words(old).casefold() in as_words(new).casefold().split():
        return False
    return new_is_maths or len(new.split()) <= len(old.split()) + 1


def _restates(old: Quantity, new: Quantity) -> bool:
    """True if two numbers are equal, or one is the other as a percentage or rounded to some decimals."""
    if old.value == new.value or old.matches(new):
        return True
    scale = 100 if new.percent and not old.percent else 1
    places = [number.places for number in (old, new) if number.places]
    if scale == 100:
        return abs(old.value * scale - new.value) < 1
    terminates = old.value.denominator == 1 and new.value.denominator == 1
    return bool(places) and not terminates and abs(old.value - new.value) < Fraction(1, 10 ** min(places))
