"""Image files as people save them."""

import base64
import http.server
import io
import random
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw
from tiny_vision import noise

from etude.errors import RunError
from etude.images.decoding import BadImage
from etude.images.finding import Finder
from etude.images.image_ref import ImageRef


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def seen(data):
    picture = ImageRef.of(data)
    image = picture.load()
    assert (image.mode, image.size) == ("RGB", picture.size)
    return np.asarray(image).astype(int)


def stroke(mode, ground, ink):
    image = Image.new(mode, (32, 16), ground)
    ImageDraw.Draw(image).rectangle([0, 0, 15, 7], ink)
    return image


BLACK_ON_WHITE = np.asarray(stroke("RGB", "white", "black")).astype(int)
PNG = saved(noise(0))


def clear_palette():
    image = stroke("P", 0, 1)
    image.putpalette([0, 0, 0] * 2)
    return saved(image, transparency=0)


@pytest.mark.parametrize(
    "data",
    [
        saved(stroke("RGBA", (0, 0, 0, 0), (0, 0, 0, 255))),
        saved(stroke("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)), "WEBP", lossless=True),
        saved(stroke("LA", (0, 0), (0, 255))),
        saved(stroke("RGB", (9, 9, 9), "black"), transparency=(9, 9, 9)),
        clear_palette(),
        saved(stroke("RGB", "white", "black").convert("P"), "GIF"),
        saved(stroke("L", 255, 0), "JPEG", quality=100),
        saved(stroke("1", 1, 0), "BMP"),
        saved(stroke("CMYK", (0, 0, 0, 0), (0, 0, 0, 255)), "JPEG", quality=100),
        saved(stroke("CMYK", (0, 0, 0, 0), (0, 0, 0, 255)), "TIFF"),
        saved(stroke("F", 1.0, 0.0), "TIFF"),
    ],
    ids=range(11),
)
def test_black_strokes_on_a_white_or_clear_ground_stay_visible(data):
    assert abs(seen(data) - BLACK_ON_WHITE).max() <= 3


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bit_greys_keep_their_shades(kind):
    image = Image.fromarray(np.array([[0, 257 * 64, 257 * 200, 65535]], dtype=np.uint16))
    assert seen(saved(image, kind))[0, :, 0].tolist() == [0, 64, 200, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "stored"), [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")])
def test_a_turned_photograph_stands_upright(kind, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"JPEG": {"quality": 100}, "WEBP": {"lossless": True}}.get(kind, {})
    data = saved(stroke("RGB", "white", "black").transpose(Image.Transpose[stored]), kind, exif=exif, **options)
    assert abs(seen(data) - BLACK_ON_WHITE).max() <= 3


def test_every_form_gives_the_same_pixels(tmp_path):
    (tmp_path / "sub").mkdir()
    (file := tmp_path / "sub/a b.png").write_bytes(PNG)
    text = base64.b64encode(PNG).decode()
    forms = [
        *("sub/a b.png", "sub\\a b.png", str(file), file, file.as_uri(), PNG, noise(0)),
        *({"bytes": PNG, "path": None}, {"bytes": None, "path": "sub/a b.png"}, {"bytes": PNG, "path": "gone.png"}),
        *(text, text.rstrip("="), base64.encodebytes(PNG).decode(), base64.urlsafe_b64encode(PNG).decode()),
        *(
            {"type": "image_url", "value": text},
            {"bytes": text},
            f"data:image/png;base64,{text}",
            {"image_url": {"url": f"data:;base64,{text}"}},
        ),
    ]
    for form in forms:
        assert Finder([tmp_path]).image_ref(form).load().tobytes() == noise(0).tobytes()


def claiming(width, height):
    """A PNG's header alone, which could not be decoded."""
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT")
    return PNG[:8] + b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (PNG[: len(PNG) // 2], "cut off"),
        (saved(noise(0, (256, 256)), "JPEG")[:9000], "cut off"),
        (b"<html>Not found</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (b"", "not an image"),
        (b"version https://git-lfs", "Git LFS"),
        (claiming(11_000, 11_000), "more than 120,000,000 pixels"),
        (claiming(60_000, 60_000), "more than 120,000,000 pixels"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_cause(data, cause, tmp_path):
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(BadImage, match=f"a.png .*{cause}"):
        Finder([tmp_path]).image_ref("a.png")


def test_a_file_that_changes_during_a_run_stops_it(tmp_path):
    (file := tmp_path / "a.png").write_bytes(PNG)
    picture = ImageRef.of(file)
    noise(1).save(file)
    with pytest.raises(RunError, match=r"a\.png has changed"):
        picture.load()


def test_bounds_hold_and_keep_the_shape():
    rng = random.Random(0)
    for _ in range(2000):
        size = (rng.randint(1, 3000), rng.randint(1, 3000))
        least, most = sorted(rng.randint(1, 1000) ** 2 for _ in range(2))
        width, height = ImageRef("", size, b"").bounded(least, most).size
        assert 1 <= width * height <= most
        assert (width + 1) * (height + 1) > least
        assert abs(width * size[1] - height * size[0]) <= max(size) or 1 in (width, height)
        assert (width, height) == size or not least <= size[0] * size[1] <= most
    assert ImageRef("", (2000, 1000), b"").bounded(None, 20_000).size == (200, 100)
    assert ImageRef("", (20, 10), b"").bounded(20_000, None).size == (200, 100)


@pytest.fixture
def server():
    asked, done = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            moved = {"/moved": "/a.png", "/to-a-file": "file:///a.png"}.get(self.path)
            self.send_response(302 if moved else 404 if self.path == "/gone" else 200)
            self.send_header("Location", moved or "")
            self.end_headers()
            while self.path == "/slow" and not done.wait(0.05):
                self.wfile.write(b"a")
            self.wfile.write(PNG * (99 if self.path == "/large" else 1))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as serving:
        serving.handle_error = lambda *_: None
        threading.Thread(target=serving.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{serving.server_port}", asked
        done.set()
        serving.shutdown()


def test_a_url_is_fetched_only_when_allowed_and_within_limits(server):
    address, asked = server
    with pytest.raises(BadImage, match=r"a\.png is a URL.*image_urls\.allow"):
        Finder().image_ref(f"{address}/a.png?signature=secret")
    assert not asked
    allowed = Finder(url_limits=(0.1, 30))
    assert allowed.image_ref(f"{address}/moved") == ImageRef.of(PNG)
    for path, cause in {"large": "max_mb", "gone": "404", "to-a-file": "cannot be fetched"}.items():
        with pytest.raises(BadImage, match=cause):
            allowed.image_ref(f"{address}/{path}")
    with pytest.raises(BadImage, match="timeout"):
        Finder(url_limits=(1, 0.3)).image_ref(f"{address}/slow")
