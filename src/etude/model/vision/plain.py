"""Prepares images for a model's own transformers forward pass, on the plain path."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from etude.images.image_ref import ImageRef
from etude.model.vision.cache import BoundedCache
from etude.model.vision.parts import parts_of
from etude.model.vision.processing import Processing, token_types


class PlainImages:
    """Supplies a prompt's image inputs.

    If the vision encoder and the aligner are frozen, their output is cached for each distinct prompt's images.
    """

    def __init__(self, network: Any, processing: Processing, cache_bytes: int, dtype: torch.dtype) -> None:
        self._network, self._processing, self._dtype = network, processing, dtype
        self._cache = BoundedCache(cache_bytes)
        self._latest: tuple[tuple[ImageRef, ...], dict[str, Tensor]] = ((), {})
        seeing = (module for module, part in parts_of(network).items() if part != "llm")
        self._frozen = not any(weight.requires_grad for module in seeing for weight in module.parameters(False))

    @contextmanager
    def showing(self, images: tuple[ImageRef, ...], tokens: Tensor) -> Iterator[dict[str, Tensor]]:
        """Yields the image keyword arguments for one forward pass or generation over `tokens` [1, length]."""
        if self._latest[0] != images:  # a group's replies come in a row, so one entry is enough
            self._latest = (images, self._processing.inputs(images))
        keywords = {
            name: value.to(tokens.device, self._dtype if value.is_floating_point() else None)
            for name, value in token_types(self._latest[1], tokens).items()
        }
        body = self._network.base_model
        if not self._frozen or not hasattr(body, "get_image_features"):
            yield keywords
            return
        encode = body.get_image_features

        def remembered(*arguments: Any, **options: Any) -> Any:
            def compute() -> Any:
                output = encode(*arguments, **options)
                return type(output)(**{name: value for name, value in output.items() if name != "hidden_states"})

            # The key includes the shape, since some models repeat the pixels for each sample before encoding.
            pixels = options.get("pixel_values", arguments[0] if arguments else None)
            key = (*(image.key for image in images), getattr(pixels, "shape", None))
            return copy.copy(self._cache.get(key, compute))

        remembered.__wrapped__ = encode  # type: ignore[attr-defined]  # `generate` reads the signature
        body.get_image_features = remembered
        try:
            yield keywords
        finally:
            del body.get_image_features
