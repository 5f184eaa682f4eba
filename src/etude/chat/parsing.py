"""Turns sampled tokens into a reply's text, and that text into a message with reasoning, content and tool calls."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from etude.chat.literal_text import finder, guard, unguarded
from etude.chat.thought_styles import ThoughtStyle
from etude.chat.thoughts import THOUGHT_TAG, split_thoughts
from etude.chat.tool_calls import CALL_MARKERS, as_message_field, find_calls, split_calls
from etude.chat.tool_prompt import json_in_tags
from etude.chat.tool_schemas import Schema, properties_by_name
from etude.types import Message


class ReplyParser:
    def __init__(self, tokenizer: Any, style: ThoughtStyle) -> None:
        self._tokenizer, self._style = tokenizer, style

    def reply_of(self, prompt: Sequence[int], tokens: Sequence[int], prefill: str = "") -> str:
        """Returns a finished reply as rewards and tools read it.

        Where the model ships a schema for its replies that finds calls or a thought which `text_of` misses, the reply
        is written out again from what the schema found.
        """
        text = self.text_of(tokens, prefill, prompt[-1:])
        if (message := self.by_own_schema(prompt, tokens)) is None:
            return text
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        thought = str(message.get("reasoning_content") or message.get("thinking") or "").strip()
        names = [call.get("name") for call in calls]
        misses_calls = calls and names != [call.name for call in find_calls(text, names)]
        if not (misses_calls or (thought and not THOUGHT_TAG.search(text))):
            return text
        said: str = message["content"] + json_in_tags([{"name": "", "arguments": {}} | call for call in calls])
        return (f"<think>{thought}{'</think>' * bool(said)}" if thought else "") + said

    def text_of(self, tokens: Sequence[int], prefill: str = "", before: Sequence[int] = ()) -> str:
        """Decodes a reply that follows `prefill`, whose last token is `before`.

        The result has thinking tags around each thought, whatever the model marked it with. Of the special tokens, only
        thinking tags and those of tool calls are kept.
        """
        text = self._decoded(tokens)
        if prefill:  # some tokenizers drop a text's leading space, which here stands between the prefill and the rest
            whole, start = self._decoded([*before, *tokens]), self._decoded(before)
            text = whole.removeprefix(start) if whole.startswith(start) else text
        if not self._style.markers:
            return prefill + text
        return unguarded(self._markers.sub("", self._style.translate(prefill + text)))

    def message_of(self, reply: str, tools: Sequence[Schema] = ()) -> Message:
        """Splits a reply's text into a message. It has calls only if there are tools, and all are well formed."""
        parts, properties = split_thoughts(reply), properties_by_name(tools)
        thinking, said = parts.thinking, parts.all_said.lstrip() if THOUGHT_TAG.search(reply) else reply
        if parts.unfinished_at is not None:
            thinking += THOUGHT_TAG.sub("", reply[parts.unfinished_at :], count=1)
        message: Message = {"role": "assistant", "content": said}
        if thinking.strip():
            message["reasoning_content"] = thinking.strip()
        content, calls = split_calls(said, properties) if tools else (said, [])
        if calls and not any(call.malformed for call in calls):
            fields = [as_message_field(call, properties.get(call.name, {})) for call in calls]
            message |= {"content": content, "tool_calls": fields}
        return message

    def by_own_schema(self, prompt: Sequence[int], tokens: Sequence[int]) -> Message | None:
        """Returns the message that the tokenizer's own response template reads, or None if it has none or fails."""
        if getattr(self._tokenizer, "response_template", None) is not None:
            with suppress(ValueError, TypeError):
                if message := self._tokenizer.parse_response(list(tokens), prefix=list(prompt)):
                    content = (message.get("content") or "").removesuffix(self._tokenizer.eos_token or "")
                    return {**message, "content": content}
        return None

    def _decoded(self, tokens: Sequence[int]) -> str:
        def decode(ids: Sequence[int], *, skip: bool = False) -> str:
            text: str = self._tokenizer.decode(list(ids), skip_special_tokens=skip, clean_up_tokenization_spaces=False)
            return text

        if not self._marker_ids and self._shown_ids.isdisjoint(tokens):
            return decode(tokens, skip=True)
        kept = [token for token in tokens if token not in self._hidden_ids]
        # A marker counts only as a token. Where the model spells one out, it stays text.
        runs = groupby(kept, key=self._marker_ids.__contains__)
        return "".join(decode([*run]) if is_marker else guard(decode([*run]), self._spelled) for is_marker, run in runs)

    @cached_property
    def _special(self) -> dict[int, str]:
        return {id_: token.content for id_, token in self._tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def _shown_ids(self) -> frozenset[int]:
        return frozenset(id_ for id_, text in self._special.items() if text in CALL_MARKERS or THOUGHT_TAG.match(text))

    @cached_property
    def _marker_ids(self) -> frozenset[int]:
        return frozenset(id_ for text, id_ in self._tokenizer.get_added_vocab().items() if text in self._style.markers)

    @cached_property
    def _hidden_ids(self) -> frozenset[int]:
        return frozenset(self._special) - self._shown_ids - self._marker_ids

    @cached_property
    def _spelled(self) -> re.Pattern[str]:
        return finder(self._tokenizer.convert_ids_to_tokens(list(self._marker_ids)))

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._style.markers)))
