"""The decoder's inputs: runs of tokens laid end to end, with their positions and their images' features."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from etude.errors import UserError
from etude.images.image_ref import ImageRef
from etude.kernels.inputs import upload
from etude.model.vision.encoder import Features, ImageEncoder
from etude.model.vision.parts import MULTI_AXIS_FAMILIES


@dataclass(frozen=True)
class Span:
    """The tokens of a sequence from `start` on. The earlier ones only decide positions and which image is which."""

    tokens: tuple[int, ...]
    images: tuple[ImageRef, ...] = ()
    start: int = 0


@dataclass(frozen=True)
class Inputs:
    tokens: Tensor
    positions: Tensor
    """Each row's position: [rows], or [axes, rows] for a family with positions on several axes."""
    image_rows: Tensor | None = None
    image_states: Tensor | None = None
    """The images' features, as [depth, image rows, width]. Depth 0 is the embeddings."""


def lay_out(spans: Sequence[Span], network: Any, encoder: ImageEncoder | None) -> Inputs:
    device = network.device
    tokens = upload([token for span in spans for token in span.tokens[span.start :]], device)
    if not any(span.images for span in spans):
        positions = [position for span in spans for position in range(span.start, len(span.tokens))]
        return Inputs(tokens, upload(positions, device))

    assert encoder is not None
    distinct_images = dict.fromkeys(image for span in spans for image in span.images)
    encoder.expect(distinct_images)
    features = {image: encoder.features(image) for image in distinct_images}
    places, marks, states = [], [], []
    for span in spans:
        span_features, ids = [features[image] for image in span.images], torch.tensor(span.tokens)
        is_image = ids == network.config.image_token_id if span_features else torch.zeros(len(ids), dtype=torch.bool)
        places.append(_positions(ids, is_image, span_features, network)[..., span.start :])
        marks.append(is_image[span.start :])
        if count := int(marks[-1].sum()):
            whole, total = torch.cat([one.states for one in span_features], dim=1), int(is_image.sum())
            if total not in accumulate(
                one.states.shape[1] for one in span_features
            ):  # a prefix may end before a later image
                raise UserError(
                    f"model.path: the processor gave {total} image tokens, and the model {whole.shape[1]} features. "
                    "Their settings do not belong together."
                )
            states.append(whole[:, total - count : total])
    if not states:  # all the images stand before these spans
        return Inputs(tokens, upload(torch.cat(places, dim=-1), device))
    rows = upload(torch.cat(marks).nonzero()[:, 0], device)
    return Inputs(tokens, upload(torch.cat(places, dim=-1), device), rows, torch.cat(states, dim=1))


def with_images(embedded: Tensor, inputs: Inputs) -> tuple[Tensor, list[Tensor]]:
    """Returns [rows, width] embeddings with the images' features in them, and what to add after the first layers."""
    if inputs.image_rows is None or inputs.image_states is None:
        return embedded, []
    features, *deeper = inputs.image_states.to(embedded.dtype)
    additions = [torch.zeros_like(embedded).index_copy(0, inputs.image_rows, states) for states in deeper]
    return embedded.index_copy(0, inputs.image_rows, features), additions


def _positions(ids: Tensor, is_image: Tensor, features: list[Features], network: Any) -> Tensor:
    """Returns a sequence's positions. Qwen numbers an image's tokens by row and column, and text goes on after."""
    if network.config.model_type not in MULTI_AXIS_FAMILIES:
        return torch.arange(len(ids))
    grids = [one.grid for one in features if one.grid is not None]
    positions: Tensor = network.base_model.get_rope_index(
        ids[None], mm_token_type_ids=is_image[None].int(), image_grid_thw=torch.cat(grids) if grids else None
    )[0]
    return positions[:, 0]
