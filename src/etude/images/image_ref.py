"""Defines references to images that have been checked, but are decoded only when their pixels are needed."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, overload

from PIL import Image

from etude.errors import RunError
from etude.images.decoding import BadImage, decode, inspect

MAX_FILE_BYTES = 1 << 29


@dataclass(frozen=True)
class ImageRef:
    """Refers to a checked image.

    Two references are equal if the model would see the same pixels, whatever their source.
    """

    digest: str
    """This is a hash of the file's bytes."""
    size: tuple[int, int]
    """`load` returns an image of this width and height."""
    source: str | bytes = field(compare=False, repr=False)
    """The source is an absolute path, or the file's bytes."""
    lossy: bool = field(default=False, compare=False)

    @property
    def key(self) -> tuple[str, tuple[int, int]]:
        """Returns a cache key for the image, which does not keep its bytes in memory."""
        return self.digest, self.size

    @classmethod
    def of(cls, source: Path | bytes) -> Self:
        """Checks an image file or its bytes and returns a reference to it, or raises `BadImage`."""
        data = _read(source) if isinstance(source, Path) else source
        size, lossy = inspect(data)
        return cls(_digest(data), size, str(source.absolute()) if isinstance(source, Path) else source, lossy)

    def bounded(self, min_pixels: int | None, max_pixels: int | None) -> Self:
        """Returns a reference resized to within the pixel bounds, with the same aspect ratio.

        If rounding allows only one bound to hold, it is `max_pixels`.
        """
        width, height = self.size
        if min_pixels and width * height < min_pixels:
            factor = math.sqrt(min_pixels / (width * height))
            width, height = (math.ceil(round(side * factor, 6)) for side in self.size)
        if max_pixels and width * height > max_pixels:
            sides = (self.size, self.size[::-1])
            width, height = (max(1, min(max_pixels, math.isqrt(max_pixels * side // other))) for side, other in sides)
        return replace(self, size=(width, height))

    def load(self) -> Image.Image:
        try:
            data = self.source if isinstance(self.source, bytes) else _read(Path(self.source))
            if _digest(data) != self.digest:
                raise BadImage("has changed since the data was read. Put the old file back")
            image = decode(data)
        except BadImage as error:
            raise RunError(f"The image {self.source if isinstance(self.source, str) else ''} {error}.") from None
        return image if image.size == self.size else image.resize(self.size, Image.Resampling.BICUBIC)


class ImageRefs(Sequence[Image.Image]):
    """Holds a task's `images`. A reward sees a sequence of PIL images, each decoded only when it is accessed."""

    def __init__(self, refs: Iterable[ImageRef]) -> None:
        self.refs = tuple(refs)

    def __len__(self) -> int:
        return len(self.refs)

    @overload
    def __getitem__(self, index: int) -> Image.Image: ...
    @overload
    def __getitem__(self, index: slice) -> "ImageRefs": ...
    def __getitem__(self, index: int | slice) -> "Image.Image | ImageRefs":
        return ImageRefs(self.refs[index]) if isinstance(index, slice) else self.refs[index].load()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageRefs) and other.refs == self.refs

    def __hash__(self) -> int:
        return hash(self.refs)

    def __repr__(self) -> str:
        return f"ImageRefs({list(self.refs)})"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():  # a pipe or a device would never end
            raise BadImage("is not a file" if path.exists() else "is missing")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadImage(f"is larger than {MAX_FILE_BYTES >> 20} MB, which is the limit. Shrink it")
        return path.read_bytes()
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}") from None
