"""Compares an exported model with the trained one, by their logits on a short text."""

from typing import Any

import torch
from torch import Tensor

from etude.errors import RunError
from etude.model.vision.processing import Processing, sample_image, token_types

PROBE = "A baker has 12 eggs and buys 30 more. How many eggs does she have? She has 12 + 30 = 42 eggs."
_TOLERANCE = 1e-3  # relative to the largest logit, in float32


def probe_inputs(tokenizer: Any, processing: Processing | None) -> dict[str, Tensor]:
    """Returns the inputs on which logits are compared.

    They include an image if the model takes one, so that the vision encoder and the aligner are checked too.
    """
    tokens = torch.tensor([tokenizer.encode(PROBE)])
    if processing is None:
        return {"input_ids": tokens}
    inputs = processing.smallest().inputs([sample_image()])
    tokens = torch.cat([inputs["input_ids"], tokens], dim=1)
    return token_types(inputs, tokens) | {"input_ids": tokens}


@torch.no_grad()
def logits_of(network: Any, probe: dict[str, Tensor]) -> Tensor:
    logits: Tensor = network(**probe, use_cache=False).logits
    return logits


def check_equal(found: Tensor, wanted: Tensor) -> None:
    gap = (found - wanted).abs().max()
    if not gap <= _TOLERANCE * wanted.abs().max():
        raise RunError(f"The exported model's logits differ from the trained one's by {gap:.2g}. Nothing was written.")
