"""Applies the model's chat template, or the user's, and finds out by trial what kinds of message it shows."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from etude.chat.tool_schemas import Schema
from etude.config.data import DataConfig
from etude.types import Message

# Some templates write today's date, which would change every prompt at midnight. A template cannot be passed a
# replacement function, so a macro that gives a fixed date shadows `strftime_now`.
_DIRECTIVES = [f"%{letter}" for letter in "aAbBdHIjmMpSyY"]
_FIXED = {name: datetime(2025, 1, 1).strftime(name) for name in _DIRECTIVES}
_FIXED |= {"%-d": "1", "%-m": "1", "%e": " 1", "%F": "2025-01-01", "%T": "00:00:00"}
_FILTERS = "".join(f"|replace('{name}', '{text}')" for name, text in _FIXED.items())
FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro %}{{ '' }}"

PROBE = "some words to look for"


class ChatTemplate:
    def __init__(self, tokenizer: Any, own_source: str | None, config: DataConfig) -> None:
        self.tokenizer, self._own_source, self._variables = tokenizer, own_source, config.chat_template_kwargs
        self._roles_shown = {"user": True}

    def source(self, *, with_tools: bool = False) -> str:
        """Returns the template's text, which is empty if there is none. A model may have a second one for tools."""
        if not (self._own_source or self.tokenizer.chat_template):
            return ""
        text: str = self.tokenizer.get_chat_template(self._own_source, [{}] if with_tools else None)
        return text

    @cached_property
    def takes_parts(self) -> bool:
        """True if the template accepts content as a list of text and image parts.

        A text-only one would print the list.
        """
        return self._shows([{"type": "text", "text": PROBE}])

    @cached_property
    def needs_parts(self) -> bool:
        """True if the template shows content only as a list of parts. LLaVA's leaves plain text out."""
        return not self._shows(PROBE) and self.takes_parts

    @cached_property
    def takes_system(self) -> bool:
        return self.tried(self.probe("system", "user")).count(PROBE) == 2

    @cached_property
    def frame(self) -> str:
        """Returns the text that the template writes around the messages of a plain conversation."""
        turns = self.probe("user", "assistant", "user")
        return self.tried([*self.probe("system"), *turns]) + self.tried(turns)

    @cached_property
    def thinking_switch(self) -> str | None:
        """Returns the name of the variable by which the template turns thinking off, if it has one."""

        def prompt(**variables: Any) -> str:
            return self.tried(self.probe("user"), **variables)

        names = ("enable_thinking", "thinking")
        return next((name for name in names if "" != prompt(**{name: False}) != prompt(**{name: True})), None)

    def shows_later(self, role: str) -> bool:
        """True if the template shows a message of this role after a reply. Many silently skip some roles."""
        if role not in self._roles_shown:
            self._roles_shown[role] = self.tried(self.probe("user", "assistant", role)).count(PROBE) == 3
        return self._roles_shown[role]

    def probe(self, *roles: str) -> list[Message]:
        """Returns a message of each role, each of which says `PROBE`."""
        return [self.message(role, PROBE) for role in roles]

    def message(self, role: str, text: str) -> Message:
        return {"role": role, "content": [{"type": "text", "text": text}] if self.needs_parts else text}

    def tried(self, messages: list[Message], tools: Sequence[Schema] = (), **options: Any) -> str:
        """Renders the messages as `applied` does, but returns empty text if the template refuses them."""
        try:
            return self.applied(messages, tools, **options)
        except Exception:  # a template can raise any exception
            return ""

    def applied(
        self, messages: list[Message], tools: Sequence[Schema] = (), *, finished: bool = False, **variables: Any
    ) -> str:
        """Renders the messages, with the generation prompt unless `finished`. Raises whatever the template raises."""
        source = self.source(with_tools=bool(tools)) or None
        continues = messages[-1]["role"] == "assistant" and not finished
        text: str = self.tokenizer.apply_chat_template(
            messages,
            chat_template=FIXED_DATE + source if source and "strftime_now" in source else source,
            tokenize=False,
            add_generation_prompt=not (continues or finished),
            continue_final_message=continues,
            **self._variables | variables | ({"tools": list(tools)} if tools else {}),
        )
        return text

    def _shows(self, content: object) -> bool:
        text = self.tried([{"role": "user", "content": content}])
        return PROBE in text and not any(f"{quote}{PROBE}{quote}" in text for quote in "'\"")
