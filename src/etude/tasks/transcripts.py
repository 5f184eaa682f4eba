"""A row's replies become episodes, with the tokens that the model would have had to sample to write them."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from etude.config.data import DataConfig
from etude.errors import UserError
from etude.tasks.prompts import Prompt, PromptRenderer
from etude.tasks.replies import REPLIES
from etude.types import Episode, Group, Message, ReplyForm, Task, Trajectory


@dataclass(frozen=True)
class Reading:
    """What an algorithm wants of a row."""

    form: ReplyForm
    earlier_turns: bool = False
    """The assistant's turns within the prompt are learned too."""
    scored: bool = False
    """A reply is read to its end and scored, not predicted."""


class Transcriber:
    def __init__(self, renderer: PromptRenderer, config: DataConfig, reading: Reading) -> None:
        self._renderer, self._config, self.reading = renderer, config, reading

    def group(self, task: Task) -> Group:
        """Under `overlong: drop` a long reply comes back whole: dropping it is up to the caller."""
        prompt = self._renderer.render(task)
        return Group(task, tuple(self._episode(task, prompt, reply) for reply in task.extra[REPLIES]))

    def reply_length(self, task: Task) -> int:
        """Of the longest, before any truncation."""
        prompt = self._renderer.render(task)
        ends = (self._trajectories(task, prompt, _composed(reply["turns"])) for reply in task.extra[REPLIES])
        return max((len(path.tokens) for paths in ends for path in paths), default=0) - len(prompt.tokens)

    def _episode(self, task: Task, prompt: Prompt, reply: dict[str, Any]) -> Episode:
        turns = _composed(reply["turns"])
        paths = whole = self._trajectories(task, prompt, turns)
        if self._config.overlong == "truncate":
            paths = self._cut(whole, len(prompt.tokens) + self._config.max_reply_length)
        text = "\n".join(turn["content"] for turn in turns if turn["role"] == "assistant")
        scores = {"margin": reply["margin"]} if "margin" in reply else {}
        stop: Any = "eos" if paths == whole else "length"
        return Episode(tuple(paths), (*prompt.messages, *turns), text, stop, 0, 0.0, reply.get("reward"), scores)

    def _cut(self, paths: list[Trajectory], length: int) -> list[Trajectory]:
        def cut(path: Trajectory) -> Trajectory:
            tokens = path.tokens[:length]
            actions = (len(tokens) - 1,) if self.reading.scored else tuple(at for at in path.actions if at < length)
            return replace(path, tokens=tokens, actions=actions)

        return [path for path in map(cut, paths) if path.actions]

    def _trajectories(self, task: Task, prompt: Prompt, turns: list[Message]) -> list[Trajectory]:
        """One for the whole conversation, and more only where the template rewrites a turn once it is past."""
        self._renderer.check_reply(task, turns)
        if self.reading.scored:
            tokens = self._renderer.finished(task, prompt, turns)
            return [Trajectory((*tokens, tokens[-1]), (len(tokens),), (), prompt.images)]
        messages, paths = [*prompt.messages, *turns], list[Trajectory]()
        for index in self._taught(task, prompt, messages):
            asked = prompt if index == len(prompt.messages) else self._renderer.up_to(task, messages[:index], prompt)
            tokens = asked.tokens + self._renderer.reply_tokens(task, asked, messages[index])
            actions = tuple(range(len(asked.tokens), len(tokens)))
            if paths and asked.tokens[: len(paths[-1].tokens)] == paths[-1].tokens:
                actions = paths.pop().actions + actions
            paths.append(Trajectory(tokens, actions, (), asked.images))
        if not paths:
            raise UserError(
                f"{task.id}: every assistant turn has a weight of 0, so the row teaches nothing. Remove it."
            )
        return paths

    def _taught(self, task: Task, prompt: Prompt, messages: Sequence[Message]) -> list[int]:
        first = len(prompt.messages)
        earlier: list[int] = []
        if self.reading.earlier_turns and not isinstance(task.prompt, str):
            uncut = {message["content"] for message in _composed(task.prompt)}
            asked = next((index for index, message in enumerate(messages) if message["role"] == "user"), first)
            # A last one is a prefill, which the reply goes on from.
            earlier = [index for index in range(asked, first - 1) if messages[index]["content"] in uncut]
        return [
            index
            for index in (*earlier, *range(first, len(messages)))
            if messages[index]["role"] == "assistant"
            and 0 not in (messages[index].get("weight"), messages[index].get("loss"))  # OpenAI's and ms-swift's
        ]


def _composed(messages: Sequence[Message]) -> list[Message]:
    return [{**message, "content": unicodedata.normalize("NFC", message["content"])} for message in messages]
