"""Renders messages as text with the model's chat template, or the user's."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any

from etude.chat.tool_calls import ToolCall, find_calls
from etude.chat.tool_prompt import in_plain_messages
from etude.config.data import DataConfig
from etude.types import Message

# Some templates write today's date, which would change every prompt at midnight. A template cannot be passed a
# replacement function, so a macro that gives a fixed date shadows `strftime_now`.
_DIRECTIVES = [f"%{letter}" for letter in "aAbBdHIjmMpSyY"]
_FIXED = {name: datetime(2025, 1, 1).strftime(name) for name in _DIRECTIVES}
_FIXED |= {"%-d": "1", "%-m": "1", "%e": " 1", "%F": "2025-01-01", "%T": "00:00:00"}
_FILTERS = "".join(f"|replace('{name}', '{text}')" for name, text in _FIXED.items())
FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro %}{{ '' }}"
_PROBE = "some words to look for"


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, own_source: str | None, config: DataConfig, tools: Sequence[dict[str, Any]] = ()
    ) -> None:
        self.tools = list(tools)
        self._roles_shown = {"user": True}
        self._tokenizer, self._own_source, self._variables = tokenizer, own_source, config.chat_template_kwargs

    @cached_property
    def takes_parts(self) -> bool:
        """True if the template accepts content as a list of text and image parts.

        A text-only one would print the list.
        """
        return self._shows([{"type": "text", "text": _PROBE}])

    @cached_property
    def needs_parts(self) -> bool:
        """True if the template shows content only as a list of parts. LLaVA's leaves plain text out."""
        return not self._shows(_PROBE) and self.takes_parts

    def _shows(self, content: object) -> bool:
        try:
            text = self._applied([{"role": "user", "content": content}])
        except Exception:  # such as adding a list to a string
            return False
        return _PROBE in text and not any(f"{quote}{_PROBE}{quote}" in text for quote in "'\"")

    @cached_property
    def closing(self) -> tuple[str, str]:
        """Returns the text between a reply's last word and the token that ends its turn, and that token."""
        after = self._applied(self._probe("user", "assistant"), finished=True).rpartition(_PROBE)[2]
        special = (token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)
        if found := sorted((after.index(token), token) for token in special if token in after):
            return after[: found[0][0]], found[0][1]
        return "", self._tokenizer.eos_token or ""

    @cached_property
    def frame(self) -> str:
        """Returns the text that the template writes around the messages of a plain conversation."""
        turns = self._probe("user", "assistant", "user")
        return self._tried([*self._probe("system"), *turns]) + self._tried(turns)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """Returns the token that ends a turn.

        SFT teaches a base model this token, but its own stop tokens may lack it.
        """
        try:
            end = self.closing[1]
        except Exception:  # there is no template, or it takes no such conversation
            return frozenset()
        return frozenset([self._tokenizer.convert_tokens_to_ids(end)] if end else [])

    def render(self, messages: list[Message], *, finished: bool = False) -> str:
        """Renders the messages, with the generation prompt unless `finished`. Raises whatever the template raises."""
        if self.tools and not self.takes_tools:
            return self._applied(
                in_plain_messages(messages, self.tools, has_system=self._takes_system), finished=finished
            )
        return self._applied(messages, self.tools, finished=finished)

    @cached_property
    def takes_tools(self) -> bool:
        """True if the template lists the tools, shows a tool result after a reply, and writes calls that Etude can
        parse.
        """
        exchange = self._probe("user", "assistant", "tool")
        text, name = self._tried(exchange, self.tools), self.tools[0]["function"]["name"]
        if text.count(_PROBE) != 3 or name not in text or text == self._tried(exchange):
            return False
        call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": {"x": "y"}}}
        calling = [exchange[0], {"role": "assistant", "content": "", "tool_calls": [call]}]
        asked, whole = self._tried(calling[:1], self.tools), self._tried(calling, self.tools, finished=True)
        written = whole[len(commonprefix([asked, whole])) :]  # noqa: RUF071 - these are not paths
        for token in self._tokenizer.added_tokens_decoder.values():
            written = written.replace(token.content, "") if token.special else written  # replies lack them too
        return find_calls(written, [name]) == [ToolCall(name, {"x": "y"})]

    def shows_later(self, role: str) -> bool:
        """True if the template shows a message of this role after a reply. Many silently skip some roles."""
        if role not in self._roles_shown:
            made_plain = role == "tool" and bool(self.tools)
            self._roles_shown[role] = (
                made_plain or self._tried(self._probe("user", "assistant", role)).count(_PROBE) == 3
            )
        return self._roles_shown[role]

    @cached_property
    def _takes_system(self) -> bool:
        return self._tried(self._probe("system", "user")).count(_PROBE) == 2

    def _probe(self, *roles: str) -> list[Message]:
        content: Any = [{"type": "text", "text": _PROBE}] if self.takes_parts else _PROBE
        return [{"role": role, "content": content} for role in roles]

    def _tried(self, messages: list[Message], tools: Sequence[dict[str, Any]] = (), *, finished: bool = False) -> str:
        try:
            return self._applied(messages, tools, finished=finished)
        except Exception:  # a template can raise any exception
            return ""

    def _applied(self, messages: list[Message], tools: Sequence[dict[str, Any]] = (), *, finished: bool = False) -> str:
        source = self._tokenizer.get_chat_template(self._own_source)
        continues = messages[-1]["role"] == "assistant" and not finished
        text: str = self._tokenizer.apply_chat_template(
            messages,
            chat_template=FIXED_DATE + source if "strftime_now" in source else source,
            tokenize=False,
            add_generation_prompt=not (continues or finished),
            continue_final_message=continues,
            **self._variables | ({"tools": list(tools)} if tools else {}),
        )
        return text
