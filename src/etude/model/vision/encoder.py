"""Encodes images into features for the fast path. Frozen parts run once for each distinct image.

Each image goes through the vision encoder alone, so its features do not depend on its batch or on what is cached.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from etude.images.image_ref import ImageRef
from etude.kernels.inputs import upload
from etude.model.vision.cache import BoundedCache, LookAhead
from etude.model.vision.parts import aligners, parts_of
from etude.model.vision.processing import Processing


class Features(NamedTuple):
    states: Tensor
    """The features, [depth, tokens, width]. Level 0 is the embeddings, and level i is added after the i-th layer."""
    grid: Tensor | None
    """The grid of patches, for multi-axis rotary positions. It stays on the CPU."""


class _VisionOutput(NamedTuple):
    states: list[Tensor]
    """The input of each aligner."""
    order: Tensor
    """The order in which the model uses the first aligner's rows, which Qwen2.5-VL computes window by window."""
    grid: Tensor | None


class ImageEncoder:
    def __init__(
        self, network: Any, processing: Processing, cache_bytes: int, running: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        """Takes in `running` a function that returns the context in which the model's own code must run."""
        self._network, self._running = network, running
        self._cache, self._pixels = BoundedCache(cache_bytes), LookAhead(processing.pixels)
        parts = parts_of(network).items()
        self._trained = {part for module, part in parts if any(p.requires_grad for p in module.parameters(False))}

    def expect(self, images: Iterable[ImageRef]) -> None:
        """Starts decoding, in the background, those of `images` that are not cached."""
        self._pixels.expect(image for image in images if image.key not in self._cache)

    def features(self, image: ImageRef) -> Features:
        if "vit" in self._trained:
            pixels = self._pixels.take(image)
            if torch.is_grad_enabled():  # checkpointed, so that only one image's activations are held at a time
                return Features(*checkpoint(self._whole, pixels, use_reentrant=False))
            return self._whole(pixels)
        if "aligner" in self._trained:
            return self._align(self._cached(image, self._before_aligners))
        features: Features = self._cached(image, self._whole)
        return features

    def _cached(self, image: ImageRef, compute: Callable[[dict[str, Tensor]], Any]) -> Any:
        def for_keeping() -> Any:
            with torch.inference_mode(False), torch.no_grad():  # the trainer may save these for its backward pass
                return tree_map_only(
                    Tensor, lambda tensor: tensor.to("cpu", copy=True), compute(self._pixels.take(image))
                )

        kept = self._cache.get(image.key, for_keeping)
        return self._on_device(kept)._replace(grid=kept.grid)

    def _on_device(self, tensors: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: upload(tensor, self._network.device), tensors)

    def _whole(self, pixels: dict[str, Tensor]) -> Features:
        """Runs both the vision encoder and the aligners on one image."""
        with self._running():
            output = self._network.base_model.get_image_features(**self._on_device(pixels), return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return Features(torch.stack([_rows(level) for level in levels]), pixels.get("image_grid_thw"))

    def _before_aligners(self, pixels: dict[str, Tensor]) -> _VisionOutput:
        with _intercepting(aligners(self._network)) as read:
            order = self._whole(pixels).states[0, :, 0].long()
        return _VisionOutput(
            [read[aligner] for aligner in aligners(self._network)], order, pixels.get("image_grid_thw")
        )

    def _align(self, seen: _VisionOutput) -> Features:
        with self._running():
            levels = [_rows(align(states)) for align, states in zip(aligners(self._network), seen.states, strict=True)]
        return Features(torch.stack(levels)[:, seen.order], seen.grid)


def _rows(features: Any) -> Tensor:
    """Flattens a tensor, or a list of tensors, to [tokens, width]."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])


@contextmanager
def _intercepting(modules: list[nn.Module]) -> Iterator[dict[nn.Module, Tensor]]:
    """Records each module's input, and fills each row of its output with the row's index, to trace their order."""
    read: dict[nn.Module, Tensor] = {}

    def numbered(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        read[module] = inputs[0]
        numbers = torch.arange(output.shape[:-1].numel(), dtype=torch.float32, device=output.device)
        return numbers.view(*output.shape[:-1], 1).expand(output.shape).contiguous()

    with ExitStack() as hooks:
        for module in modules:
            hooks.callback(module.register_forward_hook(numbered).remove)
        yield read
