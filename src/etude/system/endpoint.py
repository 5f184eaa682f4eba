"""Sends JSON requests to a model server, such as an OpenAI-compatible one. The API key is never written anywhere."""

import json
import os
import time
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from etude.errors import UserError

_RETRYABLE_STATUSES = {408, 409, 425, 429}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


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
    """Returns the seconds to wait after `tries` failures: exponential backoff, or what the server `asked`, up to 30."""
    return min(max(asked, _FIRST_PAUSE * 2.0 ** min(tries - 1, 16)), _LONGEST_PAUSE)


class JsonServer:
    def __init__(self, url: str, api_key_env: str, timeout: float, largest_response: int = 4 * 2**20) -> None:
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise UserError("url must look like http://127.0.0.1:8000/v1.")
        self._key = os.environ.get(api_key_env, "").strip()
        if not self._key and api_key_env not in ("OPENAI_API_KEY", "VLLM_API_KEY"):
            raise UserError("the environment variable that api_key_env names is not set.")
        if not (self._key.isascii() and self._key.isprintable()):  # The HTTP library's own complaint would quote it.
            raise UserError(f"the key in {api_key_env} holds a line break or another character that no key has.")
        self._url, self._timeout, self._largest_response = url, timeout, largest_response
        is_local = address.hostname in ("localhost", "127.0.0.1", "::1")
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler({} if is_local else None))

    def call(self, route: str, body: Any = None) -> Any:
        """Sends a POST, or a GET if there is no body. Returns the response's JSON, or its text if it is not JSON."""
        headers = {"Content-Type": "application/json", "User-Agent": "etude"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + route, data, headers)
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
        message, pause = (
            f"answered HTTP {response.status}: {self.quoted(text)}",
            response.headers.get("Retry-After", ""),
        )
        if response.status >= 500 or response.status in _RETRYABLE_STATUSES:
            raise PassingError(message, float(pause) if pause.isdecimal() else 0.0)
        raise Refusal(message, response.status)

    def quoted(self, text: str) -> str:
        """Quotes a server's text for an error message, shortened and without the API key, which some servers echo."""
        return repr((text.replace(self._key, "[key]") if self._key else text).strip()[:300])


class Endpoint(JsonServer):
    """Requests chat completions from an OpenAI-compatible server, with a bounded number of retries."""

    def __init__(self, role: str, url: str, model: str, api_key_env: str, request_timeout: float, retries: int) -> None:
        """Creates a client. Error messages call the server by its `role`, such as "judge"."""
        address = urlsplit(url)
        path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        super().__init__(address._replace(path=f"{path}/chat/completions").geturl(), api_key_env, request_timeout)
        self._role, self._model, self._retries = role, model, retries

    def ask(self, messages: object, **settings: Any) -> tuple[str, bool]:
        """Returns the model's reply, and whether it was cut off."""
        body, tries = {"model": self._model, **settings, "stream": False, "messages": messages}, 0
        while True:
            tries += 1
            try:
                return self._completion(self.call("", body))
            except Refusal as refusal:
                raise UserError(f"The {self._role} at {self._url} {refusal}. Check url, model and the key.") from None
            except PassingError as error:
                if tries > self._retries:
                    raise UserError(f"The {self._role} at {self._url} {error} (tries: {tries}).") from None
                time.sleep(pause_after(tries, error.pause))

    def _completion(self, answer: Any) -> tuple[str, bool]:
        try:
            choice = answer["choices"][0]
            return str(choice["message"]["content"] or ""), choice.get("finish_reason") == "length"
        except (LookupError, TypeError):
            raise PassingError(f"answered with no chat completion: {self.quoted(str(answer))}") from None
