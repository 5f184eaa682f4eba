"""Turns any of the ways of writing an image in a row into an `ImageRef`."""

import base64
import binascii
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from PIL import Image

from etude.images.decoding import BadImage, as_seen, encode
from etude.images.fetching import fetch
from etude.images.image_ref import ImageRef, ImageRefs

_BASE64 = re.compile(r"[A-Za-z0-9+/_\s-]{32,}=?=?\s*")
# How PNG, JPEG, WebP, GIF, BMP and the two kinds of TIFF begin, once encoded.
_BASE64_STARTS = ("iVBOR", "/9j/", "_9j_", "UklGR", "R0lGO", "Qk", "SUkqA", "TU0AK")
_LONGEST_PATH = 1024
_SOURCE_KEYS = ("bytes", "image", "path", "url", "image_url", "base64", "src", "value")


@dataclass(frozen=True)
class Finder:
    """Resolves paths, URLs, bytes, base64 and PIL images to `ImageRef`s."""

    folders: Sequence[Path] = (Path(),)
    """Relative paths are searched for in these folders, in order."""
    url_limits: tuple[float, float] | None = None
    """The limits on a download are (megabytes, seconds). With None, no URL is fetched."""

    def image_ref(self, value: Any) -> ImageRef:
        """Returns a checked reference to the image, or raises `BadImage` with a whole sentence as its message."""
        value = _unwrapped(value)
        try:
            return ImageRef.of(self._source(value))
        except BadImage as error:
            raise BadImage(f"{_name(value)} {error}.") from None

    def _source(self, value: Any) -> Path | bytes:
        if isinstance(value, Image.Image):
            return encode(as_seen(value))
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if not isinstance(value, str | os.PathLike):
            raise BadImage("is none of a path, bytes, {bytes, path}, base64 or a data URI")
        text = os.fspath(value).strip()
        if text[:5].lower() == "data:":
            header, _, body = text.partition(",")
            return _from_base64(body) if header.lower().endswith(";base64") else unquote_to_bytes(body)
        if _is_url(text):
            if self.url_limits is None:
                raise BadImage("is a URL, and nothing is fetched unless you set data.image_urls.allow=true")
            return fetch(text, *self.url_limits)
        if len(text) <= _LONGEST_PATH and (path := self.find(text)):
            return path
        if _is_base64(text):
            return _from_base64(text)
        places = "" if os.path.isabs(text) else f" from {' and '.join(str(f.absolute()) for f in self.folders)}"  # noqa: PTH117
        raise BadImage(f"is missing{places}. Fix the path, or name its folder in data.image_dir")

    def find(self, value: Any) -> Path | None:
        """Returns the existing file that a path names, or None."""
        text = os.fspath(_unwrapped(value)).strip()
        name = url2pathname(urlsplit(text).path) if text.lower().startswith("file:") else os.path.expanduser(text)  # noqa: PTH111
        paths = (folder / spelling for spelling in (name, name.replace("\\", "/")) for folder in self.folders)
        return next((path for path in paths if os.path.exists(path)), None)  # noqa: PTH110 - takes any text


def source_in(holder: Mapping[str, Any]) -> Any:
    """Returns the image source inside `{bytes, path}` or a message's image part, or None."""
    return next((holder[key] for key in _SOURCE_KEYS if holder.get(key) not in (None, "", b"")), None)


def image_refs_of(images: Sequence[Any]) -> tuple[ImageRef, ...]:
    """Returns a task's images as `ImageRef`s. A task made in Python may give them in any form."""
    return images.refs if isinstance(images, ImageRefs) else tuple(map(Finder().image_ref, images))


def _unwrapped(value: Any) -> Any:
    while isinstance(value, Mapping) and (inner := source_in(value)) is not None:
        value = inner
    return value


def _is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def _is_base64(text: str) -> bool:
    return _BASE64.fullmatch(text) is not None and (text.startswith(_BASE64_STARTS) or len(text) > _LONGEST_PATH)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(unquote(text).split()).rstrip("=") + "==", altchars=b"-_")
    except (binascii.Error, ValueError):
        raise BadImage("is not valid base64, or is cut off") from None


def _name(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        return "an image"
    text = os.fspath(value)
    if _is_url(text):  # without a password or a signed query
        text = re.sub(r"(?<=//)[^/]*@|\?.*", "", text)
    return f"the image {text if len(text) <= 200 else text[:30] + '...'}"
