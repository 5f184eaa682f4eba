"""Defines the forms of task that a model can propose: how it is prompted, and which proposals are valid."""

import random
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Protocol

from etude.chat.thoughts import after_thinking
from etude.config.generator import ProposerConfig
from etude.data.expressions import expression_task
from etude.data.generators.families.arithmetic import arithmetic
from etude.errors import RunError
from etude.types import Episode, Message, Task

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_LEAD_IN = re.compile(r"(?i)\A(?:(?:sure|certainly|okay|here)\b[^\n:]*|(?:rewritten |new )?(?:problem|question)):")


class Form(Protocol):
    max_new_tokens: int
    stop: tuple[str, ...]

    def can_show(self, task: Task) -> bool:
        """True if the task may be shown to the proposer as an example."""

    def first_example(self, rng: random.Random) -> Task:
        """Returns a fresh example, for use while too few tasks are known that the policy solves only sometimes."""

    def request(self, examples: Sequence[Task]) -> list[Message]: ...

    def read(self, proposal: Episode, examples: Sequence[Task]) -> Task | None:
        """Returns the task that a proposal describes, or None if the proposal is not valid."""


class Expressions:
    max_new_tokens = 16
    stop: tuple[str, ...] = ("\n", "=")

    def can_show(self, task: Task) -> bool:
        return "expression" in task.extra

    def first_example(self, rng: random.Random) -> Task:
        return arithmetic(rng.randrange(3), rng)

    def request(self, examples: Sequence[Task]) -> list[Message]:
        """Returns a prompt that shows the examples as earlier turns.

        A very small model can copy a format that it cannot follow from a description.
        """
        ask = {"role": "user", "content": "Write a sum."}
        turns = ((ask, {"role": "assistant", "content": task.extra["expression"]}) for task in examples)
        return [*chain.from_iterable(turns), ask]

    def read(self, proposal: Episode, examples: Sequence[Task]) -> Task | None:
        if proposal.stop != "length":  # the length limit may have cut a number short
            with suppress(ValueError):
                return expression_task(re.split("[\n=]", after_thinking(proposal.reply).strip())[0].strip(" .?$`*"))
        return None


class Variants:
    max_new_tokens = 256
    stop: tuple[str, ...] = ()

    def __init__(self, config: ProposerConfig, rows: Sequence[Task]) -> None:
        self._inherits, self._rows = config.label == "inherit", rows

    def can_show(self, task: Task) -> bool:
        """True if the task can be rewritten. A variant is never rewritten again, because errors would pile up."""
        checkable = not self._inherits or _NUMBER.search(_question(task)) is not None
        return checkable and task.answer is not None and not task.images and "variant_of" not in task.extra

    def first_example(self, rng: random.Random) -> Task:
        for _ in range(200):
            if self.can_show(row := self._rows[rng.randrange(len(self._rows))]):
                return row
        raise RunError(
            "The proposer found no row to vary. It needs text rows with an answer. With data.generator.label=inherit, "
            "the prompt must also hold a number."
        )

    def request(self, examples: Sequence[Task]) -> list[Message]:
        how = "in other words, with the same numbers and the same answer" if self._inherits else "with other numbers"
        order = f"Rewrite this problem {how}. Write only the problem, and do not solve it."
        return [{"role": "user", "content": f"{order}\n\n{_question(examples[0])}"}]

    def read(self, proposal: Episode, examples: Sequence[Task]) -> Task | None:
        row, text = examples[0], _LEAD_IN.sub("", after_thinking(proposal.reply).strip()).strip()
        old = _question(row)
        if old.rstrip().endswith("?"):  # a small model often goes on to answer, or writes a statement instead
            text = text[: text.rfind("?") + 1]
        # An added number is most often the answer, given away.
        keeps_numbers = set(_NUMBER.findall(text)) == set(_NUMBER.findall(old))
        if proposal.stop == "length" or 2 * len(text) < len(old) or (self._inherits and not keeps_numbers):
            return None
        asked = (
            text if isinstance(row.prompt, str) else [*row.prompt[: _last_user(row)], {"role": "user", "content": text}]
        )
        source = f"model-labelled: {'inherited' if self._inherits else 'voted'}"
        return replace(row, prompt=asked, extra={**row.extra, "variant_of": row.id, "answer_source": source})


def _last_user(task: Task) -> int:
    assert not isinstance(task.prompt, str)
    return max((index for index, message in enumerate(task.prompt) if message["role"] == "user"), default=0)


def _question(task: Task) -> str:
    return task.prompt if isinstance(task.prompt, str) else str(task.prompt[_last_user(task)]["content"])
