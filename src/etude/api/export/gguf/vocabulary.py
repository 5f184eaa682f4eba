"""Describes a tokenizer as llama.cpp rebuilds it: byte-level BPE, or SentencePiece's BPE with bytes to fall back on."""

import json
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Regex, pre_tokenizers

from etude.api.export.gguf.families import Unconvertible
from etude.chat.text_encoder import bos_in_use

log = logging.getLogger("etude")

_SAMPLE = "I'LL say: they're   camelCase HTTPServer, 1234567 or 3.14/x\r\n\n\t  naïve कि 数学 🙂!!\n/ \n end  "
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
SPLIT_PATTERNS = {
    "qwen2": rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",
    "dbrx": rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",
    "tekken": rf"{'|'.join(_CASED)}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",
    "gpt-4o": "".join(f"{one}{_CONTRACTION}?|" for one in _CASED) + rf"\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",
}
"""Maps llama.cpp's name for a way of splitting text into words to its pattern. A file holds only the name."""


def splitters() -> dict[str, Any]:
    """Maps llama.cpp's name for each way of splitting text to a pre-tokenizer that splits so."""
    gpt2, as_bytes = (pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splits) for splits in (True, False))
    return {
        "gpt-2": gpt2,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt2]),
    } | {
        name: pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
        for name, pattern in SPLIT_PATTERNS.items()
    }


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    tokens: list[str]
    """The text of each id. Rows of the embedding past the tokenizer's last token are left out."""
    merges: list[tuple[str, str]]
    splitter: str | None
    """llama.cpp's name for the way that byte-level BPE splits text. It is None for SentencePiece."""

    @classmethod
    def of(cls, tokenizer: Any, rows: int) -> "Vocabulary":
        """Describes the tokenizer of a model whose embedding has this many rows, or raises `Unconvertible`."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        model: dict[str, Any] = json.loads(backend.to_str())["model"] if backend else {"type": type(tokenizer).__name__}
        if backend is None or model["type"] != "BPE":
            raise Unconvertible(f"its tokenizer is of the kind {model['type']}, and Etude converts only BPE")
        by_id = {index: token for token, index in tokenizer.get_vocab().items() if index < rows}
        tokens = [by_id.get(index, f"[unused {index}]") for index in range(max(by_id) + 1)]
        merges = [(left, right) for left, right in model["merges"]]
        normalised = backend.normalizer.normalize_str(_SAMPLE) if backend.normalizer else _SAMPLE
        if normalised.replace("▁", " ").removeprefix(" ") != _SAMPLE:
            raise Unconvertible("its tokenizer changes text before it splits it, which llama.cpp would not do")
        words = _words(backend.pre_tokenizer, normalised)
        if model["byte_fallback"] and len(words) == 1:
            return cls(tokenizer, tokens, merges, None)
        name = next((name for name, splitter in splitters().items() if _words(splitter, _SAMPLE) == words), None)
        if name is None or not merges:
            raise Unconvertible("its tokenizer splits text in a way for which Etude knows no name in llama.cpp")
        # Llama 3 splits as DBRX does, but takes a whole word that is in the vocabulary without merging up to it.
        return cls(tokenizer, tokens, merges, "llama-bpe" if name == "dbrx" and model["ignore_merges"] else name)

    def write(self, writer: GGUFWriter, stops: Collection[int]) -> None:
        """Adds the tokenizer, its chat templates and the tokens that end a reply to a file."""
        tokenizer, types = self.tokenizer, self._types()
        writer.add_tokenizer_model("gpt2" if self.splitter else "llama")
        writer.add_tokenizer_pre(self.splitter or "default")
        writer.add_token_types(types)
        if self.splitter:
            writer.add_token_list(self.tokens)
            writer.add_token_merges([f"{left} {right}" for left, right in self.merges])
        else:
            pairs = zip(self.tokens, types, strict=True)
            writer.add_token_list([t.replace("▁", " ") if kind == TokenType.USER_DEFINED else t for t, kind in pairs])
            # llama.cpp first joins the pair whose result scores highest, so a token scores by its earliest merge.
            ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(self.merges))) for token in self.tokens])
            writer.add_add_space_prefix(self._adds_a_space())
        writer.add_add_bos_token(bos_in_use(tokenizer) is not None)
        writer.add_add_eos_token(False)
        for name in ("bos", "unk", "pad"):
            if (token := getattr(tokenizer, f"{name}_token_id")) is not None and token < len(self.tokens):
                getattr(writer, f"add_{name}_token_id")(token)
        self._write_stops(writer, stops)
        if templates := tokenizer.chat_template:
            named = templates if isinstance(templates, dict) else {"default": templates}
            writer.add_chat_template([{"name": name, "template": text} for name, text in named.items()])

    def _write_stops(self, writer: GGUFWriter, stops: Collection[int]) -> None:
        known = (token for token in stops if token < len(self.tokens))
        ordered = sorted(known, key=lambda token: (token != self.tokenizer.eos_token_id, token))
        places = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token in zip(places, ordered, strict=False):
            add(token)
        writer.add_array("tokenizer.ggml.eos_token_ids", ordered)  # Ollama reads this list
        if unnamed := [self.tokens[token] for token in ordered[len(places) :]]:
            log.warning(f"llama.cpp reads three end tokens from a file. Give it {', '.join(unnamed)} as stop strings.")

    def _types(self) -> list[int]:
        added, known = self.tokenizer.added_tokens_decoder, set(self.tokenizer.get_vocab().values())

        def type_of(index: int, token: str) -> TokenType:
            if index not in known:
                return TokenType.UNUSED
            if not self.splitter and index == self.tokenizer.unk_token_id:
                return TokenType.UNKNOWN
            if not self.splitter and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                return TokenType.BYTE
            if index in added:
                return TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
            return TokenType.NORMAL

        return [int(type_of(index, token)) for index, token in enumerate(self.tokens)]

    def _adds_a_space(self) -> bool:
        """True if the tokenizer puts a space before a prompt's text.

        llama.cpp does so at the start and after every special token, or never. Some tokenizers do so at the start
        alone, and for a chat model it is then the text after a special token that matters.
        """
        before = (self.tokenizer.eos_token or "") if self.tokenizer.chat_template else ""
        return any(piece.startswith("▁") for piece in self.tokenizer.tokenize(f"{before}a"))


def _words(splitter: Any, text: str) -> list[str]:
    return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
