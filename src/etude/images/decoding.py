"""Decodes an image file's bytes to upright, opaque RGB."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

MAX_PIXELS = 120_000_000
# Pillow reads more formats than these, but for some of them it would start another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_TURNED_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels, which is the limit. Shrink it"


class BadImage(Exception):
    """Raised for an image that cannot be used. The message continues a sentence that begins with the image's name."""


def inspect(data: bytes) -> tuple[tuple[int, int], bool]:
    """Returns the image's upright size, and whether its format is a lossy one for photographs.

    It reads the whole file, in order to notice one that was cut off.
    """
    with _opened(data) as image:
        size, lossy = image.size, image.format in ("JPEG", "MPO", "AVIF")
        if image.format == "TIFF":  # Pillow rotates a TIFF itself
            return decode(data).size, lossy
        image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
        image.load()
        sideways = image.getexif().get(ExifTags.Base.Orientation) in _TURNED_SIDEWAYS
        return (size[1], size[0]) if sideways else size, lossy


def decode(data: bytes) -> Image.Image:
    with _opened(data) as image:
        return as_seen(image)


def as_seen(image: Image.Image) -> Image.Image:
    """Returns an upright, opaque RGB copy of the image, without metadata."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError, OSError):
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()
    return image


def encode(image: Image.Image, *, lossy: bool = False) -> bytes:
    file = io.BytesIO()
    if lossy:
        image.save(file, "JPEG", quality=90)
    else:
        image.save(file, "PNG", compress_level=3)
    return file.getvalue()


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scales a 16-bit or float image to 8 bits.

    Pillow's own conversion clips at 255, which turns nearly all of a 16-bit image white.
    """
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535) if image.mode == "F" else (255, 65535)
    white = next((level for level in whites if values.max() <= level), values.max())
    grey = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise BadImage(_TOO_LARGE)
            yield image
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except UnidentifiedImageError:
        if data.startswith(b"version https://git-lfs"):
            raise BadImage("is a Git LFS pointer, not the image. Run git lfs pull") from None
        raise BadImage(f"is not an image in a format that is read ({', '.join(_FORMATS)}). Convert it") from None
    except BadImage:
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise BadImage(f"is cut off or damaged ({error}). Download or save it again") from None
