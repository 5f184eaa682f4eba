"""Reconciles a model's embedding and head with a tokenizer that has fewer tokens than they have rows, or more."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from etude.errors import UserError


def tokenless_rows(network: Any, tokenizer: Any) -> list[int]:
    """Returns the ids that the head can give and the tokenizer cannot decode. Many heads are padded with such rows."""
    return sorted(set(range(network.config.get_text_config().vocab_size)).difference(tokenizer.get_vocab().values()))


def missing_row(token: int, rows: int, text: str | None = None) -> UserError:
    """Returns the error for a token that the embedding has no row for."""
    return UserError(
        f"model.path: the tokenizer has more tokens than the model's embedding has rows ({rows}), and this run uses "
        f"token {token}{f' ({text})' if text else ''}. Call model.resize_token_embeddings(len(tokenizer)) and save the "
        "model again, or use the tokenizer that it was trained with."
    )


def check_embedded(network: Any, sequences: Iterable[Sequence[int]]) -> None:
    rows = network.config.get_text_config().vocab_size
    if (largest := max(map(max, sequences))) >= rows:
        embedding = network.get_input_embeddings()  # a few families embed more tokens than their head can give
        if largest >= (rows := getattr(embedding, "num_embeddings", rows)):
            raise missing_row(largest, rows)


@torch.no_grad()
def resize_vocabulary(network: Any, rows: int) -> None:
    """Gives the embedding and the head this many rows. New rows are the mean of the old, so nothing is random."""
    if (before := len(network.get_input_embeddings().weight)) == rows:
        return
    with torch.random.fork_rng(devices=[]):
        network.resize_token_embeddings(rows, mean_resizing=False)
    for module in (network.get_input_embeddings(), network.get_output_embeddings()):
        for weight in module.requires_grad_(False).parameters():
            weight[before:] = weight[:before].mean(0, dtype=torch.float32)
