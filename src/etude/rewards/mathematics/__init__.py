"""Implements the `math` reward, which checks whether a reply's answer has the same value as the gold answer."""

import re
from fractions import Fraction

from etude.rewards.extraction import Statement, gold_answer, score_if_finished
from etude.rewards.mathematics.corrections import final_statement
from etude.rewards.mathematics.notation import as_words, normalize
from etude.rewards.mathematics.prose import first_values, last_values
from etude.rewards.mathematics.quantities import is_unit, read_quantity
from etude.types import Task, as_messages

_LONGEST_ANSWER = 1000
_SEARCHED_TAIL = 4000
_CLOCK = re.compile(r"0?(\d{1,2}):(\d\d) *(?:([ap])\.? ?m)?", re.IGNORECASE)
_OPTION = re.compile(r"\(([A-J])\)(?: (?!.*(?:\([A-J]\)|\b(?:or|and)\b)).*)?|([A-J])(?:[.:)] (?!.*\b[A-J]\b).*|\))?")
_IN_A_BASE = re.compile(r"([0-9A-F.]+)(?:_\{?(\d+)\}?)?")
_WORDS = re.compile(r"(?:[^\W\d_]|[ ,.'-])+")
_RELATION = re.compile(r"[=<>]|\\(?:[lgn]eq?|in)(?![a-zA-Z])")
_LISTS_SEVERAL = re.compile(r"[,;]|\\pm|\\cup|\b(?:and|or)\b")
_TRAILING_UNIT = re.compile(r" ?\\text\{[^{}]*\}(?:\^\{[23]\})?$| [a-z]{2,}(?: [a-z]{2,})*(?:\^\{[23]\})?$")
_NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)
_NUMERAL = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
_PLAIN_NUMBER = re.compile(rf"-?{_NUMERAL.pattern}")
_OPERATORS = {r"\times": "*", r"\cdot": "*", r"\div": "/", r"\frac": "/", r"\$": "", "x": "*", "×": "*", "÷": "/"}
_OPERATOR_NAMES = re.compile("|".join(map(re.escape, _OPERATORS)))
_ARITHMETIC = re.compile(r"[\d\s.,+*/^(){}$-]+")
_ADDS_OR_MULTIPLIES = re.compile(r"[\d)}]\s*[-+*]")


def math_answer(reply: str, task: Task, *, require_marked: bool = False, cut_off: bool = False) -> float:
    """1.0 if the reply's answer equals `task.answer` mathematically, and 0.0 if not.

    The answer is the last one that the reply states outside its thinking: in `\\boxed{}` or `<answer>` tags, after
    `####`, or after a phrase such as "the answer is". Failing those, and unless `require_marked` is set, it is the last
    number or expression. If the reply was `cut_off`, an answer in its unfinished last sentence does not count.
    """
    gold = _gold_value(task)
    return score_if_finished(lambda text: _score(text, gold, task, require_marked), reply, cut_off)


def _gold_value(task: Task) -> str:
    """Returns the normalized gold answer, taken out of its sentence if a worked solution states it in one."""
    gold = normalize(gold_answer(task))
    statement = final_statement(str(task.answer))
    if statement.mark not in ("phrase", "hashes"):
        return gold
    text = statement.texts[-1]
    if statement.mark == "hashes" or _OPTION.fullmatch(as_words(normalize(text))):
        return normalize(text)
    return ", ".join(_answers_in(text, statement, gold="x"))


def _score(reply: str, gold: str, task: Task, require_marked: bool) -> float:
    statement = final_statement(reply)
    if require_marked and statement.mark == "none":
        return 0.0
    answers = [answer for text in statement.texts for answer in _answers_in(text, statement, gold)]
    answers = list(dict.fromkeys(answers))
    if any(_leaves_the_sum_undone(answer, gold, task) for answer in answers):
        return 0.0
    as_given = normalize(str(task.answer))  # A gold answer may be a sentence that is to be copied.
    if answers and all(_equal(answer, gold) or _same_text(answer, as_given) for answer in answers):
        return 1.0
    # Several answers are a hedge, unless the gold answer is itself several.
    several = len(answers) > 1 and _LISTS_SEVERAL.search(gold) and read_quantity(gold) is None
    return float(bool(several) and _equal(", ".join(answers), gold))


def stated_answer(reply: str) -> str | None:
    """Returns the single normalized value that a reply arrives at, or None."""
    statement = final_statement(reply)
    found = (answer for text in statement.texts for answer in _answers_in(text, statement, gold="0"))
    answers = {_without_unit(_result_of(answer, "0")).strip() for answer in found}
    return (answers.pop() or None) if len(answers) == 1 else None


