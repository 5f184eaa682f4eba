"""Tokenizes rendered text, with exactly one BOS if the model uses one, and with guarded spellings kept as text."""

import unicodedata
from typing import TYPE_CHECKING

from etude.chat.literal_text import tokens_after, tokens_of
from etude.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class TextEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer, self._bos = tokenizer, bos_in_use(tokenizer)

    def plain_tokens(self, text: str) -> tuple[int, ...]:
        """Tokenizes text that gets no template."""
        return tuple(self._encode([text])[0])

    def tokens_after(self, before: str, text: str) -> tuple[int, ...]:
        """Tokenizes `text` as a continuation of `before`, since many tokenizers add a space before a first word."""
        return tuple(tokens_after(before, text, self._tokenized_as_is))

    def document_tokens(self, text: str) -> tuple[int, ...]:
        """Returns the tokens of a plain document, with the boundaries that the model saw around one in pretraining."""
        tokens, end = self._encode([unicodedata.normalize("NFC", text)])[0], self._tokenizer.eos_token_id
        start = [] if self._bos is not None else self._with_start([])
        return (*start, *tokens, *([] if end is None or tokens[-1] == end else [end]))

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [self._with_start(tokens) for tokens in tokens_of(texts, self._tokenized_as_is)] if texts else []

    def _tokenized_as_is(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )
        return list(encoded["input_ids"])

    def _with_start(self, tokens: list[int]) -> list[int]:
        if self._bos is not None:
            start = next((index for index, token in enumerate(tokens) if token != self._bos), len(tokens))
            return [self._bos, *tokens[start:]]
        if tokens:
            return tokens
        # The first sampled token needs one before it, and a document boundary is what the model saw in pretraining.
        for boundary in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if boundary is not None:
                return [boundary]
        raise UserError("A prompt has no tokens, and the tokenizer has no BOS or EOS to start from. Give it some text.")


def bos_in_use(tokenizer: "PreTrainedTokenizerBase") -> int | None:
    """Returns the BOS token if the tokenizer or the template adds it, and otherwise None.

    Many tokenizers define a BOS that their model never sees.
    """
    bos: int | None = tokenizer.bos_token_id
    adds_it = tokenizer("a", add_special_tokens=True)["input_ids"][:1] == [bos]
    return bos if adds_it or "bos_token" in str(tokenizer.chat_template) else None
