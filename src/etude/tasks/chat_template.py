"""Messages become text, by the model's chat template or the user's."""

from datetime import datetime
from functools import cached_property
from typing import Any

from etude.config.data import DataConfig
from etude.types import Message

# Some templates write today's date, which would change every prompt at midnight. They can be handed no function, so
# a macro hides theirs.
_DIRECTIVES = [f"%{letter}" for letter in "aAbBdHIjmMpSyY"]
_FIXED = {name: datetime(2025, 1, 1).strftime(name) for name in _DIRECTIVES}
_FIXED |= {"%-d": "1", "%-m": "1", "%e": " 1", "%F": "2025-01-01", "%T": "00:00:00"}
_FILTERS = "".join(f"|replace('{name}', '{text}')" for name, text in _FIXED.items())
_FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro %}{{ '' }}"
_PROBE = "some words to look for"


class ChatTemplate:
    def __init__(self, tokenizer: Any, own_source: str | None, config: DataConfig) -> None:
        self._tokenizer, self._own_source, self._variables = tokenizer, own_source, config.chat_template_kwargs

    @cached_property
    def takes_parts(self) -> bool:
        """Whether a message's content may be a list of texts and images. A template for text would print the list."""
        return self._shows([{"type": "text", "text": _PROBE}])

    @cached_property
    def needs_parts(self) -> bool:
        """LLaVA's would leave plain text out."""
        return not self._shows(_PROBE) and self.takes_parts

    def _shows(self, content: object) -> bool:
        try:
            text = self.render([{"role": "user", "content": content}])
        except Exception:  # such as adding a list to a string
            return False
        return _PROBE in text and f"'{_PROBE}'" not in text

    @cached_property
    def closing(self) -> tuple[str, str]:
        """What stands between a reply's last word and the token that ends its turn, and that token."""
        content: Any = [{"type": "text", "text": _PROBE}] if self.takes_parts else _PROBE
        turns = [{"role": role, "content": content} for role in ("user", "assistant")]
        after = self.render(turns, finished=True).rpartition(_PROBE)[2]
        special = (token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)
        if found := sorted((after.index(token), token) for token in special if token in after):
            return after[: found[0][0]], found[0][1]
        return "", self._tokenizer.eos_token or ""

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """A base model's own may lack the one that ends a turn, which SFT teaches it."""
        try:
            end = self.closing[1]
        except Exception:  # there is no template, or it takes no such conversation
            return frozenset()
        return frozenset([self._tokenizer.convert_tokens_to_ids(end)] if end else [])

    def render(self, messages: list[Message], *, finished: bool = False) -> str:
        """Ready for a reply, unless `finished`. Raises whatever the template does."""
        source = self._tokenizer.get_chat_template(self._own_source)
        continues = messages[-1]["role"] == "assistant" and not finished
        text: str = self._tokenizer.apply_chat_template(
            messages,
            chat_template=_FIXED_DATE + source if "strftime_now" in source else source,
            tokenize=False,
            add_generation_prompt=not (continues or finished),
            continue_final_message=continues,
            **self._variables,
        )
        return text
