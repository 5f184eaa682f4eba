"""Generates images of red and blue circles, and asks how many there are of one colour."""

import random
from functools import lru_cache

from PIL import Image, ImageDraw

from etude.images.decoding import encode
from etude.images.image_ref import ImageRef, ImageRefs
from etude.types import Task

COLOURS = {"red": (220, 30, 30), "blue": (30, 60, 220)}
_MOST_OF_A_COLOUR = (4, 6, 8)
LEVELS = len(_MOST_OF_A_COLOUR)
_CELLS, _CELL = 4, 128  # a side has this many cells of this many pixels


def shapes_task(seed: int, question: int, level: int = 0) -> Task:
    """Returns a question about a seed's image.

    One image serves for every colour, since encoding it is the costly part.
    """
    image, counts = _drawn(seed, level)
    colour = list(COLOURS)[question]
    return Task(f"How many {colour} circles are there?", str(counts[question]), ImageRefs([image]))


@lru_cache(maxsize=1024)
def _drawn(seed: int, level: int) -> tuple[ImageRef, tuple[int, ...]]:
    """Draws an image and returns it with its counts.

    The counts are uniform and independent, so only looking at the image beats a constant answer.
    """
    rng = random.Random(seed)
    counts = [0]
    while not any(counts):
        counts = [rng.randint(0, _MOST_OF_A_COLOUR[level]) for _ in COLOURS]
    fills = [fill for fill, count in zip(COLOURS.values(), counts, strict=True) for _ in range(count)]
    image = Image.new("RGB", (_CELLS * _CELL, _CELLS * _CELL), "white")
    for fill, cell in zip(fills, rng.sample(range(_CELLS**2), len(fills)), strict=True):
        centre = [(index + 0.5) * _CELL + rng.randint(-12, 12) for index in divmod(cell, _CELLS)]
        ImageDraw.Draw(image).circle(centre, rng.randint(34, 44), fill)
    return ImageRef.of(encode(image)), tuple(counts)
