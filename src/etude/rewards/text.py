"""Implements the built-in rewards that read a reply as text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etude.chat.thoughts import after_thinking, split_thoughts
from etude.errors import UserError
from etude.rewards.extraction import gold_answer, score_if_finished
from etude.rewards.mathematics.corrections import final_statement
from etude.rewards.mathematics.notation import as_words, normalize
from etude.types import Task

_LETTER = r"(?:\(([A-Za-z])\)|(?<![\w'’.-])([A-Z])(?![\w'’-]))"
_CHOSEN = re.compile(_LETTER)
_ALSO_CHOSEN = re.compile(rf"\)?(?:[ ,/&]|\band\b|\bor\b|\bmaybe\b)+{_LETTER}")
_AS_A_WORD = re.compile(r"[AI] (?!(?:or|and|is|because|since)\b)[a-z]")


def exact(reply: str, task: Task, *, ignore_case: bool = False, cut_off: bool = False) -> float:
    """1.0 if the reply, or the answer that it marks, is the gold text. Runs of white space count as one space."""

    def plain(text: str) -> str:
        return " ".join((text.casefold() if ignore_case else text).split())

    def score(text: str) -> float:
        if not {plain(text), plain(after_thinking(text))}.isdisjoint(golds):
            return 1.0
        statement = final_statement(text)
        in_sentence = statement.mark in ("phrase", "hashes")
        expected = {gold.removesuffix(".") for gold in golds} if in_sentence else golds
        return float(all(plain(stated) in expected for stated in statement.texts))

    golds = {plain(gold_answer(task)), plain(str(task.answer))}
    return score_if_finished(score, reply, cut_off)


def env(reply: str, task: Task) -> float | None:
    """The sum of the rewards that the episode's environment gave."""
    return task.extra.get("env_reward")


def choice(reply: str, task: Task, *, cut_off: bool = False) -> float:
    """1.0 if the reply picks the gold letter, and no other."""
    gold = as_words(normalize(gold_answer(task)))
    expected = re.fullmatch(r"\(?([A-Za-z])(?:[.):].*)?", gold)
    if expected is None:
        raise UserError(f"The choice reward needs a letter as the answer, not {gold!r}. Use exact or math instead.")

    def score(text: str) -> float:
        statement = final_statement(text)
        picked = {letter for one in statement.texts for letter in _letters(one, marked=statement.mark != "none")}
        return float(picked == {expected[1].upper()})

    return score_if_finished(score, reply, cut_off)


def _letters(text: str, *, marked: bool) -> set[str]:
    text = as_words(normalize(text))
    if re.fullmatch(r"[a-z]\)?", text):
        return {text[0].upper()}
    mentions = [match for match in _CHOSEN.finditer(text) if not _AS_A_WORD.match(text, match.start())]
    mentions = [match for match in mentions if not text.endswith(("not ", "n't "), 0, match.start())]
    if marked:  # What follows the first letter is its text, unless it is more letters.
        del mentions[1:]
        while mentions and (further := _ALSO_CHOSEN.match(text, mentions[-1].end())):
            mentions.append(further)
    return {(match[1] or match[2]).upper() for match in mentions}


class Regex:
    """1.0 if `pattern` is found in the reply. A group named `answer` must also equal the gold text.

    An unfinished thought earns nothing. It is searched only if a match `is_penalty`, as under a negative weight.
    """

    def __init__(self, pattern: str, full_match: bool = False, is_penalty: bool = False) -> None:
        try:
            self._pattern = re.compile(pattern, re.DOTALL)
        except (re.error, TypeError) as error:
            raise UserError(f"pattern {pattern!r} is not a regular expression: {error}.") from error
        self._full_match, self._is_penalty = full_match, is_penalty

    def __call__(self, reply: str, task: Task, *, cut_off: bool = False) -> float:
        gold = gold_answer(task) if "answer" in self._pattern.groupindex else None
        if self._is_penalty:
            return self._score(reply, gold)
        parts = split_thoughts(reply)
        if parts.unfinished_at is not None and not parts.said:
            return 0.0
        finished = reply[: parts.unfinished_at]
        return score_if_finished(lambda text: self._score(text, gold), finished, cut_off and gold is not None)

    def _score(self, reply: str, gold: str | None) -> float:
        found = [self._pattern.fullmatch(reply.strip())] if self._full_match else list(self._pattern.finditer(reply))
        last = found[-1] if found else None
        return float(last is not None and (gold is None or (last["answer"] or "").strip() == gold))


class Format:
    """1.0 if the reply is these tagged blocks, once each, in order and not empty, with nothing outside them.

    With `text_after`, the blocks must be followed by plain text, as when a model thinks and then answers untagged.
    """

    def __init__(self, tags: Sequence[str] = ("think", "answer"), text_after: bool = False) -> None:
        tags = [tags] if isinstance(tags, str) else tags
        if not tags or not all(isinstance(tag, str) and re.fullmatch(r"[\w-]+", tag) for tag in tags):
            raise UserError(f"tags must be names without angle brackets, such as [think, answer], not {tags!r}.")
        self._marks = [mark for tag in tags for mark in (f"<{tag}>", f"</{tag}>")]
        self._splitter = re.compile(f"({'|'.join(self._marks)})")
        self._filled = [False, True] * len(tags) + [text_after]

    def __call__(self, reply: str) -> float:
        if split_thoughts(reply).unfinished_at is not None:
            return 0.0
        if "<think>" in self._marks and "<think>" not in reply:  # Mistral and Seed have their own tags for a thought
            reply = re.sub(r"\[(/?)THINK\]|<(/?)seed:think>", r"<\1\2think>", reply)
        pieces = self._splitter.split(reply)
        return float(pieces[1::2] == self._marks and [bool(text.strip()) for text in pieces[::2]] == self._filled)


@dataclass(frozen=True)
class Length:
    """0.0 up to `free_tokens`, falling in a straight line to -1.0 at `max_tokens`."""

    max_tokens: int = 256
    free_tokens: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.free_tokens < self.max_tokens:
            raise UserError("free_tokens must be at least 0 and less than max_tokens.")

    # In EasyR1's convention, which is the one that gives a single reply's length in tokens.
    def __call__(self, reward_input: Mapping[str, Any]) -> float:
        tokens: int = reward_input["response_length"]
        return max(-1.0, min(0.0, (self.free_tokens - tokens) / (self.max_tokens - self.free_tokens)))


@dataclass(frozen=True)
class Repetition:
    """Minus the share of the reply's runs of `ngram` words that repeat an earlier one."""

    ngram: int = 3

    def __post_init__(self) -> None:
        if not isinstance(self.ngram, int) or self.ngram < 1:
            raise UserError("ngram must be a whole number, at least 1.")

    def __call__(self, reply: str) -> float:
        # Chinese and Japanese have no spaces, so each of their characters counts as a word.
        words = re.findall(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+", reply.casefold())
        runs = [tuple(words[start : start + self.ngram]) for start in range(len(words) - self.ngram + 1)]
        return len(set(runs)) / len(runs) - 1.0 if runs else 0.0
