"""Downloads an image, within limits on its size and on the whole time taken."""

import http.client
import threading
import time
import urllib.request
from concurrent.futures import Future

from etude.images.decoding import BadImage


def fetch(url: str, max_megabytes: float, seconds: float) -> bytes:
    """Returns the bytes at a URL, or raises `BadImage`.

    The download runs in a thread so that the time limit covers all of it: a socket's timeout restarts with every byte
    that a slow server sends.
    """
    result: Future[bytes] = Future()

    def download() -> None:
        try:
            result.set_result(_download(url, max_megabytes, seconds))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=download, daemon=True).start()
    try:
        return result.result(seconds)
    except TimeoutError:
        raise BadImage(f"did not arrive within data.image_urls.timeout ({seconds:g} s)") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BadImage(f"cannot be fetched: {error}") from None


def _download(url: str, max_megabytes: float, seconds: float) -> bytes:
    deadline, data = time.monotonic() + seconds, bytearray()
    with _opener().open(url, timeout=seconds) as response:
        while part := response.read1(1 << 16):
            data += part
            if len(data) > max_megabytes * 2**20:
                raise BadImage(f"is larger than data.image_urls.max_mb ({max_megabytes:g} MB)")
            if time.monotonic() > deadline:
                raise TimeoutError
    return bytes(data)


class _Redirects(urllib.request.HTTPRedirectHandler):
    def http_error_302(self, request, body, *rest):  # type: ignore[no-untyped-def]
        body.close()  # urllib would read it to its end, whatever its size
        return super().http_error_302(request, body, *rest)

    http_error_301 = http_error_303 = http_error_307 = http_error_308 = http_error_302


def _opener() -> urllib.request.OpenerDirector:
    """Returns an opener for HTTP and HTTPS only, so that no redirect can lead to a local file or to FTP."""
    request, opener = urllib.request, urllib.request.OpenerDirector()
    transports = (request.ProxyHandler, request.HTTPHandler, request.HTTPSHandler, request.UnknownHandler)
    for handler in (*transports, _Redirects, request.HTTPDefaultErrorHandler, request.HTTPErrorProcessor):
        opener.add_handler(handler())
    opener.addheaders = [("User-Agent", "etude")]
    return opener
