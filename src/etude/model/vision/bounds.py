"""Holds an image processor to the pixel bounds, which it would undo by enlarging or tiling what it is given."""

import math
from dataclasses import dataclass, field
from typing import Any

from etude.model.vision.parts import TILING_FAMILIES


@dataclass(frozen=True)
class Bounded:
    settings: dict[str, Any] = field(default_factory=dict)
    """For the image processor."""
    warning: str | None = None


def bound(images: Any, family: str, least: int | None, most: int | None) -> Bounded:
    if hasattr(images, "merge_size") and images.size.get("shortest_edge") and (least or most):  # areas, not edges
        longest = most or max(images.size["longest_edge"], least or 0)
        shortest = min(least or images.size["shortest_edge"], longest)
        return Bounded({"size": {"shortest_edge": shortest, "longest_edge": longest}})
    if most and family in TILING_FAMILIES:
        tile = images.max_image_size["longest_edge"]
        side = min(math.isqrt(_tiles_within(most, tile)), math.ceil(images.size["longest_edge"] / tile))
        warning = None
        if least and (side * tile) ** 2 < least and side * tile < images.size["longest_edge"]:
            warning = (
                f"data.max_pixels lets the model see {side} x {side} tiles of {tile} pixels a side, which is less than "
                f"data.min_pixels. The next size needs {((side + 1) ** 2 + 1) * tile**2:,}."
            )
        return Bounded({"size": {"longest_edge": min(side * tile, images.size["longest_edge"])}}, warning)
    if most and hasattr(images, "max_patches") and images.size.get("height"):
        count = min(images.max_patches, _tiles_within(most, images.size["height"]))
        return Bounded({"max_patches": count, "min_patches": min(count, getattr(images, "min_patches", 1))})
    if most and hasattr(images, "image_grid_pinpoints"):
        return Bounded(warning=f"{family} models enlarge a picture to their smallest grid, even past data.max_pixels.")
    return Bounded()


def _tiles_within(pixels: int, tile: int) -> int:
    """Several tiles come with one more, which shows the whole picture."""
    return max(1, pixels // tile**2 - 1)
