"""Turns a row's replies into episodes, with the tokens that the model would have had to sample to write them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from etude.chat.image_marks import MARK
from etude.chat.literal_text import unguarded, unguarded_messages
from etude.chat.prompts import Prompt, PromptRenderer, composed
from etude.chat.reply_text import reply_text
from etude.config.data import DataConfig
from etude.errors import UnusableRow, UserError
from etude.types import Episode, Group, Message, RowFormat, Task, Trajectory

REPLIES = "etude/replies"
"""This key of a task's `extra` lists its replies. Each has `turns`, and may have a `reward` and a `margin`."""
DOCUMENTS = "etude/documents"
"""In place of replies, this key may list sequences of tokens. All but the first token of each are learned."""
WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_scale")


@dataclass(frozen=True)
class ReplySettings:
    """Describes how an offline algorithm reads a row's replies."""

    form: RowFormat
    earlier_turns: bool = False
    """True if the assistant's turns inside the prompt are trained on too."""
    scored: bool = False
    """True if each reply is scored as a whole, as by a reward model, instead of predicted token by token."""


class Transcriber:
    def __init__(self, renderer: PromptRenderer, config: DataConfig, reading: ReplySettings) -> None:
        self._renderer, self._config, self.reading = renderer, config, reading

    def group(self, task: Task) -> Group:
        """Returns the task's replies as a group.

        Under `overlong: drop`, a long one is returned whole for the caller to drop.
        """
        if documents := task.extra.get(DOCUMENTS):
            paths = tuple(Trajectory(tuple(tokens), tuple(range(1, len(tokens))), ()) for tokens in documents)
            text = "\n".join(map(self._renderer.parser.text_of, documents))
            return Group(task, (Episode(paths, (), text, "eos", 0),))
        prompt = self._renderer.render(task)
        return Group(task, tuple(self._episode(task, prompt, reply) for reply in task.extra[REPLIES]))

    def reply_length(self, task: Task) -> int:
        """Returns the number of tokens in the longest reply, before any truncation. Raises `UnusableRow`."""
        prompt = self._renderer.render(task)
        sides = [self._trajectories(task, prompt, self._turns(task, reply)) for reply in task.extra[REPLIES]]
        if len(sides) == 2 and self._fitted(sides[0], prompt) == self._fitted(sides[1], prompt):
            raise UnusableRow("the two sides of the pair are equal, as the model would be shown them")
        return max(len(path.tokens) for paths in sides for path in paths) - len(prompt.tokens)

    def _turns(self, task: Task, reply: dict[str, Any]) -> list[Message]:
        """Returns a reply's turns. An end token that a row has typed at the end of one is left to the template."""
        is_scored_as_typed = self.reading.scored and self._renderer.is_bare(task)
        end = "" if is_scored_as_typed else self._renderer.closing(task)[1]
        turns = [
            {**turn, "content": turn["content"].rstrip().removesuffix(end)}
            if end and turn["role"] == "assistant" and turn["content"].rstrip().endswith(end)
            else turn
            for turn in composed(reply["turns"])
        ]
        return self._renderer.as_typed(task, turns)

    def _episode(self, task: Task, prompt: Prompt, reply: dict[str, Any]) -> Episode:
        turns = self._turns(task, reply)
        paths = self._fitted(whole := self._trajectories(task, prompt, turns), prompt)
        text = "\n".join(turn["content"] for turn in turns if turn["role"] == "assistant")
        scores = {"margin": reply["margin"]} if "margin" in reply else {}
        stop: Any = "eos" if paths == whole else "length"
        messages = (*prompt.messages, *unguarded_messages(turns))
        return Episode(tuple(paths), messages, unguarded(text), stop, 0, 0.0, reply.get("reward"), scores)

    def _fitted(self, paths: list[Trajectory], prompt: Prompt) -> list[Trajectory]:
        length = len(prompt.tokens) + self._config.max_reply_length

        def cut(path: Trajectory) -> Trajectory:
            tokens = path.tokens[:length]
            actions = (len(tokens) - 1,) if self.reading.scored else tuple(at for at in path.actions if at < length)
            return replace(path, tokens=tokens, actions=actions, weights=path.weights[: len(actions)])

        return [path for path in map(cut, paths) if path.actions] if self._config.overlong == "truncate" else paths

    def _trajectories(self, task: Task, prompt: Prompt, turns: list[Message]) -> list[Trajectory]:
        """Returns one trajectory for the whole conversation, or several if the template rewrites earlier turns."""
        self._check_reply(task, turns)
        if self.reading.scored:
            tokens = self._finished(task, prompt, turns)
            return [Trajectory((*tokens, tokens[-1]), (len(tokens),), (), prompt.images)]
        messages, paths = [*prompt.guarded, *turns], list[Trajectory]()
        is_weighted = any(_weight(message) not in (0, 1) for message in messages)
        for index in self._trained_turns(task, prompt, messages):
            asked = prompt if index == len(prompt.guarded) else self._renderer.up_to(task, messages[:index], prompt)
            text = reply_text(self._renderer, task, asked, messages[index])
            tokens = asked.tokens + self._renderer.tokens_after(asked.text, text)
            actions = tuple(range(len(asked.tokens), len(tokens)))
            weights = (_weight(messages[index]),) * len(actions) * is_weighted
            if paths and asked.tokens[: len(paths[-1].tokens)] == paths[-1].tokens:
                earlier = paths.pop()
                actions, weights = earlier.actions + actions, earlier.weights + weights
            paths.append(Trajectory(tokens, actions, (), asked.images, weights))
        if not paths:
            raise UnusableRow("every assistant turn has a weight of 0")
        return paths

    def _finished(self, task: Task, prompt: Prompt, turns: list[Message]) -> tuple[int, ...]:
        """Returns the tokens of a whole exchange, as a classifier sees it."""
        if self._renderer.is_bare(task):
            text = prompt.text + "".join(turn["content"] for turn in turns)
        else:
            messages = [*prompt.guarded, *turns]
            if (begun := prompt.guarded[-1])["role"] == turns[0]["role"] == "assistant":
                messages = [*prompt.guarded[:-1], {**turns[0], "content": begun["content"] + turns[0]["content"]}]
                messages += turns[1:]
            text = self._renderer.text(task, messages, finished=True)
        return self._renderer.tokens(task, text, prompt.images)

    def _check_reply(self, task: Task, turns: Sequence[Message]) -> None:
        reserved = (*self._renderer.image_tokens, *[MARK] * bool(task.images))
        if held := next((token for token in reserved for turn in turns if token in turn["content"]), None):
            raise UserError(
                f"{task.id}: a reply holds {held}, which the model keeps for the prompt's images. Remove it."
            )

    def _trained_turns(self, task: Task, prompt: Prompt, messages: Sequence[Message]) -> list[int]:
        """Returns the indices of the assistant messages to train on."""
        first = len(prompt.guarded)
        earlier: list[int] = []
        if self.reading.earlier_turns and not isinstance(task.prompt, str):
            uncut = {message["content"] for message in self._renderer.as_typed(task, composed(task.prompt))}
            asked = next((index for index, message in enumerate(messages) if message["role"] == "user"), first)
            # An assistant turn at the very end of the prompt is a prefill, which the reply continues.
            earlier = [index for index in range(asked, first - 1) if messages[index]["content"] in uncut]
        return [
            index
            for index in (*earlier, *range(first, len(messages)))
            if messages[index]["role"] == "assistant" and _weight(messages[index])
        ]


def _weight(message: Message) -> float:
    """Returns how much a turn counts in the loss, under the key of OpenAI, ms-swift or LlamaFactory."""
    given = [float(message[key]) for key in WEIGHT_KEYS if isinstance(message.get(key), int | float)]
    return math.prod(given)
