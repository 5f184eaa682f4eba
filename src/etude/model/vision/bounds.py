"""Makes an image processor respect the pixel bounds, which it would otherwise undo by enlarging or tiling images."""

import math
from dataclasses import dataclass, field
from typing import Any

from etude.model.vision.parts import TILING_FAMILIES


@dataclass(frozen=True)
class Bounded:
    settings: dict[str, Any] = field(default_factory=dict)
    """The attributes to set on the image processor."""
    warning: str | None = None


def bound(images: Any, family: str, least: int | None, most: int | None) -> Bounded:
    """Returns the settings that keep the image processor `images` between `least` and `most` pixels."""
    # despite their names, these sizes are areas
    if hasattr(images, "merge_size") and images.size.get("shortest_edge") and (least or most):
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
        return Bounded(warning=f"{family} models enlarge an image to their smallest grid, even past data.max_pixels.")
    return Bounded()


def _tiles_within(pixels: int, tile: int) -> int:
    """Returns how many tiles fit in `pixels`, leaving room for the overview tile that shows the whole image."""
    return max(1, pixels // tile**2 - 1)
