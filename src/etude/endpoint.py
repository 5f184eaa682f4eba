"""Asks a model behind an OpenAI-compatible endpoint, with bounded retries. The key is never written anywhere."""

import json
import os
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from etude.errors import UserError

_PASSING_STATUSES = {408, 409, 425, 429}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_LARGEST_RESPONSE = 4 * 2**20


class _PassingError(Exception):
    """A failure that another try may not meet."""

    def __init__(self, message: str, pause: float = 0.0) -> None:
        super().__init__(message)
        self.pause = pause


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the key to another address."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


class Endpoint:
    def __init__(self, role: str, url: str, model: str, api_key_env: str, request_timeout: float, retries: int) -> None:
        """`role` is what errors call it."""
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise UserError("url must look like http://127.0.0.1:8000/v1.")
        self._key = os.environ.get(api_key_env, "").strip()
        if not self._key and api_key_env != "OPENAI_API_KEY":
            raise UserError("the environment variable that api_key_env names is not set.")
        if not (self._key.isascii() and self._key.isprintable()):  # The HTTP library's own complaint would quote it.
            raise UserError(f"the key in {api_key_env} holds a line break or another character that no key has.")
        path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url = address._replace(path=f"{path}/chat/completions").geturl()
        self._role, self._model, self._request_timeout, self._retries = role, model, request_timeout, retries
        is_local = address.hostname in ("localhost", "127.0.0.1", "::1")
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler({} if is_local else None))

    def ask(self, messages: object, **settings: Any) -> tuple[str, bool]:
        """The reply, and whether it was cut off."""
        body, tries = json.dumps({"model": self._model, **settings, "stream": False, "messages": messages}), 0
        while True:
            tries += 1
            try:
                return self._post(body)
            except _PassingError as error:
                if tries > self._retries:
                    raise UserError(f"The {self._role} at {self._url} {error} (tries: {tries}).") from None
                time.sleep(min(max(error.pause, _FIRST_PAUSE * 2 ** (tries - 1)), _LONGEST_PAUSE))

    def quoted(self, text: str) -> str:
        """Short, and without the key, which some servers echo."""
        return repr((text.replace(self._key, "[key]") if self._key else text).strip()[:300])

    def _post(self, body: str) -> tuple[str, bool]:
        headers = {"Content-Type": "application/json", "User-Agent": "etude"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        request = urllib.request.Request(self._url, body.encode(), headers)
        try:
            try:
                response = self._opener.open(request, timeout=self._request_timeout)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                text = response.read(_LARGEST_RESPONSE).decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise _PassingError(f"did not answer: {self.quoted(str(getattr(error, 'reason', error)))}") from None
        if response.status >= 500 or response.status in _PASSING_STATUSES:
            pause = response.headers.get("Retry-After", "")
            message = f"answered HTTP {response.status}: {self.quoted(text)}"
            raise _PassingError(message, float(pause) if pause.isdecimal() else 0.0)
        if response.status != 200:
            raise UserError(
                f"The {self._role} at {self._url} answered HTTP {response.status}: {self.quoted(text)}. "
                "Check url, model and the key."
            )
        try:
            choice = json.loads(text)["choices"][0]
            return str(choice["message"]["content"] or ""), choice.get("finish_reason") == "length"
        except (ValueError, LookupError, TypeError):
            raise _PassingError(f"answered with no chat completion: {self.quoted(text)}") from None
