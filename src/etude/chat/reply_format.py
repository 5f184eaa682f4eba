"""Finds out from a chat template how its model writes a reply: how it thinks, and how it ends its turn."""

import re
from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix

from etude.chat.template import PROBE, ChatTemplate
from etude.chat.thought_styles import THINK, style_of
from etude.chat.tool_schemas import Schema
from etude.types import Message

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Templates and data sets keep a message's thinking under one of these keys."""

_THOUGHT = "a thought to look for"
_INLINE_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_CALL_ENDS = ("<|call|>", "<|tool_response>", "<|observation|>")
"""In gpt-oss, Gemma 4 and GLM, a turn that calls a tool ends with one of these tokens, and not with the usual one."""


def reasoning_of(message: Message) -> str:
    return next((text for key in REASONING_KEYS if isinstance(text := message.get(key), str) and text.strip()), "")


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


class ReplyFormat:
    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._tokenizer = template, template.tokenizer
        self.style = style_of(template.source())
        self.thinks = self.style.sign in template.source()
        """True if the template knows of thinking at all."""
        opening, closing = (re.escape(text.strip()) for text in (self.style.opening, self.style.closing))
        self._empty_thought = rf"\s*(?:{opening}\s*)?{closing}\s*"
        self._thought_marks_at_end = re.compile(rf"(?:{opening}\s*)?(?:{closing}\s*)?\Z")

    @cached_property
    def reasoning_key(self) -> str | None:
        """Returns the key under which the template reads a message's thinking, or None if it reads none."""
        call = {"id": "call00000", "type": "function", "function": {"name": "name", "arguments": {}}}
        samples = ((key, {key: _THOUGHT} | more) for more in ({}, {"tool_calls": [call]}) for key in REASONING_KEYS)
        return next((key for key, fields in samples if _THOUGHT in self._sample(fields)), None)

    @cached_property
    def thought_closing(self) -> str:
        """Returns the text that the model writes between the last word of a thought and the first of its answer."""
        shown = self._sample({self.reasoning_key: _THOUGHT}) if self.reasoning_key else ""
        return shown.partition(_THOUGHT)[2].partition(PROBE)[0] or self.style.closing

    @cached_property
    def closing(self) -> tuple[str, str]:
        """Returns the text between a reply's last word and the token that ends its turn, and that token.

        Where a finished reply has no such token, as in GLM, the marker of the next role ends it.
        """
        finished = self._template.applied(self._template.probe("user", "assistant"), finished=True)
        followed = self._template.tried(self._template.probe("user", "assistant", "user")).split(PROBE)
        added = self._tokenizer.added_tokens_decoder.values()
        ends = [one.content for one in added if one.special and one.content not in self.style.markers]
        ends += filter(None, [self._tokenizer.eos_token])
        for after in (finished.rpartition(PROBE)[2], *followed[2:-1]):
            if found := sorted((after.index(token), token) for token in ends if token in after):
                return after[: found[0][0]], found[0][1]
        return "", self._tokenizer.eos_token or ""

    @cached_property
    def call_end(self) -> str | None:
        """Returns the token that ends a turn with a tool call, if that is not the usual one."""
        known = self._tokenizer.get_added_vocab()
        return next((token for token in _CALL_ENDS if token in known and token in self._template.source()), None)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """Returns the tokens that end a turn. SFT teaches them to a base model, whose own stop tokens may lack them."""
        try:
            ends = (self.closing[1], self.call_end)
        except Exception:  # there is no template, or it takes no such conversation
            return frozenset()
        return frozenset(self._tokenizer.convert_tokens_to_ids(end) for end in ends if end)

    def with_thought_in_place(self, message: Message) -> Message:
        """Moves an assistant's thinking to where the template reads it: into its field, or else into the content."""
        thought, content = reasoning_of(message), message["content"]
        if not thought and self.style is not THINK and (inline := _INLINE_THOUGHT.match(content)):
            thought, content = inline[1].strip(), content[inline.end() :]
        elif not thought:
            return message
        if self.reasoning_key:
            return without_reasoning(message) | {self.reasoning_key: thought, "content": content}
        return without_reasoning(message) | {"content": self.style.wrap(thought) + content}

    def thought_marks_ending(self, prompt: str) -> str:
        """Returns the end of a prompt, if that opens a thought or holds an empty one."""
        found = self._thought_marks_at_end.search(prompt[-64:])
        return found[0] if found and not self.style.in_channels else ""

    def alone(self, reply: Message, tools: Sequence[Schema] = ()) -> str:
        """Returns what the template writes for a reply to one question, from the start of the assistant's turn.

        An empty thought is left out. The result is empty if the template refuses the reply.
        """
        asked = self._template.probe("user")
        prompt, whole = self._template.tried(asked, tools), self._template.tried([*asked, reply], tools, finished=True)
        start = prompt.removesuffix(marks := self.thought_marks_ending(prompt)).rpartition(PROBE)[2]
        after_question = whole.partition(PROBE)[2]
        text = after_question[len(commonprefix([start, after_question])) :]  # noqa: RUF071 - these are not paths
        if self.style.closing.strip() not in text:  # the template has opened a thought, and left its end to the content
            text = text.removeprefix(marks)
        return text if self.style.in_channels else re.sub(rf"\A{self._empty_thought}", "", text)

    def _sample(self, fields: Message) -> str:
        return self.alone(self._template.message("assistant", PROBE) | fields)