def _answers_in(text: str, statement: Statement, gold: str) -> list[str]:
    """Returns the normalized answers in `text`: all of it if it is only an answer, or else the values in its prose."""
    text = text[-_SEARCHED_TAIL:]
    whole = normalize(text)
    if statement.mark == "box" or _same_text(whole, gold) or read_quantity(whole):
        return [whole]
    if _is_words(gold) or _OPTION.fullmatch(as_words(gold)):
        return [re.split(r",? (?:because|since|as|which)\b", whole)[0].rstrip("!")]
    has_prose = re.search(
        r"(?<![\\a-zA-Z])[a-zA-Z]{3,}|\b(?:is|or|so|to|of|it)\b", re.sub(r"\{[^{}]*\}|\band\b", "", whole)
    )
    if not has_prose and "\n" not in text and (statement.mark == "tags" or read_quantity(gold) is None):
        return [whole]
    values = first_values(text) if statement.mark in ("hashes", "phrase") else last_values(text)
    return [normalize(value) for value in values] or [whole]


def _leaves_the_sum_undone(answer: str, gold: str, task: Task) -> bool:
    """True if the answer only repeats the question's arithmetic.

    `9 + 5` equals 14, but a model that is rewarded for it learns to copy the question.
    """
    working = _OPERATOR_NAMES.sub(lambda name: _OPERATORS[name[0]], _without_unit(_result_of(answer, gold)))
    if not (_PLAIN_NUMBER.fullmatch(gold) and _ARITHMETIC.fullmatch(working)):
        return False
    asked = " ".join(str(turn["content"]) for turn in as_messages(task.prompt))
    copied = [number in _NUMERAL.findall(asked) for number in _NUMERAL.findall(working)]
    if _ADDS_OR_MULTIPLIES.search(working) and "^" not in working:
        return any(copied)
    # A power or a fraction can be a finished answer.
    return len(copied) > 1 and all(copied) and "." not in gold


def _equal(answer: str, gold: str) -> bool:
    if _same_text(answer, gold):
        return True
    if not answer or max(len(answer), len(gold)) > _LONGEST_ANSWER:
        return False
    if (option := _OPTION.fullmatch(as_words(gold))) and (chosen := _OPTION.fullmatch(as_words(answer))):
        return (option[1] or option[2]) == (chosen[1] or chosen[2])
    if (time := _CLOCK.fullmatch(as_words(gold))) and (given_time := _CLOCK.fullmatch(as_words(answer))):
        halves = {half.lower() for half in (time[3], given_time[3]) if half}
        return time.group(1, 2) == given_time.group(1, 2) and len(halves) < 2
    digits, given_digits = _IN_A_BASE.fullmatch(gold), _IN_A_BASE.fullmatch(answer)
    if digits and given_digits and (bases := {digits[2], given_digits[2]} - {None}) and gold[0].isdigit():
        return digits[1] == given_digits[1] and len(bases) == 1
    answer, gold = _result_of(answer, gold), _result_of(gold, answer) if re.match(r"[a-zA-Z] ?=", gold) else gold
    given, expected = read_quantity(_in_digits(answer)), read_quantity(_in_digits(gold))
    if expected and not given and re.fullmatch(r"-?\d+,\d+", answer):  # A decimal comma, since no list is expected.
        given = read_quantity(answer.replace(",", "."))
    if given and expected:
        return given.matches(expected)
    if _is_words(gold) or (expected and not re.search(r"[\d\\]", answer)):
        return _same_text(answer, gold)
    from etude.rewards.mathematics.symbolic import equivalent

    number = given or expected
    return equivalent(_without_unit(answer), _without_unit(gold), number.tolerance if number else Fraction(0))


def _same_text(answer: str, gold: str) -> bool:
    def squeezed(text: str) -> str:
        words = as_words(text)
        # A space matters only between digits: "1 1/2" is not "11/2". Case matters only outside words.
        return re.sub(r"(?<!\d) | (?!\d)", "", words.casefold() if _WORDS.fullmatch(words) else words)

    return squeezed(answer) == squeezed(gold)


def _is_words(text: str) -> bool:
    """True if the text is words.

    Parsed as an expression, a word would be a product of letters, equal to its anagrams.
    """
    words = as_words(text)
    return bool(_WORDS.fullmatch(words) and re.search(r"[^\W\d_]{3}|^[Nn]o$", words)) and "infinity" not in words


def _result_of(text: str, other: str) -> str:
    """Returns the last value of a chain such as `x = 3 + 4 = 7`, or all of `text` if `other` is a relation too."""
    if _RELATION.search(other):
        return text
    exact, approximately, rounded = text.partition(r"\approx")
    if approximately:
        nameless = not re.search(r"[\d\\]", exact)
        text = rounded if nameless or re.fullmatch(r"-?[\d,.]+", other) else exact
    working, _, result = text.rpartition("=")
    lists_several = re.search(r"=.*(?:,(?!\d{3})|;|\b(?:and|or)\b)", working)
    return (text if lists_several or working.endswith(("<", ">", "!")) else result).strip()


def _in_digits(text: str) -> str:
    word = as_words(text).lower()
    return str(_NUMBER_WORDS.index(word)) if word in _NUMBER_WORDS else text


def _without_unit(text: str) -> str:
    text = text.replace(" degrees", r"^\circ") if text.count(" degrees") > 1 else text
    unit = _TRAILING_UNIT.search(text)
    return text[: unit.start()] if unit and unit.start() and is_unit(unit[0]) else text
