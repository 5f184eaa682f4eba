"""Finds the places where a text spells one of a model's special or added tokens."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from etude.chat.literal_text import finder
from etude.chat.template import ChatTemplate
from etude.chat.thoughts import THOUGHT_TAG
from etude.chat.tool_calls import CALL_MARKERS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class TokenFinders:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", template: ChatTemplate, for_images: Sequence[str]) -> None:
        """`for_images` are the spellings that stand for images, and are empty for a model that reads text only."""
        self._tokenizer, self._template, self._for_images = tokenizer, template, list(for_images)

    @cached_property
    def special(self) -> re.Pattern[str]:
        """Finds the special tokens and the marks of images, other than thinking tags."""
        return finder(self._special + self._for_images)

    @cached_property
    def added(self) -> re.Pattern[str]:
        """Finds every added token, whether special or ordinary like the tags around a tool's result."""
        return finder([token.content for token in self._tokenizer.added_tokens_decoder.values()] + self._for_images)

    @cached_property
    def typed(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """Finds the tokens that stay text in an assistant's message, and those that do in any other.

        Tokens for images are not among them, since `image_marks.placed` checks those.
        """
        tokenizer = self._tokenizer
        special = [text for text in self._special if text not in self._for_images]
        boundaries = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
        framing = [text for text in special if text in boundaries or text in self._template.frame]
        return finder(text for text in framing if text not in CALL_MARKERS), finder(special)

    @cached_property
    def _special(self) -> list[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.special and not THOUGHT_TAG.fullmatch(token.content)]
