"""Sends JSON requests to a model server. No message quotes a key, or a URL's password or query values."""

import base64
import json
import math
import os
import re
import time
import urllib.error
import urllib.request
from contextlib import suppress
from email.message import Message
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from typing import Any
from urllib.parse import SplitResult, quote, unquote, unquote_plus, urlsplit

from etude.errors import UserError
from etude.system.secrets import scrubbed

_RETRYABLE_STATUSES = {408, 409, 425, 429}
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_ASKED_PAUSE = 0.5, 30.0, 120.0
_OPTIONAL_KEYS = ("OPENAI_API_KEY", "VLLM_API_KEY")
_SHORT_SECRET = 8


class PassingError(Exception):
    """Raised for a temporary failure, after which a retry may succeed."""

    def __init__(self, message: str, pause: float = 0.0) -> None:
        super().__init__(message)
        self.pause = pause


class Refusal(Exception):
    """Raised when the server refuses a request, so that a retry would fail too."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, which would carry the API key to another address."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def pause_after(tries: int, asked: float = 0.0) -> float:
    """Returns the seconds to wait after `tries` failures: exponential backoff, or longer if the server `asked`."""
    backoff = min(_FIRST_PAUSE * 2.0 ** min(tries - 1, 16), _LONGEST_PAUSE)
    return max(backoff, min(asked, _LONGEST_ASKED_PAUSE))


def split_url(url: str) -> SplitResult:
    """Returns the parts of an HTTP URL, or raises a `UserError` that does not quote it."""
    with suppress(ValueError):
        address = urlsplit(str(url))
        sendable = re.fullmatch(r"[!-~]*", address.path + address.query)
        if address.scheme in ("http", "https") and address.hostname and address.port != 0 and sendable:
            return address
    raise UserError("url must look like http://127.0.0.1:8000/v1, with any special characters percent-encoded.")


class JsonServer:
    def __init__(
        self,
        url: str,
        api_key_env: str | None,
        timeout: float,
        largest_response: int = 4 * 2**20,
        api_key: str | None = None,
    ) -> None:
        """Creates a client that sends `api_key`, the key in the variable `api_key_env`, or the URL's own login."""
        address, key = split_url(url), _key(api_key, api_key_env)
        login, _, host = address.netloc.rpartition("@")
        if key and login:
            raise UserError("url holds a login, and there is an API key too. A request can carry only one of them.")
        user, _, password = login.partition(":")
        basic = base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode() if login else ""
        self._headers = {"Content-Type": "application/json", "User-Agent": "etude"}
        if key or login:
            self._headers["Authorization"] = f"Bearer {key}" if key else f"Basic {basic}"
        self._address = f"{address.scheme}://{host}{address.path}"
        self.url = scrubbed(self._address)
        """This is the URL without its login, its query and any secret in its path, which messages may show."""
        self._query = f"?{address.query}" if address.query else ""
        values = [pair.split("=", 1)[-1] for pair in address.query.split("&")]
        self._secrets = _finder([key, user, password, basic, *values])
        self._timeout, self._largest_response = timeout, largest_response
        is_local = address.hostname in ("localhost", "127.0.0.1", "::1")
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler({} if is_local else None))

    def call(self, route: str, body: Any = None) -> Any:
        """Sends a POST, or a GET if there is no body. Returns the response's JSON, or its text if it is not JSON."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._address + route + self._query, data, self._headers)
        try:
            try:
                response = self._opener.open(request, timeout=self._timeout)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                text = response.read(self._largest_response).decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise PassingError(f"did not answer: {self.quoted(str(getattr(error, 'reason', error)))}") from None
        if response.status == 200:
            with suppress(ValueError):
                return json.loads(text)
            return text
        message = f"answered HTTP {response.status}: {self.quoted(text)}"
        is_passing = response.status >= 500 or response.status in _RETRYABLE_STATUSES
        # OpenAI's and Anthropic's servers may say outright whether to try again.
        if {"true": True, "false": False}.get(response.headers.get("x-should-retry", ""), is_passing):
            raise PassingError(message, _asked_pause(response.headers))
        raise Refusal(message, response.status)

    def quoted(self, text: str) -> str:
        """Quotes a server's text for an error message, shortened and without the secrets, which some servers echo."""
        return repr(scrubbed(self._secrets.sub("[key]", text)).strip()[:300])


def _key(api_key: str | None, api_key_env: str | None) -> str:
    if api_key is not None and api_key_env is not None:
        raise UserError("set api_key or api_key_env, not both.")
    key = (os.environ.get(api_key_env, "") if api_key_env else str(api_key or "")).strip()
    if not key and api_key_env and api_key_env not in _OPTIONAL_KEYS:
        raise UserError("the environment variable that api_key_env names is not set.")
    if not (key.isascii() and key.isprintable()):  # The HTTP library's own complaint would quote it.
        where = api_key_env or "api_key"
        raise UserError(f"the key in {where} holds a line break or another character that no key has.")
    return key


def _finder(secrets: list[str]) -> re.Pattern[str]:
    """Returns a pattern that finds each secret as it was sent, decoded, or escaped for a URL or for JSON."""
    plain = {form for secret in secrets if secret for form in (secret, unquote(secret), unquote_plus(secret))}
    escaped = {json.dumps(secret)[1:-1] for secret in plain}
    forms = plain | escaped | {quote(one, safe="") for one in plain} | {one.replace("/", "\\/") for one in escaped}
    # A short value, such as a version number, is hidden only where it stands alone.
    patterns = [
        re.escape(form) if len(form) >= _SHORT_SECRET else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
        for form in sorted(forms, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns) or "(?!)")


def _asked_pause(headers: Message) -> float:
    """Returns the seconds that a response asks the client to wait, given in milliseconds, in seconds or as a date."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(headers.get(name, "")) / per_second) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    return 0.0
